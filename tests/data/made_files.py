"""Small datasets in which each image is one shade of grey, so that a test can tell which image got which class."""

import io

from PIL import Image

from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.sources import open_dataset

SMALL = Preprocessing((3, 8, 8), "bicubic", 1.0, "center", (0.5,) * 3, (0.5,) * 3)


def png(shade):
    file = io.BytesIO()
    Image.new("L", (8, 8), shade).save(file, "PNG")
    return file.getvalue()


def put(path, content=0):
    """`content` is a shade, text or bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = png(content) if isinstance(content, int) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def lay_out(root, images, files=None):
    """The images at these paths, which spaces part, get the shades 0, 1, 2 and so on."""
    for shade, name in enumerate(images.split()):
        put(root / name, shade)
    for name, content in (files or {}).items():
        put(root / name, content)
    return root


def contents(dataset, split):
    """Each image's shade with its class name."""
    data = dataset.splits[split]
    return sorted((data.image(i).getpixel((0, 0))[0], dataset.classes[label]) for i, label in enumerate(data.labels))


def summary(dataset):
    """Such as {"train": "0:cat 1:dog"}."""
    return {split: " ".join(f"{shade}:{name}" for shade, name in contents(dataset, split)) for split in dataset.splits}


def found(source, **options):
    return summary(open_dataset(str(source), **options))
