"""The FoldNet paper's experiments and its figures for them."""

from dataclasses import dataclass, field

TABLE_1_DEPTHS = {
    1: (16, 24, 32, 40, 48),
    2: (16, 24, 32, 40, 48),
    3: (16, 18, 24, 26, 32, 34, 48),
    4: (15, 21, 27, 33, 39, 45, 48),
}
MIXUP = 1.0  # The paper does not give alpha. This is the value that Mixup's authors use for small images.


@dataclass(frozen=True)
class Experiment:
    """A grid of models, all trained by the paper's recipe."""

    data: str
    shapes: list[tuple[int, int]]  # pairs of folding length and depth
    widths: tuple[int, ...]
    seeds: int = 1
    mixups: tuple[float | None, ...] = (None,)
    overrides: dict[str, int] = field(default_factory=dict)  # of the recipe

    def architectures(self) -> list[str]:
        return [f"foldnet{fold}_h{width}_n{depth}" for width in self.widths for fold, depth in self.shapes]


EXPERIMENTS = {
    "table1": Experiment("cifar10", [(d, n) for d, depths in TABLE_1_DEPTHS.items() for n in depths], (64, 256), 3),
    "figure9": Experiment("tiny-imagenet", [(d, 32) for d in TABLE_1_DEPTHS], (256,)),
    "table2": Experiment("tiny-imagenet", [(d, 60) for d in TABLE_1_DEPTHS], (640,), 1, (0.0, MIXUP), {"epochs": 100}),
}

# Top-1 on lossless images, as the mean over runs of the best epoch, by architecture and whether Mixup was on.
CIFAR10_TOP1 = {
    ("foldnet1_h64_n48", False): 93.52,
    ("foldnet2_h64_n48", False): 93.95,
    ("foldnet1_h256_n48", False): 95.31,
    ("foldnet2_h256_n48", False): 95.56,
}
TINY_IMAGENET_TOP1 = {
    ("foldnet1_h256_n32", False): 67.00,
    ("foldnet3_h256_n32", False): 67.55,
    **{(f"foldnet{d}_h640_n60", False): top1 for d, top1 in enumerate((70.89, 71.43, 71.49, 71.47), 1)},
    **{(f"foldnet{d}_h640_n60", True): top1 for d, top1 in enumerate((72.01, 72.59, 72.64, 72.67), 1)},
}
