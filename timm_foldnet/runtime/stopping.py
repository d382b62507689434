"""Stopping between steps: at a time limit, on a signal, or when the launcher is gone."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from timm_foldnet.runtime import launcher


@contextmanager
def catching_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of a signal that would end the process. Only the main thread gets signals."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


class Stop:
    """Whether to stop now. Pass `on_signal` to `catching_signals`."""

    def __init__(self, deadline: float | None) -> None:
        self.deadline = deadline  # by time.monotonic()
        self.signal: int | None = None

    def on_signal(self, number: int) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def wanted(self) -> bool:
        if self.signal is None and launcher.has_ended():
            self.signal = signal.SIGTERM
        return self.signal is not None or (self.deadline is not None and time.monotonic() >= self.deadline)
