"""The complexity study's base networks, as timm models that scale by depth, width, cardinality and growth.

`layers` counts the convolutions on the longest path, so neither the shortcuts' projections nor the classifier.
`width` is the first stage's channels. It may be a fraction, since later stages multiply it before rounding.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from timm.layers import ClassifierHead, ConvNormAct
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.densenet import DenseBlock, DenseTransition
from timm.models.resnet import BasicBlock, Bottleneck, downsample_conv
from torch import Tensor, nn

from timm_foldnet.models.features import WithIntermediates
from timm_foldnet.private import feature_take_indices

GROUP_WIDTH = 4  # ResNeXt's channels in a group, in the first stage
LIMITS = {"layers": 1000, "width": 1024, "cardinality": 256, "growth": 256}
# Each kind's convolutions in the stem, in a block and between stages, and its most stages.
_SHAPES = {
    "cnn": (2, 2, 0, 4),
    "resnet": (2, 2, 0, 4),
    "bottleneck": (1, 3, 0, 3),
    "resnext": (1, 3, 0, 3),
    "densenet": (1, 2, 2, 3),
}


def _blocks_per_stage(kind: str, layers: int) -> list[int]:
    """More layers lengthen the stages, the last ones first. Only a network with fewer blocks has fewer stages."""
    stem, each, between, stages = _SHAPES[kind]
    blocks, rest = divmod(layers - stem - between, each)
    fewest = stages if between else 1
    if rest or blocks < fewest:
        valid = ", ".join(str(stem + between + each * n) for n in range(fewest, fewest + 4))
        raise ValueError(f"layers of base_{kind} must be {valid} and so on, got {layers}")
    stages = min(stages, blocks)
    return [(blocks + stage) // stages for stage in range(stages)]


class Part(NamedTuple):
    module: nn.Module
    channels: int  # of its output
    stride: int = 1


def _stem(kind: str, in_chans: int, channels: int, stride: int) -> Iterator[Part]:
    yield Part(ConvNormAct(in_chans, channels, 3, stride=min(2, stride)), channels, min(2, stride))
    for _ in range(_SHAPES[kind][0] - 1):
        yield Part(ConvNormAct(channels, channels, 3), channels)
    if stride == 4:
        yield Part(nn.MaxPool2d(3, 2, 1), channels, 2)


def _stages(kind: str, counts: list[int], width: float, cardinality: int) -> Iterator[Part]:
    outputs = round(width)
    for stage, count in enumerate(counts):
        for index in range(count):
            inputs, planes, stride = outputs, round(width * 2**stage), 2 if stage and not index else 1
            outputs = planes * (Bottleneck.expansion if _SHAPES[kind][1] == 3 else 1)
            if kind == "cnn":
                pair = nn.Sequential(ConvNormAct(inputs, planes, 3, stride=stride), ConvNormAct(planes, planes, 3))
                yield Part(pair, outputs, stride)
                continue
            shortcut = downsample_conv(inputs, outputs, 1, stride) if (stride, inputs) != (1, outputs) else None
            # timm's channels in a group are floor(planes * base_width / 64).
            groups: Any = {"cardinality": cardinality, "base_width": 64 * (GROUP_WIDTH * 2**stage + 0.5) / planes}
            block = BasicBlock if kind == "resnet" else Bottleneck
            yield Part(
                block(inputs, planes, stride, shortcut, **(groups if kind == "resnext" else {})), outputs, stride
            )


def _dense(counts: list[int], channels: int, growth: int) -> Iterator[Part]:
    for stage, count in enumerate(counts):
        if stage:
            yield Part(DenseTransition(channels, channels // 2), channels // 2, 2)
            channels //= 2
        yield Part(DenseBlock(count, channels, 4, growth), channels + count * growth)
        channels += count * growth
    yield Part(nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU()), channels)


class BaseNetwork(WithIntermediates):
    def __init__(
        self,
        kind: str,
        layers: int,
        width: float = 64,
        cardinality: int = 32,
        growth: int = 12,
        stem_stride: int = 2,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        for name, value in zip(LIMITS, (layers, width, cardinality, growth), strict=True):
            if not isinstance(value, int | float if name == "width" else int) or not 1 <= value <= LIMITS[name]:
                raise ValueError(f"{name} must be a number from 1 to {LIMITS[name]}, got {value!r}")
        if stem_stride not in (1, 2, 4):
            raise ValueError(f"stem_stride must be 1, 2 or 4, got {stem_stride!r}")
        self.in_chans, self.num_classes = in_chans, num_classes
        counts, channels = _blocks_per_stage(kind, layers), round(width)
        groups = {
            "stem": _stem(kind, in_chans, channels, stem_stride),
            "blocks": _dense(counts, channels, growth)
            if kind == "densenet"
            else _stages(kind, counts, width, cardinality),
        }
        self.stem, self.blocks = nn.Sequential(), nn.Sequential()
        self.feature_info: list[dict[str, Any]] = []  # one entry for each part of the stem, and each block
        reduction = 1
        for name, parts in groups.items():
            for index, part in enumerate(parts):
                getattr(self, name).append(part.module)
                reduction *= part.stride
                self.feature_info.append(
                    {"num_chs": part.channels, "reduction": reduction, "module": f"{name}.{index}"}
                )
        self.head_hidden_size = self.num_features = self.feature_info[-1]["num_chs"]
        self.head = ClassifierHead(self.num_features, num_classes, global_pool, drop_rate)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        self.to(device, dtype)

    def forward_features(self, x: Tensor) -> Tensor:
        return self.blocks(self.stem(x))

    def run_parts(self, x: Tensor, take: list[int], count: int) -> tuple[Tensor, list[Tensor]]:
        taken = []
        for index, part in enumerate([*self.stem, *self.blocks][:count]):
            x = part(x)
            if index in take:
                taken.append(x)
        return x, taken

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        take, last = feature_take_indices(len(self.feature_info), indices)
        del self.blocks[max(0, last + 1 - len(self.stem)) :], self.stem[last + 1 :], self.feature_info[last + 1 :]
        self.head.in_features = self.head_hidden_size = self.num_features = self.feature_info[-1]["num_chs"]
        if prune_head:
            self.reset_classifier(0, "")
        return take

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)
        like = next(self.stem.parameters())  # a head with no weights does not know its device
        self.head.to(like.device, like.dtype).train(self.training)


_DEFAULTS: dict[str, dict[str, Any]] = {
    **{f"base_{kind}": {"kind": kind, "layers": 10} for kind in ("cnn", "resnet", "bottleneck", "resnext")},
    "base_densenet": {"kind": "densenet", "layers": 85, "width": 24},
    "base_resnet4": {"kind": "resnet", "layers": 4},
}
NAMES = tuple(_DEFAULTS)
_CFG = {"input_size": (3, 224, 224), "crop_pct": 1.0, "first_conv": "stem.0.conv", "classifier": "head.fc"}
_POOL_SIDES = {"base_cnn": 14, "base_resnet": 14, "base_resnet4": 112}  # the others have three stages, and 28
# timm's register_model reads this.
default_cfgs = generate_default_cfgs({name: _CFG | {"pool_size": (_POOL_SIDES.get(name, 28),) * 2} for name in NAMES})


def _register(name: str) -> None:
    def entrypoint(pretrained: bool = False, **kwargs: Any) -> nn.Module:
        features = {"out_indices": 3, "feature_cls": "getter"}  # the last three
        return build_model_with_cfg(BaseNetwork, name, pretrained, feature_cfg=features, **(_DEFAULTS[name] | kwargs))

    entrypoint.__name__ = name
    register_model(entrypoint)


for _name in NAMES:
    _register(_name)
