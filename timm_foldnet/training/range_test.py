"""Smith's learning-rate range test: raise the rate at every step, and see where the loss stops falling."""

import math
from dataclasses import dataclass

import numpy as np

from timm_foldnet.errors import FoldNetError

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
    """The training loss at each learning rate. With Muon, its rate kept its ratio to these."""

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

    @property
    def advice(self) -> str:
        if self.still_falling:
            return f"The loss was still falling at {self.rates[-1]:.3g}. Run the test again with that as --lr."
        lowest = self.divergence / SPAN
        return f"The loss levels off at {self.divergence:.3g}. Choose an --lr from {lowest:.3g} up to that."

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
