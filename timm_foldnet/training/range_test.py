"""Smith's learning-rate range test: raise the rate at every step, and see where the loss stops falling."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from timm_foldnet.errors import FoldNetError
from timm_foldnet.training import hardware
from timm_foldnet.training.learner import Learner
from timm_foldnet.training.options import Options
from timm_foldnet.training.plan import make_plan
from timm_foldnet.training.run import open_batches, prepare_model
from timm_foldnet.training.run_folder import State

# With many classes, a quicker sweep learns too little to stand out from the batches' noise.
STEPS, REACH = 200, 100.0  # the rate goes from this factor below the recipe's own to this factor above it
LEVEL = 0.15  # the loss has stopped falling when no more than this share of its fall is left
# A new model may start far above the loss of a blind guess. Shedding more than this of the excess is not learning,
# and would make the rest of the fall look level.
EXCESS = 0.2
WINDOW = 17  # steps that each loss is averaged over. The window is centred, so that it does not delay the rise
NOISE = 2.0  # the least fall that counts, in median changes from one step to the next. A flat loss seldom makes it
SPAN = 4.0  # rates are drawn from up to this factor below divergence
HOPELESS = 3.0  # times the first loss, at which the test ends early


@dataclass(frozen=True)
class Sweep:
    rates: list[float]
    losses: list[float]
    classes: int

    @property
    def smoothed(self) -> list[float]:
        reach = WINDOW // 2
        return [float(np.mean(self.losses[max(0, i - reach) : i + reach + 1])) for i in range(len(self.losses))]

    @property
    def divergence(self) -> float:
        """The first rate at which the loss has stopped falling.

        The lowest loss would not do. A network with BatchNorm often recovers from its first divergence, and has
        a second valley at rates that are far too high to train with.
        """
        losses = np.array(self.smoothed)
        fall = max(0, min(losses[0], math.log(self.classes) + EXCESS) - losses.min())
        return self.rates[int(np.argmax(losses <= losses.min() + LEVEL * fall))]

    @property
    def still_falling(self) -> bool:
        return len(self.losses) == STEPS and int(np.argmin(self.smoothed)) >= STEPS - WINDOW // 2

    def check(self) -> None:
        """Refuse a sweep in which the loss never fell by more than it varies from batch to batch."""
        losses = self.smoothed
        if len(losses) >= WINDOW and losses[0] - min(losses) > NOISE * np.median(np.abs(np.diff(self.losses[:50]))):
            return
        if len(losses) < STEPS:
            raise FoldNetError("in the range test the loss rose before it had fallen. Set a lower --lr")
        raise FoldNetError(
            f"in the range test the loss did not fall at any rate up to {self.rates[-1]:.3g}. "
            "Set a higher --lr or a larger --batch-size, or check the data"
        )

    def draw(self, seed: int) -> float:
        """A rate from just before divergence, uniform on a logarithmic scale."""
        return float(f"{self.divergence / SPAN ** np.random.default_rng(seed).random():.3g}")


def range_test(options: Options) -> Sweep:
    """Nothing is saved. With Muon, its rate keeps its ratio to the one that is reported."""
    accelerator = hardware.start(hardware.choose_precision(options.amp_dtype), options.threads)
    plan = make_plan(options, accelerator.num_processes)
    if not plan.recipe.lr:
        raise FoldNetError("the range test scales --lr, which must be above 0")
    plan = replace(plan, recipe=replace(plan.recipe, epochs=STEPS, start_scale=1.0))
    batches, state = open_batches(plan, options, accelerator), State()
    prepare_model(plan, options, STEPS * batches.images_per_step, state, accelerator)
    learner = Learner(plan.model, plan.recipe, accelerator, options.seed, state.grad_checkpointing)
    rates, losses = (plan.recipe.lr * np.geomspace(1 / REACH, REACH, STEPS)).tolist(), list[float]()
    with closing(batches.starting_at(0)) as stream:
        for step, rate in enumerate(rates):
            loss, _, images = accelerator.reduce(learner.step(step, rate / plan.recipe.lr, stream), "sum").tolist()
            if not math.isfinite(loss) or (losses and loss / images > HOPELESS * max(losses[0], 1)):
                break
            losses.append(loss / images)
    return Sweep(rates[: len(losses)], losses, len(plan.dataset.classes))


def plot(sweep: Sweep, path: Path) -> None:
    from timm_foldnet.figures import panels, save

    figure, (axes,) = panels(1, 1, (6, 4))
    axes.plot(sweep.rates, sweep.losses, ".", alpha=0.3, label="each step")
    axes.plot(sweep.rates, sweep.smoothed, label="smoothed")
    axes.axvspan(sweep.divergence / SPAN, sweep.divergence, color="grey", alpha=0.2, label="where the fall levels off")
    axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
    axes.legend()
    save(figure, path)
