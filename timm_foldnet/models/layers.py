"""The stem, and the kinds of transformation F that a FoldNet can fold."""

import math
from collections.abc import Callable
from typing import Any

import torch
from timm.layers import Attention, DropPath, LayerNorm, Mlp, trunc_normal_
from torch import Tensor, nn

HEAD_WIDTH, MLP_RATIO = 32, 4
Maker = Callable[..., nn.Module]  # a module's class, or a function that builds one


class Stem(nn.Module):
    """Patch embedding. Its output is x_0."""

    def __init__(self, in_chans: int, dim: int, patch_size: int, act_layer: Maker, norm_layer: Maker) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_chans, dim, patch_size, stride=patch_size)
        self.act = act_layer()
        self.norm = norm_layer(dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.act(self.conv(x)))  # (N, in_chans, H, W) -> (N, dim, H / patch_size, W / patch_size)


class PositionedStem(Stem):
    """With a learnt embedding of each position, for layers that would not otherwise know where a patch is."""

    def __init__(
        self, in_chans: int, dim: int, patch_size: int, act_layer: Maker, norm_layer: Maker, grid: tuple[int, int]
    ) -> None:
        super().__init__(in_chans, dim, patch_size, act_layer, norm_layer)
        self.position = nn.Parameter(trunc_normal_(torch.empty(1, dim, *grid), std=0.5))
        self.size_error = f"this block takes images of its img_size only, {grid[0] * patch_size}x{grid[1] * patch_size}"

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.act(self.conv(x)))
        for axis in (2, 3):
            torch._assert(x.shape[axis] == self.position.shape[axis], self.size_error)
        return x + self.position.to(x.dtype)


class ResidualBlock(nn.Module):
    """One transformation F, which is `mix`, and the sum that follows it."""

    def connect(self, streams: tuple[int, int], drop_path: float) -> None:
        """Give the layer its place: it reads its skip from the stream `source`, and its sum becomes `stream`."""
        self.source, self.stream = streams
        self.drop_path = DropPath(drop_path)

    def mix(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def transform(self, x: Tensor) -> Tensor:
        return self.drop_path(self.mix(x))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.transform(x) + skip  # Equation 2: x_l = F_l(x_{l-1}) + x_skip(l)


class Layer(ResidualBlock):
    """The paper's F: a depthwise and a pointwise convolution."""

    def __init__(self, dim: int, kernel_size: int, act_layer: Maker, norm_layer: Maker) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim)
        self.act1 = act_layer()
        self.norm1 = norm_layer(dim)
        self.pointwise = nn.Conv2d(dim, dim, 1)
        self.act2 = act_layer()
        self.norm2 = norm_layer(dim)

    def mix(self, x: Tensor) -> Tensor:
        x = self.norm1(self.act1(self.depthwise(x)))  # (N, dim, H, W) throughout
        return self.norm2(self.act2(self.pointwise(x)))


class TokenLayer(ResidualBlock):
    """One branch of a transformer or an MLP-Mixer. It ends in a norm, as the paper's F does.

    Layers with an even `index` mix positions in the way that `kind` names, and the others mix channels.
    """

    def __init__(
        self, dim: int, kind: str, index: int, grid: tuple[int, int], act_layer: Maker, norm_layer: Maker
    ) -> None:
        super().__init__()
        self.across_tokens = kind == "mlp" and index % 2 == 0
        self.norm1 = LayerNorm(dim)
        self.mixer: nn.Module
        act: Any = act_layer  # timm annotates a class here, and takes any maker
        if index % 2:
            self.mixer = Mlp(dim, MLP_RATIO * dim, act_layer=act)
        elif self.across_tokens:
            self.mixer = Mlp(math.prod(grid), dim, act_layer=act)
        else:
            heads = max(n for n in range(1, math.ceil(dim / HEAD_WIDTH) + 1) if dim % n == 0)
            self.mixer = Attention(dim, heads, qkv_bias=True)
        self.norm2 = norm_layer(dim)

    def mix(self, x: Tensor) -> Tensor:
        tokens = self.norm1(x.flatten(2).transpose(1, 2))  # (N, dim, H, W) -> (N, H * W, dim)
        mixed = self.mixer(tokens.transpose(1, 2)) if self.across_tokens else self.mixer(tokens).transpose(1, 2)
        return self.norm2(mixed.reshape(x.shape))


class CustomLayer(ResidualBlock):
    """Any module as F."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def mix(self, x: Tensor) -> Tensor:
        out = self.branch(x.clone())  # x is also a later layer's skip, and a block may work in place
        # The sum would broadcast some other shapes without a word.
        torch._assert(out.shape == x.shape, f"a block must return the shape that it gets, {x.shape}, not {out.shape}")
        return out
