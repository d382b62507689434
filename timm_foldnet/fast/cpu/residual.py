"""The sum x_l = F_l(x_{l-1}) + x_skip(l) in training, and its gradient. Each step's item is a plane.

F_l is the pointwise stage's a * SCALE + SHIFT, times the image's factor for stochastic depth. The stem has no skip.
"""

from timm_foldnet.fast.cpu.memory import load, load_run, read, store, write
from timm_foldnet.fast.cpu.simd import GROUP, Vector, add_bits, add_up, inline, rounded_product, zeros
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import SCALE, SHIFT, SUM_G, SUM_GA, Work, kept, masked, output, plane_of

BEFORE, UNDONE = 0, 1  # the two checksums of a layer


@inline
def _scale_and_shift(work: Work, job: Job) -> tuple[Vector, Vector]:
    image, block = plane_of(work, job.item)
    table, factor = work.tables[job.stage, block], work.drop_path[job.layer, image]
    return load(table, SCALE) * factor, load(table, SHIFT) * factor


@step
def add(work: Work, job: Job) -> None:
    image, block = plane_of(work, job.item)
    a, (scale, shift), mask = (
        kept(work.activations, work, job.stage, image)[block],
        _scale_and_shift(work, job),
        work.mask,
    )
    out, skip = output(work, job.layer, image)[block], output(work, work.layers[job.layer].skip, image)[block]
    for pixel in range(0, len(mask), GROUP):
        value = read(a, pixel, GROUP) * scale + shift
        if job.layer > 0:
            value += read(skip, pixel, GROUP)
        write(out, pixel, masked(value, mask, pixel))


@inline
def _add_rounded(work: Work, job: Job, checksum_row: int) -> None:
    """`models.reversible.add_rounded` in place. x_0 starts every stream."""
    image, block = plane_of(work, job.item)
    a, (scale, shift), mask = (
        kept(work.activations, work, job.stage, image)[block],
        _scale_and_shift(work, job),
        work.mask,
    )
    stream, checksums = work.streams[work.layers[job.layer].stream, image, block], work.checksums[job.part, job.layer]
    per_step, step = 1 / work.grid, work.grid if checksum_row == BEFORE else -work.grid
    checksum = load_run(checksums, checksum_row * GROUP, GROUP)
    for pixel in range(0, len(mask), GROUP):
        term = masked(rounded_product(read(a, pixel, GROUP) * scale + shift, per_step) * step, mask, pixel)
        if job.layer == 0:
            for other in range(len(work.streams)):
                write(work.streams[other, image, block], pixel, term)
        else:
            before = read(stream, pixel, GROUP)
            write(stream, pixel, before + term)
            checksum = add_bits(checksum, before if checksum_row == BEFORE else before + term)
    store(checksums, checksum_row * GROUP, checksum)


@step
def add_exactly(work: Work, job: Job) -> None:
    _add_rounded(work, job, BEFORE)


@step
def subtract_exactly(work: Work, job: Job) -> None:
    _add_rounded(work, job, UNDONE)


@step
def read_stream(work: Work, job: Job) -> None:
    """x_l = its float32 stream."""
    image, block = plane_of(work, job.item)
    stream, out = work.streams[work.layers[job.layer].stream, image, block], output(work, job.layer, image)[block]
    for pixel in range(0, len(work.mask), GROUP):
        write(out, pixel, read(stream, pixel, GROUP))


@step
def clear_gradient(work: Work, job: Job) -> None:
    """The thread's `z` = 0, for the last layer, whose output no convolution reads."""
    z = work.z[job.thread, 0]
    for pixel in range(0, len(work.mask), GROUP):
        write(z, pixel, zeros(GROUP))


@step
def add_gradients(work: Work, job: Job) -> None:
    """x_l's gradient = the thread's `z` + the gradient of each later output that has x_l as its skip."""
    image, block = plane_of(work, job.item)
    z, layers, mask = work.z[job.thread, 0], work.layers, work.mask
    for later in range(job.layer + 1, len(layers)):
        if layers[later].skip == job.layer:
            grad = work.grad_streams[layers[later].stream, image, block]
            for pixel in range(0, len(mask), GROUP):
                write(z, pixel, read(z, pixel, GROUP) + read(grad, pixel, GROUP))
    out = work.grad_streams[layers[job.layer].stream, image, block]
    for pixel in range(0, len(mask), GROUP):
        write(out, pixel, masked(read(z, pixel, GROUP), mask, pixel))


@step
def sum_gradient(work: Work, job: Job) -> None:
    """The sums of g and g * a for the pointwise stage's BatchNorm, where g is x_l's gradient times the factor."""
    image, block = plane_of(work, job.item)
    a = kept(work.activations, work, job.stage, image)[block]
    grad = work.grad_streams[work.layers[job.layer].stream, image, block]
    total, products = zeros(GROUP), zeros(GROUP)
    for pixel in range(0, len(work.mask), GROUP):
        g = read(grad, pixel, GROUP)
        total += g
        products += g * read(a, pixel, GROUP)
    sums, factor = work.sums[job.part, block], work.drop_path[job.layer, image]
    store(sums, SUM_G, load(sums, SUM_G) + add_up(total) * factor)
    store(sums, SUM_GA, load(sums, SUM_GA) + add_up(products) * factor)
