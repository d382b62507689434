"""FoldNet: an isotropic convolutional network whose skip connections fold into several streams."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from timm.layers import SelectAdaptivePool2d, calculate_drop_path_rates, to_2tuple
from torch import Tensor, nn

from timm_foldnet.graph.wiring import checked_skips, skip_sources, stream_indices
from timm_foldnet.models import parts
from timm_foldnet.models.config import check_grid, check_size, refresh_cfg
from timm_foldnet.models.features import WithIntermediates
from timm_foldnet.models.layers import PositionedStem, Stem
from timm_foldnet.models.recompute import checkpointed
from timm_foldnet.models.resampling import grid_of
from timm_foldnet.models.reversible import checkpointing_step
from timm_foldnet.models.torch_state import is_eager, is_transforming
from timm_foldnet.private import feature_take_indices

PATCH_SIZE, KERNEL_SIZE = 2, 5
_USUAL_SETTINGS = {"kernel_size": KERNEL_SIZE, "act_layer": nn.GELU, "norm_layer": nn.BatchNorm2d}
# Keys in the metadata of a state dict or a safetensors file; see `weights_metadata`.
SKIPS, PARTS, GRID = "foldnet_skips", "foldnet_parts", "foldnet_grid"


def _record_wiring(model: "FoldNet", state: object, prefix: str, metadata: dict[str, object]) -> None:
    """A state dict hook. `torch.save` keeps the metadata, and the keys stay as they are."""
    metadata.update(model.weights_metadata())


class FoldNet(WithIntermediates):
    """FoldNet with folding length `fold` (d), width `dim` (h) and `depth` (n) layers.

    Args:
        fold: The folding length d. With 1, every layer is an ordinary residual block.
        dim: The number of channels h.
        depth: The number of layers n.
        kernel_size: The side of the depthwise filter, an odd number.
        patch_size: The side of a patch, which is also the stem's stride.
        in_chans: The images' channels.
        num_classes: The head's outputs. With 0 there is no head.
        global_pool: The pooling before the head, as timm names it.
        drop_rate: Dropout before the head.
        drop_path_rate: Stochastic depth at the last layer. It rises from 0 at the first.
        device: Where to create the parameters.
        dtype: The parameters' type.
        skips: In place of the folded wiring, the index j in x_l = F_l(x_{l-1}) + x_j for each layer.
        block: F, as a module's class or the name of a registered one. "conv" is the paper's, and "attention" and "mlp"
            alternate between mixing positions and channels. It is called as `block(dim)`, with those of `kernel_size`,
            `act_layer`, `norm_layer`, `index` (of the layer, from 0) and `grid` (rows, columns) that it names.
        img_size: The one size of image for a block that takes `grid`.
        act_layer: The activation, as a class or one of timm's names.
        norm_layer: The norm, likewise. It is called as `norm_layer(dim)`, and gets (N, dim, H, W).
    """

    is_foldnet = True  # for the graph's code, which comes before this

    def __init__(
        self,
        fold: int = 2,
        dim: int = 64,
        depth: int = 16,
        kernel_size: int = KERNEL_SIZE,
        patch_size: int = PATCH_SIZE,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        skips: Sequence[int] | None = None,
        block: parts.Part = "conv",
        img_size: int | tuple[int, int] = 32,
        act_layer: parts.Part = "gelu",
        norm_layer: parts.Part = "batchnorm",
    ) -> None:
        super().__init__()
        check_size(fold, dim, depth, kernel_size, patch_size, in_chans, num_classes)
        self.fold = fold
        self.kernel_size = kernel_size
        self.patch_size = patch_size
        self.in_chans = in_chans
        self.num_features = dim
        self.grad_checkpointing = False
        # `optimize` sets this to a stand-in for `run_layers`, which returns None for a call that it cannot serve.
        self.fast_path: Callable[..., tuple[Tensor, list[Tensor]] | None] | None = None
        self.skips = skip_sources(fold, depth) if skips is None else checked_skips(skips, depth)
        self.block, self.act_layer, self.norm_layer = map(parts.name_of, (block, act_layer, norm_layer))
        streams = stream_indices(self.skips)
        self.stream_count = 1 + max(written for _, written in streams)

        make_block, make_act, make_norm = (parts.resolve(keyword, getattr(self, keyword)) for keyword in parts.DEFAULTS)
        settings: dict[str, Any] = {"kernel_size": kernel_size, "act_layer": make_act, "norm_layer": make_norm}
        rates: Any = calculate_drop_path_rates(drop_path_rate, depth)
        with nullcontext() if device is None else torch.device(device):  # so a block need not know of devices
            if parts.has_fixed_size(self.block):
                self.img_size = to_2tuple(img_size)
                self._traits = {"fixed_input_size": True, "img_size": self.img_size}  # timm reads these
                settings["grid"] = check_grid(self.img_size, patch_size, dim, depth)
                self.stem: Stem = PositionedStem(in_chans, dim, patch_size, make_act, make_norm, settings["grid"])
            else:
                self.stem = Stem(in_chans, dim, patch_size, make_act, make_norm)
            self.blocks: Any = nn.ModuleList()
            for index in range(depth):
                layer = parts.build_layer(make_block, dim, settings | {"index": index}, _USUAL_SETTINGS)
                layer.connect(streams[index], rates[index])
                self.blocks.append(layer)
        if dtype is not None:
            self.to(dtype)
        self.feature_info = [{"num_chs": dim, "reduction": patch_size, "module": f"blocks.{i}"} for i in range(depth)]
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes, global_pool)
        self.register_state_dict_post_hook(_record_wiring)

    def own_parts(self) -> dict[str, str]:
        """Those of `block`, `act_layer` and `norm_layer` that are not the paper's, by name."""
        return {key: getattr(self, key) for key, default in parts.DEFAULTS.items() if getattr(self, key) != default}

    def weights_metadata(self) -> dict[str, object]:
        """What weights were trained with that their shapes do not tell.

        That is the wiring, the parts that are not the paper's and, for other patches, how many of them an image had.
        """
        metadata: dict[str, object] = {SKIPS: list(self.skips)}
        if self.own_parts():
            metadata[PARTS] = self.own_parts()
        if self.patch_size != PATCH_SIZE and (size := getattr(self, "pretrained_cfg", {}).get("input_size")):
            metadata[GRID] = grid_of(size, self.patch_size)
        return metadata

    def run_layers(self, x: Tensor, take: list[int], depth: int, checkpointing: bool) -> tuple[Tensor, list[Tensor]]:
        """The stem and the first `depth` layers. Returns the last output, and those of the layers in `take`."""
        layers = list(self.blocks)[:depth]
        if checkpointing:
            x = checkpointed(self.stem, x)
            step = checkpointing_step(layers, self.skips[:depth], self.training, x)
        else:
            x = self.stem(x)
        streams = [x] * self.stream_count  # each (N, dim, H / patch_size, W / patch_size)
        taken = []
        for i, layer in enumerate(layers):
            skip = streams[layer.source]
            x = step(layer, x, skip) if checkpointing else layer(x, skip)
            streams[layer.stream] = x
            if i in take:
                taken.append(x)
        return x, taken

    def run_parts(self, x: Tensor, take: list[int], count: int) -> tuple[Tensor, list[Tensor]]:
        """`run_layers`, or the fast path in its place."""
        checkpointing = self.grad_checkpointing and torch.is_grad_enabled() and not is_transforming()
        if self.fast_path is not None and is_eager(x):
            found = self.fast_path(self, x, take, count, checkpointing)
            if found is not None:
                return found
        return self.run_layers(x, take, count, checkpointing)

    def forward_features(self, x: Tensor) -> Tensor:
        return self.run_parts(x, [], len(self.blocks))[0]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.head_drop(self.global_pool(x))
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the layers that the chosen intermediates do not need."""
        take, last = feature_take_indices(len(self.blocks), indices)
        del self.blocks[last + 1 :], self.skips[last + 1 :], self.feature_info[last + 1 :]
        if prune_head:
            self.reset_classifier(0, "")
        refresh_cfg(self)
        return take

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool is not None:
            self.global_pool = SelectAdaptivePool2d(pool_type=global_pool, flatten=bool(global_pool))
        self.num_classes = num_classes
        self.head_hidden_size = self.num_features * self.global_pool.feat_mult()
        like = self.stem.conv.weight
        self.head: nn.Module = nn.Identity()
        if num_classes > 0:
            self.head = nn.Linear(self.head_hidden_size, num_classes, device=like.device, dtype=like.dtype)
        self.global_pool.train(self.training)
        self.head.train(self.training)
        refresh_cfg(self, new_head=True)

    def get_classifier(self) -> nn.Module:
        return self.head

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"stem": r"^stem", "blocks": r"^blocks\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute activations in the backward pass. For fold >= 2, training memory then does not grow with depth."""
        self.grad_checkpointing = enable
