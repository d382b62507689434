"""Class names: making WordNet ids readable, and matching them between splits and to a model's."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from timm.data import ImageNetInfo

from timm_foldnet.data.dataset import Dataset, indices, ordered
from timm_foldnet.data.known import HUB_SPELLINGS, is_wordnet_id
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import say

ONE_LABEL_ONLY = "Several labels for one image are not supported: a model learns one class an image"
# ImageNet-1k has two cranes, the bird and the machine. This is the machine's name in ILSVRC/imagenet-1k.
_DISTINCT_WORDS = {"n03126707": "crane2"}
_imagenet = cache(ImageNetInfo)


def _lemma(name: str) -> str:
    try:
        return _imagenet().label_name_to_description(name) if is_wordnet_id(name) else name
    except KeyError:
        return name


def _words(name: str) -> str:
    return _DISTINCT_WORDS.get(name) or _lemma(name)


def readable(classes: Sequence[str]) -> list[str]:
    """WordNet ids such as n01443537 in words. Classes that would then share a name keep their ids."""
    words = [_words(name) for name in classes]
    counts = Counter(words)
    return [word if counts[word] == 1 else name for name, word in zip(classes, words, strict=True)]


def spelling(name: str) -> str:
    """What is left of a class name without letter case, spaces, underscores, inner hyphens and leading zeros."""
    name = unicodedata.normalize("NFKC", name).casefold()
    name = re.sub(r"(?<!\d)0+(?=\d)", "", name) if "." not in name else name
    return re.sub(r"[\s_]|(?<=\w)-(?=[^\W\d])", "", name)


def _by_spelling(names: Iterable[str]) -> dict[str, str]:
    """Without names that only their spelling tells apart, such as the letters A and a."""
    spelled = {name: spelling(name) for name in names}
    counts = Counter(spelled.values())
    return {key: name for name, key in spelled.items() if counts[key] == 1}


def positions(classes: Sequence[str], model_classes: Sequence[str]) -> np.ndarray:
    """The model's index of each class of a dataset, by name, or -1."""
    index = {name: i for i, name in enumerate(readable(model_classes))} | {n: i for i, n in enumerate(model_classes)}
    ours, theirs = _by_spelling(classes), _by_spelling(index)
    respelled = {name: theirs[key] for key, name in ours.items() if key in theirs}
    in_words = readable(classes)
    taken = set(in_words)
    found = []
    for name, words in zip(classes, in_words, strict=True):
        # A model may carry the names of the Hub's copy of this dataset, or call either crane "crane".
        on_hub = HUB_SPELLINGS.get(name, name)
        rarer = [other for other in (on_hub, _lemma(on_hub), _lemma(name)) if other not in taken]
        candidates = (name, words, *rarer, respelled.get(name, name))
        found.append(next((index[candidate] for candidate in candidates if candidate in index), -1))
    return np.array(found)


def match(labels: np.ndarray, classes: Sequence[str], model_classes: Sequence[str]) -> np.ndarray:
    """A split's labels as the model's indices. Every class in the split must be one of the model's."""
    found = positions(classes, model_classes)
    if unknown := [classes[label] for label in np.unique(labels) if found[label] < 0]:
        raise FoldNetError(
            f"the model does not know {len(unknown)} of the dataset's classes ({some(unknown)}); it has "
            f"{len(model_classes)} ({some(model_classes)}). Name the classes as the model does, or fine-tune it first"
        )
    return found[labels]


def join_splits(parts: dict[str, Dataset]) -> Dataset:
    """One dataset from splits that each named their own classes. The training split's spelling wins."""
    reference = "train" if "train" in parts else next(iter(parts))
    names = {split: _respelled(part, split, parts[reference].classes, reference) for split, part in parts.items()}
    classes = ordered(name for split_names in names.values() for name in split_names)
    splits = {}
    for split, part in parts.items():
        (images,) = part.splits.values()
        splits[split] = replace(images, labels=indices(names[split], classes)[images.labels])
    return Dataset(parts[reference].name, classes, splits)


def _respelled(part: Dataset, split: str, known: list[str], reference: str) -> list[str]:
    extra, missing = ordered(set(part.classes) - set(known)), ordered(set(known) - set(part.classes))
    theirs = _by_spelling(missing)
    renamed = {name: theirs[key] for key, name in _by_spelling(extra).items() if key in theirs}
    if renamed:
        say(f"Reading {some(list(renamed))} in {split} as {some(list(renamed.values()))} in {reference}")
    extra = [name for name in extra if name not in renamed]
    missing = ordered(set(missing) - set(renamed.values()))
    if extra and len(extra) == len(part.classes):
        raise FoldNetError(
            f"the splits of {part.name} share no class: {reference} has {some(known)} and {split} has {some(extra)}. "
            "Name the classes alike, or give one split's folder to --data"
        )
    for name in extra[:100]:
        for close in difflib.get_close_matches(name, missing, cutoff=0.75):
            if re.findall(r"\d+", name) == re.findall(r"\d+", close):  # class_12 is no misspelling of class_13
                raise FoldNetError(
                    f"{part.name} has the class {close!r} only in {reference}, and {name!r} only in {split}. "
                    "Name them alike, or apart"
                )
    if extra:
        say(f"{len(extra):,} classes of {split} have no image in {reference}: {some(extra)}")
    return [renamed.get(name, name) for name in part.classes]


def combined_label(labels: Collection[str]) -> str | None:
    """A label such as `cat;dog`, `3 7` or `cat dog` that lists other labels."""
    known = set(labels)
    for label in labels:
        parts = re.split(r"\s*[;|]\s*", label)
        if (len(parts) > 1 and known.intersection(parts)) or re.fullmatch(r"\d+( \d+)+", label):
            return label
    # Names hold commas and spaces too. Among many such as `sea lion`, one `tiger cat` is not a tiger and a cat.
    for separator in (r"\s*,\s*", r"\s+"):
        separated = [label for label in labels if re.search(separator, label)]
        combined = [label for label in separated if known.issuperset(re.split(separator, label))]
        if 2 * len(combined) > len(separated):
            return combined[0]
    return None


def some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (", ..." if len(names) > 3 else "")
