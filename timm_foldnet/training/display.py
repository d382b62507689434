"""Training progress: a live line on a terminal, and a plain line now and then in a log."""

import sys
import time
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table

from timm_foldnet.progress import duration, say

LOG_SECONDS = 30


class Display:
    def __init__(self, steps: int, epochs: int, enabled: bool) -> None:
        self.steps, self.epochs, self.enabled = steps, epochs, enabled
        self.console = Console(stderr=True) if sys.stderr.isatty() else None
        self.shown = time.monotonic()
        self.speed = 0.0

    def update(self, step: int, sums: list[float], speed: float, seconds_left: float) -> None:
        self.speed, self.seconds_left = speed, seconds_left
        if not self.enabled or time.monotonic() - self.shown < (0.2 if self.console else LOG_SECONDS):
            return
        self.shown = time.monotonic()
        loss, hits, images = sums
        epoch = (step - 1) * self.epochs // self.steps + 1
        text = (
            f"epoch {epoch}/{self.epochs}  loss {loss / images:.3f}  train {100 * hits / images:.1f}%  {self._pace()}"
        )
        if self.console is None:
            say(f"{text}  (step {step}/{self.steps})")
            return
        line = Table.grid(padding=(0, 1))
        line.add_column()
        line.add_column(no_wrap=True)
        line.add_row(ProgressBar(self.steps, step, width=10), text)
        with self.console.capture() as captured:
            self.console.print(line)
        print(f"\r\x1b[K{captured.get().rstrip()}\r", end="", file=sys.stderr, flush=True)

    def epoch(self, row: dict[str, Any], split: str) -> None:
        self.message(
            f"epoch {row['epoch']}/{self.epochs}  loss {row['train_loss']:.3f}  train {row['train_top1']:.1f}%  "
            f"{split} {row['eval_top1']:.2f}%  {self._pace()}"
        )
        self.shown = time.monotonic()

    def message(self, text: str) -> None:
        if self.enabled:
            say(("\r\x1b[K" if self.console else "") + text)

    def _pace(self) -> str:
        return f"{self.speed:,.0f} img/s  {duration(self.seconds_left)} left"
