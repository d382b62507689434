"""Widening and deepening a trained FoldNet without changing the function that it computes."""

import torch
from torch import Tensor

from timm_foldnet.errors import FoldNetError
from timm_foldnet.models.config import model_args
from timm_foldnet.models.foldnet import FoldNet

# Adam and Muon move all the zero weights at once. At full gain, the new channels would then drown the old ones.
NEW_GAIN = 0.1


def layer_places(fold: int, old_depth: int, new_depth: int) -> list[int]:
    """Where each old layer goes. New ones come in groups that return the streams to their order, evenly spread."""
    group = max(1, 2 * (fold - 1))
    groups, rest = divmod(new_depth - old_depth, group)
    if groups < 0 or rest:
        raise FoldNetError(
            f"at folding length {fold}, depth {old_depth} grows in steps of {group}, which cannot reach {new_depth}. "
            f"Try {old_depth + max(1, groups + 1) * group}"
        )
    return [layer + group * (layer * groups // old_depth) for layer in range(old_depth)]


def grown_state(old: dict[str, Tensor], target: FoldNet) -> dict[str, Tensor]:
    """Weights for the trunk of `target`, with the input channels and the head of `old`. The same on every call.

    New channels are random but have no outgoing weights into old ones; new layers are random but have zero
    output. Both still get gradients, so they learn.
    """
    old_dim, in_chans = old["stem.conv.weight"].shape[:2]
    if target.num_features < old_dim:
        raise FoldNetError(f"a model of width {old_dim} cannot grow to width {target.num_features}. Choose a wider one")
    places = layer_places(target.fold, sum(key.endswith("depthwise.weight") for key in old), len(target.blocks))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        blank = FoldNet(**model_args(target), in_chans=in_chans, num_classes=0, device="cpu")
    new = blank.to(torch.promote_types(old["stem.conv.weight"].dtype, torch.float32)).state_dict()
    for key, value in new.items():
        if key.endswith(("norm.weight", "norm1.weight", "norm2.weight")):
            value[old_dim:] = NEW_GAIN
    for layer in set(range(len(target.blocks))) - set(places):
        new[f"blocks.{layer}.norm2.weight"].zero_()
    for key, value in old.items():
        part, _, rest = key.partition(".")
        if part == "head":  # a pooling such as catavgmax puts several copies of the channels side by side
            extra = (0, target.num_features - old_dim)
            padded = torch.nn.functional.pad(value.unflatten(1, (-1, old_dim)), extra) if rest == "weight" else None
            new[key] = value if padded is None else padded.flatten(1)
            continue
        if part == "blocks":
            layer_text, _, rest = rest.partition(".")
            key = f"blocks.{places[int(layer_text)]}.{rest}"
        if rest == "pointwise.weight":
            new[key][:old_dim] = 0
        new[key][tuple(slice(size) for size in value.shape)] = value
    return new
