"""Telling train, val and test from the names that people give to folders and files."""

import re
from functools import lru_cache

from timm_foldnet.data.dataset import split_name

_OTHER_SPELLINGS = {
    **dict.fromkeys(("trainval", "trn"), "train"),
    **dict.fromkeys(("dev", "eval", "evaluation", "validate", "validating"), "val"),
    **dict.fromkeys(("tests", "holdout"), "test"),
}
_GENERIC = "sets?|data|datasets?|splits?|images?|imgs?|pics|pictures|photos|files|folder|dir|jpe?g|png"


def words_of(name: str) -> list[str]:
    """`TrainSet_v2` has the words train, set and v."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_generic(name: str) -> bool:
    """Whether a name such as `images` or `data_2` says nothing about what is in it."""
    return re.fullmatch(f"({_GENERIC})+", "".join(words_of(name))) is not None


def _split_of_word(word: str) -> str | None:
    word = re.sub(f"({_GENERIC})+$", "", word)
    return split_name(word) or _OTHER_SPELLINGS.get(word)


@lru_cache(maxsize=2**16)
def mentioned_split(name: str) -> str | None:
    """The one split in a name such as `seg_train`. The class `bullet_train` mentions one too."""
    splits = {_split_of_word(word) for word in words_of(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=2**16)
def plain_split(name: str) -> str | None:
    """The split of a name that says nothing else, such as `training_set`, `TestImages` or `val2017`."""
    if all(_split_of_word(word) or is_generic(word) for word in words_of(name)):
        return mentioned_split(name)
    return None


def plainness(name: str) -> int:
    """Where several names mention one split, the plainest has it: `train`, then `train2`, then `train_augmented`."""
    return 2 if split_name(name) else 1 if plain_split(name) else 0


def split_of_folders(folders: list[str]) -> str | None:
    """The split of the first of a path's folders that is named for one."""
    return next(filter(None, map(plain_split, folders)), None)
