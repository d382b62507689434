"""Between PyTorch's tensors and planes: images come in as patches, features go out, and their gradients come back."""

from timm_foldnet.fast.cpu.memory import (
    address_of,
    floats_at,
    load,
    load_lanes,
    per_word,
    read,
    store,
    store_lanes,
    write,
)
from timm_foldnet.fast.cpu.simd import GROUP, LANES, inline, zeros
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import EXPECTED, Work, output, pixel_index, plane_of, strip_of


@inline
def _patch_value(work: Work, image: int, row: int, index: int) -> int:
    """The address of one value of the first patch in a row. Values are in the order of the stem's weight in memory."""
    source, size = work.images[0], work.patch_size
    if work.patch_order:
        place, channel = divmod(index, work.patch_values // (size * size))
    else:
        channel, place = divmod(index, size * size)
    y, x = row * size + place // size, place % size
    offset = channel * source.channel_stride + y * source.row_stride + x * source.column_stride
    return source.address + image * source.image_stride + offset


@step
def read_patches(work: Work, job: Job) -> None:
    """For one strip: each pixel of `patches` = the values of its patch."""
    image, first_row, start, count = strip_of(work, job.item)
    source, patches, z = work.images[0], work.patches[image], work.z[job.thread, 0]
    width, rows, step = work.width, min(work.strip_rows, work.height - first_row), per_word(patches)
    row_bytes, column_step = work.patch_size * source.row_stride, work.patch_size * source.column_stride // 4
    for block in range(len(patches)):
        for pixel in range(0, count, GROUP):
            write(z, pixel, zeros(GROUP))
        for lane in range(min(LANES, work.patch_values - block * LANES)):
            first = _patch_value(work, image, first_row, block * LANES + lane)
            for y in range(rows):
                row = floats_at(first + y * row_bytes)
                target = floats_at(address_of(z[pixel_index(y, 0, width, step)]) + 4 * lane)
                for x in range(width):
                    target[x * step * LANES] = row[x * column_step]
        for pixel in range(0, count, GROUP):
            write(patches[block], start + pixel, read(z, pixel, GROUP))


@step
def sample_stem(work: Work, job: Job) -> None:
    """For one block: EXPECTED += the stem's product for the first image's mean over its middle row of patches."""
    weight, expected = floats_at(work.parameters[0].conv_weight), work.tables[0, job.item, EXPECTED]
    column_step = work.patch_size * work.images[0].column_stride // 4
    for i in range(work.patch_values):
        row, mean = floats_at(_patch_value(work, 0, work.height // 2, i)), 0.0
        for x in range(work.width):
            mean += row[x * column_step] / work.width
        for lane in range(min(LANES, work.channels - job.item * LANES)):
            expected[lane] += weight[(job.item * LANES + lane) * work.patch_values + i] * mean


@step
def write_features(work: Work, job: Job) -> None:
    """For one plane: copy x_l to its channels-last tensor."""
    image, block = plane_of(work, job.item)
    target, x, z = work.features[job.layer], output(work, job.layer, image)[block], work.z[job.thread, 0]
    first = target.address + image * target.image_stride + block * LANES * target.channel_stride
    width, lanes, column_stride = work.width, work.channels - block * LANES, target.column_stride
    for pixel in range(0, len(work.mask), GROUP):
        write(z, pixel, read(x, pixel, GROUP))
    for y in range(work.height):
        row = first + y * target.row_stride
        for column in range(width):
            store_lanes(row + column * column_stride, lanes, load(z, pixel_index(y, column, width, per_word(x))), x)


@step
def add_feature_gradient(work: Work, job: Job) -> None:
    """For one plane: the thread's `z` += the gradient that x_l gets from outside. Its channels are adjacent."""
    image, block = plane_of(work, job.item)
    source, z, like = work.features[job.layer], work.z[job.thread, 0], work.outputs
    first = source.address + image * source.image_stride + block * LANES * source.channel_stride
    width, lanes, column_stride = work.width, work.channels - block * LANES, source.column_stride
    for y in range(work.height):
        row = first + y * source.row_stride
        for column in range(width):
            pixel = pixel_index(y, column, width, per_word(like))
            store(z, pixel, load(z, pixel) + load_lanes(row + column * column_stride, lanes, like))
