"""Class names: making WordNet ids readable, and matching a dataset's classes to a model's."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import numpy as np

from timm_foldnet.errors import FoldNetError


@cache
def _lemmas() -> dict[str, str]:
    table = files("timm.data").joinpath("_info/imagenet_synset_to_lemma.txt").read_text(encoding="utf-8")
    return dict(line.split("\t", 1) for line in table.splitlines())


def _words(name: str) -> str:
    return _lemmas().get(name, name) if re.fullmatch(r"n\d{8}", name) else name


def readable(classes: Sequence[str]) -> list[str]:
    """WordNet ids such as n01443537 in words, unless two classes would then share a name."""
    words = [_words(name) for name in classes]
    return words if len(set(words)) == len(words) else list(classes)


def positions(classes: Sequence[str], model_classes: Sequence[str]) -> np.ndarray:
    """The model's index of each class of a dataset, by name, or -1."""
    index = {name: i for i, name in enumerate(readable(model_classes))} | {n: i for i, n in enumerate(model_classes)}
    return np.array([index.get(name, index.get(_words(name), -1)) for name in classes])


def match(labels: np.ndarray, classes: Sequence[str], model_classes: Sequence[str]) -> np.ndarray:
    """A split's labels as the model's indices. Every class in the split must be one of the model's."""
    found = positions(classes, model_classes)
    if unknown := [classes[label] for label in np.unique(labels) if found[label] < 0]:
        raise FoldNetError(
            f"the model does not know {len(unknown)} of the dataset's classes ({some(unknown)}); it has "
            f"{len(model_classes)} ({some(model_classes)}). Name the classes as the model does, or fine-tune it first"
        )
    return found[labels]


def some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (", ..." if len(names) > 3 else "")
