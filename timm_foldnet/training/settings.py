"""A run's settings: resolved once, stored in run.json, and read from there when the run resumes."""

import json
import shlex
from dataclasses import asdict, dataclass, fields
from typing import Any

from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.errors import FoldNetError
from timm_foldnet.options import flag
from timm_foldnet.training.options import DEFAULT_MODEL
from timm_foldnet.training.recipes import Recipe
from timm_foldnet.training.schedule import total_steps


class DifferentRun(FoldNetError):
    """The output folder holds a run with other settings or other data."""


@dataclass(frozen=True)
class Settings:
    asked: dict[str, Any]  # the options that were given and that decide the result
    execution: dict[str, Any]  # the others, which are a resumed run's defaults
    command: str
    hardware: str

    model: str  # as timm names it
    pretrained: bool
    model_kwargs: dict[str, Any]
    preprocessing: Preprocessing

    dataset: str  # its name
    source: str | None  # where it was, unless it was a Python object
    data_digest: str | None
    holdout: float | None  # if one was asked for
    stratified_holdout: bool
    train_images: int
    split: str  # what each epoch is scored on

    recipe_name: str | None
    recipe: Recipe
    seed: int

    @property
    def steps(self) -> int:
        return total_steps(self.recipe, self.train_images)

    def to_dict(self) -> dict[str, Any]:
        stored = asdict(self)
        stored["training"] = {"seed": stored.pop("seed"), **stored.pop("recipe")}
        return json.loads(json.dumps(stored | {"steps": self.steps}))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Settings":
        training = dict(stored["training"])
        parts: dict[str, Any] = {f.name: stored.get(f.name) for f in fields(cls)}
        parts |= {"seed": training.pop("seed"), "recipe": Recipe(**training)}
        parts["preprocessing"] = Preprocessing.from_config(stored["preprocessing"])
        return cls(**parts)

    def as_options(self) -> dict[str, Any]:
        """The options that repeat this run, whatever the defaults then are. A Python object is named in <>."""
        _, height, width = self.preprocessing.input_size
        options = {
            "model": self.model.removeprefix("local-dir:"),
            "data": self.source or f"<{self.dataset}>",
            "pretrained": self.pretrained,
            "recipe": self.recipe_name,
            "img_size": height if height == width else None,
            "in_chans": self.preprocessing.input_size[0],
            "model_kwargs": self.model_kwargs,
            "seed": self.seed,
            "holdout": self.holdout,
            "stratified_holdout": self.stratified_holdout,
        }
        others = {name: value for name, value in self.asked.items() if name not in (*options, "budget")}
        return {name: value for name, value in (options | others | asdict(self.recipe)).items() if value is not None}


def as_command(asked: dict[str, Any], data: str) -> str:
    """The options as a line for the shell."""
    words = ["foldnet", "train"]
    for name, value in ({"model": DEFAULT_MODEL, "data": data} | asked).items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, dict):
            words += [flag(name), *(f"{key}={item}" for key, item in value.items())] if value else []
        else:
            words += [flag(name), str(value).removesuffix(".0") if isinstance(value, float) else str(value)]
    return shlex.join(words)
