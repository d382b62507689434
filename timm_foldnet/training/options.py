"""What a user asks of a training run. An option that was not given is None."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import yaml

from timm_foldnet.data.in_memory import Data
from timm_foldnet.errors import FoldNetError
from timm_foldnet.inference.trained import ModelSource
from timm_foldnet.options import (
    DATA_HELP,
    DURATION,
    KEYWORDS,
    PRECISIONS,
    SHARE,
    SWITCH,
    DataOptions,
    Kind,
    Options,
    RuntimeOptions,
    one_of,
    option,
    path,
    several,
    source,
    text,
    whole,
)
from timm_foldnet.training.recipes import RECIPES, Recipe

DEFAULT_MODEL, DEFAULT_DATA, DEFAULT_SEED = "foldnet2_h64_n16", "digits", 42
_SWITCH_OR_PATH = Kind(lambda given: given if isinstance(given, bool) else path().convert(given), "PLOT", "?")


@dataclass(frozen=True)
class _Positional(Options):
    model: ModelSource | None = option(
        source("NAME"), f"a timm name, a folder or hf-hub:OWNER/REPO (default: {DEFAULT_MODEL})"
    )
    data: Data = option(source("SOURCE"), f"{DATA_HELP} (default: {DEFAULT_DATA})", "--data-dir")


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """With the model, the data and the recipe, these decide the result."""

    pretrained: bool | None = option(SWITCH, "start from the model's trained weights")
    recipe: str | None = option(one_of(RECIPES), "default: fast, or finetune with trained weights")
    budget: float | str | None = option(DURATION, "fit the whole schedule into this time, in place of --epochs")
    img_size: int | None = option(
        whole(1), "side of the images (default: from the weights and the data)", group="model"
    )
    in_chans: int | None = option(one_of((1, 3)), "1 for greyscale", group="model")
    model_kwargs: dict[str, Any] | None = option(KEYWORDS, "for timm.create_model", group="model")
    seed: int | None = option(whole(0, 2**32 - 1), f"default: {DEFAULT_SEED}", group="model")
    crop_mode: str | None = option(
        one_of(("squash", "center")), "how an image of another shape is fitted (default: squash)", group="data"
    )
    holdout: float | None = option(SHARE, "score on this share of the training images", group="data")
    stratified_holdout: bool | None = option(
        SWITCH, "hold out exactly that share of each class; for data that will not change", group="data"
    )


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(RuntimeOptions):
    """How a run is carried out. These may change when it resumes."""

    amp_dtype: str | None = option(
        one_of(("auto", *PRECISIONS)), "default: bfloat16 where the hardware has it", group="execution"
    )
    grad_checkpointing: bool | None = option(SWITCH, "default: when the batch would not fit", group="execution")
    stream: bool | None = option(
        SWITCH, "decode images as they are needed (default: for large sets)", group="execution"
    )
    workers: int | None = option(whole(), "processes that decode images", "-j", group="execution")
    checkpoint_interval: float | str | None = option(DURATION, "time between saves (default: 2m)", group="execution")
    log_with: list[str] | str | None = option(
        several(text("TRACKER")), "Accelerate's trackers, such as tensorboard", group="execution"
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ExecutionOptions, Recipe, DataOptions, RunOptions, _Positional):
    output: str | Path | None = option(path("DIR"), "the run folder; the same command resumes it (default: in runs/)")
    resume: str | Path | None = option(path("DIR"), "continue the run in this folder, with its own settings")
    config: str | Path | None = option(path("FILE"), "read options from YAML, such as a run's args.yaml", "-c")
    time_limit: float | str | None = option(DURATION, "save and stop after this long", group="execution")
    lr_range_test: bool | str | Path | None = option(
        _SWITCH_OR_PATH, "find a learning rate, and train nothing", group="other jobs"
    )
    push_to_hub: str | None = option(text("OWNER/REPO"), "publish the finished model", group="other jobs")
    private: bool | None = option(SWITCH, "make that repo private", group="other jobs")

    def with_defaults(self, defaults: dict[str, Any]) -> "TrainOptions":
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def with_config(self) -> "TrainOptions":
        """With the options in the `config` file, where no others were given."""
        if self.config is None:
            return self
        try:
            content = yaml.safe_load(Path(self.config).read_bytes()) or {}
        except yaml.YAMLError as error:
            raise FoldNetError(f"{self.config} is not YAML: {' '.join(str(error).split())}") from error
        if not isinstance(content, dict):
            raise FoldNetError(f"{self.config} must hold lines of the form `epochs: 5`")
        aliases = {alias.lstrip("-"): f.name for f in fields(self) for alias in f.metadata["aliases"]}
        names = [str(key).lstrip("-") for key in content]
        names = [aliases.get(name.replace("_", "-"), name.replace("-", "_")) for name in names]
        settings = dict(zip(names, content.values(), strict=True))
        if self.budget is not None or self.epochs is not None:  # either replaces the file's length of training
            settings |= {"budget": None, "epochs": None}
        recipe_names = Recipe.__dataclass_fields__.keys()
        if self.recipe not in (None, settings.get("recipe")) and settings.keys() >= recipe_names:
            settings |= dict.fromkeys(recipe_names)  # a run's own file writes its whole recipe out
        try:
            self.check_names(settings)
            for name in ("model", "data"):
                if getattr(self, name) is None and str(settings.get(name)).startswith("<"):
                    raise FoldNetError(f"the {name} {settings[name]} was given from Python. Give it again")
            return replace(self.with_defaults(settings), config=None)
        except FoldNetError as error:
            raise FoldNetError(f"in {self.config}, {error}") from None
