"""Text files in the encodings that editors and spreadsheets write."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from timm_foldnet.errors import FoldNetError

MAX_LINES = 20_000_000
MAX_BYTES = 4 * 10**9
EAST_ASIAN = ("cp932", "gb18030", "cp949", "big5hkscs")
# What Excel and Notepad save, first as Unicode and then in each region's code page.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256")
_SAMPLE_WORDS = 5000


def detect_encoding(sample: bytes, candidates: Sequence[str]) -> str:
    import chardet

    found = chardet.detect(sample, max_bytes=max(1, len(sample)), include_encodings=candidates, no_match_encoding=None)
    return found["encoding"] or "utf-8"


def open_text(path: Path) -> TextIO:
    """Open a file for `csv` or to read its lines. One that is past the limits is refused before any is parsed."""
    if path.stat().st_size > MAX_BYTES:
        raise FoldNetError(f"{path} is past the limit of {MAX_BYTES // 10**9} GB. Use a part of it, or Parquet")
    # Only cells outside ASCII tell encodings apart. They may come late, and repeating them misleads the detector.
    sample: dict[bytes, None] = {}
    lines = 0
    with path.open("rb") as file:
        while block := file.read(2**20) + file.readline(2**20):
            lines += max(block.count(b"\n"), block.count(b"\r"))
            if lines > MAX_LINES:
                raise FoldNetError(f"{path} is past the limit of {MAX_LINES:,} lines. Use a part of it, or Parquet")
            if len(sample) < _SAMPLE_WORDS and not block.isascii():
                sample.update(dict.fromkeys(cell for cell in re.split(rb"[,;\t\r\n]", block) if not cell.isascii()))
    return path.open(encoding=detect_encoding(b"\n".join(sample), _ENCODINGS + EAST_ASIAN), newline="")
