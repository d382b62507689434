"""One run from its options to its result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.files import check_target
from timm_foldnet.runtime.context import open_runtime
from timm_foldnet.training.assembly import assemble, with_stored_options
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.range_test import Sweep
from timm_foldnet.training.result import Result
from timm_foldnet.training.trainer import Trainer


@contextmanager
def open_trainer(options: TrainOptions, dataset: Dataset | None = None, fresh: bool = False) -> Iterator[Trainer]:
    """`dataset` is the options' data, if it is open already. A `fresh` Trainer has no folder, and cannot fit."""
    options = with_stored_options(options)
    with open_runtime(options, options.amp_dtype or "auto", options.workers, options.log_with or ()) as runtime:
        yield assemble(options, runtime, dataset, fresh)


def train(options: TrainOptions, dataset: Dataset | None = None, elapsed: float = 0.0) -> Result:
    """`elapsed` is the seconds of the budget that a command has spent on starting."""
    started = time.monotonic()
    with open_trainer(options, dataset) as trainer:
        if options.budget is not None and not trainer.resumes:
            trainer.fit_schedule(started + float(options.budget) - elapsed)
        return trainer.fit(None if options.time_limit is None else started + float(options.time_limit))


def range_test(options: TrainOptions, dataset: Dataset | None = None) -> Sweep:
    """Raises an error if the sweep shows nothing. It is plotted all the same, if `lr_range_test` names a file."""
    from timm_foldnet.figures import FORMATS
    from timm_foldnet.training.plots import plot_sweep

    plot = options.lr_range_test if isinstance(options.lr_range_test, Path) else None
    if plot:
        check_target(plot, FORMATS)
    with open_trainer(options, dataset, fresh=True) as trainer:
        sweep = trainer.range_test()
        if plot and sweep.losses and trainer.runtime.is_main:
            plot_sweep(sweep, plot)
    sweep.check()
    return sweep
