"""A block of your own, trained, saved and loaded again: python examples/own_block.py RUN_FOLDER"""

import sys

import timm
from torch import Tensor, nn

import timm_foldnet


class Gated(nn.Module):
    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.value = nn.Conv2d(dim, dim, kernel_size, padding="same", groups=dim)
        self.gate = nn.Conv2d(dim, dim, 1)
        self.norm = nn.BatchNorm2d(dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.value(x) * self.gate(x).sigmoid())  # (N, dim, H, W); FoldNet adds the skip


if __name__ == "__main__":
    run = timm_foldnet.train("foldnet3_h32_n4", "digits", model_kwargs={"block": Gated}, epochs=4, output=sys.argv[1])
    model = timm.create_model(f"local-dir:{run.folder}", pretrained=True)
    print(f"top-1 {run.scores.top1:.2f}%, incoherence {timm_foldnet.incoherence(model):.4f}")
