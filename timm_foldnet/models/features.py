"""timm's interface to a model's intermediate outputs, and what `features_only=True` returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from timm_foldnet.private import FeatureGetterNet, feature_take_indices


class WithIntermediates(nn.Module):
    """A model that runs its parts one after another."""

    feature_info: list[dict[str, Any]]  # an entry for each part

    def run_parts(self, x: Tensor, take: list[int], count: int) -> tuple[Tensor, list[Tensor]]:
        """Run the first `count` parts. Returns the last output, and those of the parts in `take`."""
        raise NotImplementedError

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of the chosen parts: the last `indices` if an int, all if None. No final norm applies."""
        if output_fmt != "NCHW":
            raise ValueError("output_fmt must be NCHW")
        take, last = feature_take_indices(len(self.feature_info), indices)
        x, intermediates = self.run_parts(x, take, last + 1 if stop_early else len(self.feature_info))
        if intermediates_only:
            return intermediates
        return x, intermediates


class FoldNetFeatures(FeatureGetterNet):
    """timm's wrapper, with the `return_layers` that transformers' `TimmBackbone` sets to get every hidden state."""

    @property
    def return_layers(self) -> Mapping[str, str]:
        return {layer["module"]: str(layer["index"]) for layer in self.feature_info.get_dicts(idx=self.out_indices)}

    @return_layers.setter
    def return_layers(self, layers: Mapping[str, str]) -> None:
        indices = [layer["index"] for layer in self.feature_info.info if layer["module"] in layers]
        self.out_indices = indices  # type: ignore[assignment]  # timm keeps a list here too
