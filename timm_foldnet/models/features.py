"""What `features_only=True` returns."""

from collections.abc import Mapping

from timm_foldnet.private import FeatureGetterNet


class FoldNetFeatures(FeatureGetterNet):
    """timm's wrapper, with the `return_layers` that transformers' `TimmBackbone` sets to get every hidden state."""

    __jit_unused_properties__ = ["return_layers"]  # noqa: RUF012 (TorchScript wants a list)

    @property
    def return_layers(self) -> Mapping[str, str]:
        return {layer["module"]: str(layer["index"]) for layer in self.feature_info.get_dicts(idx=self.out_indices)}

    @return_layers.setter
    def return_layers(self, layers: Mapping[str, str]) -> None:
        indices = [layer["index"] for layer in self.feature_info.info if layer["module"] in layers]
        self.out_indices = indices  # type: ignore[assignment]  # timm keeps a list here too
