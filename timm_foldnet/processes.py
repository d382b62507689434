"""Tying a worker process to the life of the process that started it."""

import multiprocessing
import os
import threading
from collections.abc import Callable


def follow_parent(on_parent_exit: Callable[[], object]) -> None:
    """In a worker: ignore the terminal's signals, and call `on_parent_exit` when the parent ends, however it does.

    A parent that gets Ctrl-C still needs its workers to finish its step, so they leave its process group.
    """
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        on_parent_exit()

    threading.Thread(target=watch, daemon=True).start()
