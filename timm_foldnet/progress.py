"""Messages and progress bars. They go to standard error, so that standard output holds only results."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

_SILENCED = ContextVar("silenced", default=False)
# Control characters, line separators, marks that reverse the direction of text, and surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _escape(found: re.Match[str]) -> str:
    code = ord(found[0])
    if 0xDC80 <= code <= 0xDCFF:  # Python's stand-in for a byte of a file name that is not UTF-8
        return f"\\x{code - 0xDC00:02x}"
    return found[0].encode("unicode_escape").decode()


def escaped(text: str) -> str:
    """`text` as one line of valid Unicode: control characters and undecodable bytes are written as in Python."""
    return _UNSAFE.sub(_escape, text)


def printable(text: object, stream: TextIO | None = None) -> str:
    """`escaped(text)`, with escapes also for what `stream` cannot encode. The default is standard output."""
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return escaped(str(text)).encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def silenced(silence: bool = True) -> Iterator[None]:
    """Within this block, and in this thread, nothing is said and no bar is drawn."""
    token = _SILENCED.set(silence or _SILENCED.get())
    try:
        yield
    finally:
        _SILENCED.reset(token)


def is_silenced() -> bool:
    return _SILENCED.get()


def say(message: str) -> None:
    if is_silenced():
        return
    lines = [printable(line, sys.stderr) for line in message.split("\n")]
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def tracked[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """`items`, with a progress bar if a terminal is watching."""
    if is_silenced() or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
