"""Which files are images, by their names or their first bytes."""

import re
from pathlib import Path

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jfi", ".jif", ".pjpeg", ".pjp", ".mpo"),
    *(".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif", ".gif", ".bmp", ".dib", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx"),
}
RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"}
# Pictures that cannot be read. The user is told that they were left out.
UNSUPPORTED_SUFFIXES = RAW_SUFFIXES | {".jxl", ".psd", ".svg", ".pdf", ".dcm", ".exr", ".hdr", ".tga", ".ico", ".fits"}
# Notes that lie beside images, and backups, thumbnails and unfinished downloads, which start as an image does.
_OTHER_SUFFIXES = {
    *(".txt", ".csv", ".json", ".xml", ".xmp", ".db"),
    *(".bak", ".orig", ".old", ".thm", ".tmp", ".part", ".crdownload"),
}
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avif|hei[cx]|mif1)|BM....\0\0\0\0", re.DOTALL
)


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot >= 0 else ""


def is_image_name(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


def is_image_file(path: str) -> bool:
    """By its suffix or, since downloads get names such as `photo` and `photo.jpg?w=800`, by its first bytes."""
    suffix = suffix_of(path)
    if suffix in IMAGE_SUFFIXES:
        return True
    if suffix in _OTHER_SUFFIXES or suffix in UNSUPPORTED_SUFFIXES or path.endswith(("~", "_original")):
        return False
    if not Path(path).is_file():
        return False
    try:
        with Path(path).open("rb") as file:
            return _IMAGE_START.match(file.read(16)) is not None
    except PermissionError:
        return False
