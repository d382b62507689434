"""The Python API. Each function does all that its command does, and a keyword is the flag with underscores."""

import inspect
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast, overload

from timm_foldnet.errors import FoldNetError, Interrupted
from timm_foldnet.inference import evaluation, formats, prediction
from timm_foldnet.inference import export as exporting
from timm_foldnet.inference.prediction import Prediction
from timm_foldnet.inference.scoring import Scores
from timm_foldnet.options import Options
from timm_foldnet.progress import say, silenced
from timm_foldnet.runtime import launcher
from timm_foldnet.training import run
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.range_test import Sweep
from timm_foldnet.training.result import Result


def _takes[**P, T: Options, R](kind: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Turn a function of an Options object into one with that object's fields as its typed, documented arguments."""
    options_class = cast(type[Options], kind)

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        @wraps(function)
        def with_keywords(*args: P.args, **kwargs: P.kwargs) -> R:
            options_class.check_names(kwargs)
            with _as_a_library_call():
                return function(kind(*args, **kwargs))

        returns = inspect.signature(function).return_annotation
        with_keywords.__signature__ = inspect.signature(kind).replace(return_annotation=returns)  # type: ignore[attr-defined]
        with_keywords.__doc__ = f"{inspect.getdoc(function)}\n\n{options_class.documentation()}"
        return with_keywords

    return decorate


@contextmanager
def _as_a_library_call() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FoldNetError(str(error)) from error
    except Interrupted as stop:  # the work is saved, so now the signal does what it would have done
        say(str(stop))
        signal.raise_signal(stop.signal)
        raise


def run_training(options: TrainOptions, elapsed: float = 0.0) -> Result | Sweep:
    """`train` and its command."""
    options = options.with_config()
    if options.lr_range_test:
        return run.range_test(options)
    if options.push_to_hub:
        from timm_foldnet.zoo import remote

        remote.check_access(options.push_to_hub)  # before the training, not after it
    result = run.train(options, elapsed=elapsed)
    if options.push_to_hub and result.finished and launcher.is_first_process():
        with silenced(bool(options.quiet)):
            say(remote.push(result.folder, options.push_to_hub, bool(options.private)))
    return result


@_takes(TrainOptions)
def _train(options: TrainOptions) -> Result:
    """Train or fine-tune a model, save it in a run folder, and score what was saved.

    `model` may also be an `nn.Module`, which is copied and counts as trained unless `pretrained=False`. `data` may also
    be a `datasets` object, a torch dataset of (image, label) pairs, or a dict of those by split. With `lr_range_test`
    the result is a `Sweep`.
    """
    return cast(Result, run_training(options))


@_takes(evaluation.EvalOptions)
def evaluate(options: evaluation.EvalOptions) -> Scores:
    """Score a trained model with its own preprocessing. `model` and `data` take all that they do in `train`."""
    return evaluation.evaluate(options)[0]


@_takes(prediction.PredictOptions)
def predict(options: prediction.PredictOptions) -> list[Prediction]:
    """One answer for each image, in the order of the inputs. `model` may also be an `nn.Module`."""
    with formats.streamed_predictions(options) as stream:
        answers = list(stream)
    if options.output:
        formats.write_file(answers, Path(options.output))
    return answers


@_takes(exporting.ExportOptions)
def export(options: exporting.ExportOptions) -> dict[Path, float]:
    """Write ONNX or torch.export files. Returns how far the logits of each lie from the model's, at most."""
    return exporting.export(options)


if TYPE_CHECKING:

    class _Train[**P](Protocol):
        @overload
        def __call__(  # type: ignore[overload-overlap]
            self, *args: Any, lr_range_test: Literal[True] | str | Path, **kwargs: Any
        ) -> Sweep: ...
        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result: ...

    def _or_sweep[**P](function: Callable[P, Result]) -> _Train[P]: ...

    train = _or_sweep(_train)
else:
    train = _train
    train.__name__ = train.__qualname__ = "train"
