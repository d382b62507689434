"""Parquet files that hold images: one file, or a folder of them with the split in each file's path."""

import glob
from collections import defaultdict
from itertools import islice
from pathlib import Path

from timm_foldnet.data.dataset import Dataset, ReadOptions, file_fingerprint
from timm_foldnet.data.listing import files_in, image_files, subfolders
from timm_foldnet.data.split_names import mentioned_split, words_of
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.progress import say

LEVELS = 2  # of folders above the files


def _files(path: Path, levels: int = LEVELS) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".parquet" else []
    below = [file for folder in subfolders(path) for file in _files(folder, levels - 1)] if levels else []
    return sorted(files_in(path, (".parquet",)) + below)


def _image_rows(file: Path) -> int | None:
    """How many images a file holds, or None if it cannot be read."""
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(file)
    except (OSError, ValueError):
        return None
    has_bytes = any(c.physical_type == "BYTE_ARRAY" and c.logical_type.type == "NONE" for c in metadata.schema)
    return metadata.num_rows if has_bytes else 0


def recognises(path: Path, options: ReadOptions) -> bool:
    """A folder that has image files too is read as whichever holds more images."""
    files = _files(path)
    if not files:
        return False
    counts = [_image_rows(file) for file in files]
    rows = sum(filter(None, counts))
    if path.is_file():
        return counts != [0]  # without images, it is a label file
    images = sum(1 for _ in islice(image_files(path), rows + 1))
    if 0 < rows <= images:
        say(f"{files[0].name} is not used, since the folder has image files. To use it, give it to --data")
    return images == 0 or images < rows


def read(path: Path, options: ReadOptions) -> Dataset:
    import datasets

    from timm_foldnet.data.tables import from_tables, without_progress_bars

    files = _files(path)
    counts = {file: _image_rows(file) for file in files}
    if any(counts.values()):
        files = [file for file in files if counts[file] != 0]
    root = path if path.is_dir() else path.parent
    groups: dict[str | None, list[Path]] = defaultdict(list)
    for file in _of_config(root, files, options.config):
        words = reversed(words_of(str(file.relative_to(root))))
        groups[next(filter(None, map(mentioned_split, words)), None)].append(file)
    if None in groups and len(groups) > 1:
        raise FoldNetError(f"cannot tell the split of {groups[None][0]}. Put train, val or test in its name")
    tables, versions = {}, {}
    for split, group in groups.items():
        name = split or "train"
        versions[name] = file_fingerprint(group)
        try:
            with without_progress_bars():
                tables[name] = datasets.Dataset.from_parquet([glob.escape(str(file)) for file in group])
        except (datasets.exceptions.DatasetsError, ValueError) as error:
            cause = brief(error.__cause__ or error)
            raise FoldNetError(f"cannot read the {name} Parquet files of {path}: {cause}. Write them again") from error
    return from_tables(path.stem, tables, options, versions)


def _of_config(root: Path, files: list[Path], config: str | None) -> list[Path]:
    """Folders that each have their own file or folder for a split are the configs of a Hub dataset."""
    configs: dict[str, list[Path]] = defaultdict(list)
    configs_by_split: dict[str, set[str]] = defaultdict(set)
    for file in files:
        parts = file.relative_to(root).parts
        depth = next((depth for depth, part in enumerate(parts) if mentioned_split(part)), len(parts) - 1)
        above = [part for part in parts[:depth] if part != "data"]
        name = above[-1] if above else "default"
        configs[name].append(file)
        if split := mentioned_split(parts[depth]):
            configs_by_split[split].add(name)
    if config in configs:
        return configs[config]
    if config or any(len(names) > 1 for names in configs_by_split.values()):
        raise FoldNetError(f"{root} has the configs {', '.join(configs)}. Choose one with --data-config")
    return files
