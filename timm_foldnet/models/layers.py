"""The stem, and the kinds of transformation F that a FoldNet can fold."""

import math
from typing import Any

import torch
from timm.layers import Attention, DropPath, LayerNorm, Mlp, trunc_normal_
from torch import Tensor, nn

HEAD_WIDTH, MLP_RATIO = 32, 4


class Stem(nn.Module):
    """Patch embedding. Its output is x_0."""

    def __init__(self, in_chans: int, dim: int, patch_size: int, **factory: Any) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_chans, dim, patch_size, stride=patch_size, **factory)
        self.act = nn.GELU()
        self.norm = nn.BatchNorm2d(dim, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.act(self.conv(x)))  # (N, in_chans, H, W) -> (N, dim, H / patch_size, W / patch_size)


class PositionedStem(Stem):
    """With a learnt embedding of each position, for layers that would not otherwise know where a patch is."""

    def __init__(self, in_chans: int, dim: int, patch_size: int, grid: tuple[int, int], **factory: Any) -> None:
        super().__init__(in_chans, dim, patch_size, **factory)
        self.position = nn.Parameter(trunc_normal_(torch.empty(1, dim, *grid, **factory), std=0.5))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.act(self.conv(x)))
        for axis in (2, 3):
            torch._assert(x.shape[axis] == self.position.shape[axis], "this block takes images of its img_size only")
        return x + self.position.to(x.dtype)


class ResidualBlock(nn.Module):
    """One transformation F, which is `mix`, and the sum that follows it. It reads its skip from the stream `source`."""

    def __init__(self, source: int, stream: int) -> None:
        super().__init__()
        self.source, self.stream = source, stream
        self.drop_path: nn.Module

    def mix(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def transform(self, x: Tensor) -> Tensor:
        return self.drop_path(self.mix(x))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.transform(x) + skip  # Equation 2: x_l = F_l(x_{l-1}) + x_skip(l)


class Layer(ResidualBlock):
    """The paper's F: a depthwise and a pointwise convolution."""

    def __init__(self, dim: int, kernel_size: int, streams: tuple[int, int], drop_path: float, **factory: Any) -> None:
        super().__init__(*streams)
        self.depthwise = nn.Conv2d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim, **factory)
        self.act1 = nn.GELU()
        self.norm1 = nn.BatchNorm2d(dim, **factory)
        self.pointwise = nn.Conv2d(dim, dim, 1, **factory)
        self.act2 = nn.GELU()
        self.norm2 = nn.BatchNorm2d(dim, **factory)
        self.drop_path = DropPath(drop_path)

    def mix(self, x: Tensor) -> Tensor:
        x = self.norm1(self.act1(self.depthwise(x)))  # (N, dim, H, W) throughout
        return self.norm2(self.act2(self.pointwise(x)))


class TokenLayer(ResidualBlock):
    """One branch of a transformer or an MLP-Mixer. It ends in a BatchNorm, as the paper's F does."""

    def __init__(
        self, kind: str, dim: int, tokens: int, streams: tuple[int, int], drop_path: float, **factory: Any
    ) -> None:
        super().__init__(*streams)
        self.across_tokens = kind == "mlp"
        self.norm1 = LayerNorm(dim, **factory)
        self.mixer: nn.Module
        if kind == "attention":
            heads = max(n for n in range(1, math.ceil(dim / HEAD_WIDTH) + 1) if dim % n == 0)
            self.mixer = Attention(dim, heads, qkv_bias=True, **factory)
        else:
            self.mixer = Mlp(tokens, dim, **factory) if kind == "mlp" else Mlp(dim, MLP_RATIO * dim, **factory)
        self.norm2 = nn.BatchNorm2d(dim, **factory)
        self.drop_path = DropPath(drop_path)

    def mix(self, x: Tensor) -> Tensor:
        tokens = self.norm1(x.flatten(2).transpose(1, 2))  # (N, dim, H, W) -> (N, H * W, dim)
        mixed = self.mixer(tokens.transpose(1, 2)) if self.across_tokens else self.mixer(tokens).transpose(1, 2)
        return self.norm2(mixed.reshape(x.shape))
