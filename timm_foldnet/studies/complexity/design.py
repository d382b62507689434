"""What a complexity study trains: models, regimes, class counts, class orders and repeats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from timm_foldnet.studies.complexity.networks import Network, parse_series
from timm_foldnet.studies.complexity.orders import FEWEST_IMAGES, Regime
from timm_foldnet.training.recipes import RECIPES, Recipe


@dataclass(frozen=True)
class Point:
    network: Network
    regime: Regime
    classes: int
    order: int
    repeat: int

    @property
    def setting(self) -> str:
        """What the repeats share, and with it their range test."""
        return f"{self.network.key}-{self.regime.label}-k{self.classes}-order{self.order}"

    @property
    def run_name(self) -> str:
        return f"{self.setting}-repeat{self.repeat}"


@dataclass(frozen=True)
class Design:
    # A study's folder holds these fixed.
    recipe: str = "sgd"
    overrides: dict[str, Any] = field(default_factory=dict)  # with an lr there is no range test
    img_size: int | None = None
    holdout: float | None = None
    per_class: int | None = None  # the most images that a class brings in the growing regime
    min_per_class: int = FEWEST_IMAGES  # a class with fewer training images is left out
    min_steps: int = 0  # an epoch repeats a small subset, to reach this
    seed: int = 0
    references: Sequence[str] = ()  # with any, easy classes come first
    reference_images: int = 50  # of each class
    max_ambiguity: float = 2.0
    # These may change when it resumes.
    series: Sequence[Sequence[Network]] = ()
    compared: Sequence[Network] = ()
    budget: int | None = None  # the parameters that the compared models are sized to
    steps: Sequence[int] = ()  # numbers of classes; with none, six steps from 2 to all
    regimes: Sequence[Regime] = (Regime(),)
    orders: int = 1
    repeats: int = 3

    def training(self) -> Recipe:
        return replace(RECIPES[self.recipe], **self.overrides)

    def networks(self) -> list[Network]:
        return list({n.key: n for group in (*self.series, self.compared) for n in group}.values())

    def points(self) -> Iterator[Point]:
        """Repeat by repeat, so that a study stopped early has whole curves."""
        grid = product(range(self.repeats), range(self.orders), self.regimes, self.steps, self.networks())
        return (Point(net, regime, k, order, repeat) for repeat, order, regime, k, net in grid if k >= regime.start)


FIXED = tuple(Design.__dataclass_fields__)[: tuple(Design.__dataclass_fields__).index("series")]


def restored(fixed: dict[str, Any], grid: dict[str, Any]) -> Design:
    """A design from its form in study.json."""
    objects: dict[str, Any] = {
        "series": [[Network(**network) for network in series] for series in grid["series"]],
        "compared": [Network(**network) for network in grid["compared"]],
        "regimes": [Regime(**regime) for regime in grid["regimes"]],
    }
    return Design(
        **{key: value for key, value in (fixed | grid | objects).items() if key in Design.__dataclass_fields__}
    )


def _compared(resnet: dict[str, Any], others: dict[str, Any], foldnet: dict[str, Any]) -> list[Network]:
    kinds = ("cnn", "resnet", "bottleneck", "resnext", "densenet")
    bases = [Network(f"base_{kind}", resnet if kind == "resnet" else others) for kind in kinds]
    return [*bases, Network("foldnet2_h64_n16", foldnet)]


def presets() -> dict[str, tuple[str | None, Design]]:
    """Each preset's dataset and design. The paper names ResNet4 and ResNet10; its other sizes are our choice."""
    small = Design(
        overrides={"epochs": 6, "warmup_epochs": 1.0},
        img_size=24,
        per_class=200,
        min_steps=180,
        series=[
            parse_series("base_resnet:layers=4,10,18:width=16"),
            parse_series("base_resnet:layers=10:width=8,16,32"),
            [Network(f"foldnet{fold}_h64_n16", {"dim": 123, "patch_size": 4}) for fold in (1, 2)],
        ],
        compared=_compared({"layers": 10, "width": 16}, {}, {"patch_size": 4}),
        budget=335_000,  # it gives a ResNet and a FoldNet that the series have too, so those runs are shared
        steps=(2, 6, 20, 63, 200),
        regimes=(Regime(), Regime(1000), Regime(4000, 20)),
        repeats=5,
    )
    large = "base_resnet:stem_stride=4"
    full = Design(
        img_size=224,
        per_class=400,
        min_per_class=400,  # many of ImageNet-21k's classes have a handful
        series=[
            parse_series(f"{large}:layers=4,10,18,34:width=64"),
            parse_series(f"{large}:layers=10:width=16,32,64,128"),
        ],
        compared=_compared({"stem_stride": 4}, {"stem_stride": 4}, {"patch_size": 8}),
        budget=7_000_000,
        steps=(2, 4, 8, 16, 32, 63, 125, 250, 500, 1000, 2000, 3761),
        regimes=(Regime(), Regime(100_000, 250)),
        repeats=5,
    )
    return {"cpu": ("tiny-imagenet", small), "paper": (None, full)}
