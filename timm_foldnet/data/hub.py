"""Datasets on the Hugging Face Hub, copies of them that declare configs, and folders from `save_to_disk`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from timm_foldnet.data import archives, folders, label_files
from timm_foldnet.data.dataset import Dataset, ReadOptions
from timm_foldnet.data.listing import wrapped_folder
from timm_foldnet.errors import FoldNetError, brief

_ZIPS_AND_LABELS = (".zip", ".csv", ".jsonl", ".parquet")


def recognises(path: Path, options: ReadOptions) -> bool:
    """A copy with one config is left to the other readers, which know more layouts."""
    configs = _declared_configs(path)
    return _was_saved_to_disk(path) or len(configs) > 1 or options.config in configs


def read(path: Path, options: ReadOptions) -> Dataset:
    import datasets

    from timm_foldnet.data.tables import from_tables, without_progress_bars

    with _failing_with(lambda cause: f"cannot read {path}: {cause}. Copy it again"), without_progress_bars():
        if not _was_saved_to_disk(path):
            return _load(str(path), path.name, options)
        loaded = datasets.load_from_disk(str(path))
    return from_tables(path.name, loaded if isinstance(loaded, dict) else {"train": loaded}, options)


def read_repo(repo: str, options: ReadOptions) -> Dataset:
    advice = "Check the name and the network, or pass a local copy to --data"
    with _failing_with(lambda cause: f"{repo} is not a folder here, and the Hub did not give it ({cause}). {advice}"):
        return _load(repo, repo, options)


@contextmanager
def _failing_with(message: Callable[[str], str]) -> Iterator[None]:
    from datasets.exceptions import DatasetGenerationError

    try:
        yield
    except FoldNetError:
        raise
    except Exception as error:  # the clients below `datasets` raise many unrelated types
        cause = error.__cause__ if isinstance(error, DatasetGenerationError) else None
        raise FoldNetError(message(brief(cause or error))) from error


def _was_saved_to_disk(path: Path) -> bool:
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()


def _declared_configs(path: Path) -> list[str]:
    if not (path / "README.md").is_file():
        return []
    import yaml
    from huggingface_hub import metadata_load

    with suppress(yaml.YAMLError, ValueError, TypeError, KeyError):  # any README may be there
        return [config["config_name"] for config in (metadata_load(path / "README.md") or {})["configs"]]
    return []


def _load(source: str, name: str, options: ReadOptions) -> Dataset:
    import datasets

    from timm_foldnet.data.tables import from_tables

    try:
        builder = datasets.load_dataset_builder(source, options.config)
    except ValueError as error:
        configs = datasets.get_dataset_config_names(source)
        if options.config not in configs and (options.config or len(configs) > 1):
            names = ", ".join(configs)
            raise FoldNetError(f"{source} has the configs {names}. Choose one with --data-config") from error
        raise
    files = {str(split): list(urls) for split, urls in (builder.config.data_files or {}).items()}
    urls = [url.lower() for split_urls in files.values() for url in split_urls]
    is_zipped = any(url.endswith(".zip") for url in urls) and all(url.endswith(_ZIPS_AND_LABELS) for url in urls)
    if builder.name == "imagefolder" and is_zipped:
        return replace(_read_zips(files, source, options), name=name)
    builder.download_and_prepare()
    return from_tables(name, builder.as_dataset(), options)


def _read_zips(files: dict[str, list[str]], source: str, options: ReadOptions) -> Dataset:
    """`datasets` fails on class folders in a zip, and takes a zip for one split even if it holds train and test."""
    import datasets

    downloaded = datasets.DownloadManager().download(files)
    places = {Path(file): split if len(files) > 1 else "" for split, paths in downloaded.items() for file in paths}
    return archives.read_together(places, Path(source), partial(_read_unpacked, options=options))


def _read_unpacked(folder: Path, options: ReadOptions) -> Dataset:
    if label_files.recognises(folder, options):
        return label_files.read(folder, options)
    if inner := wrapped_folder(folder):
        return _read_unpacked(inner, options)
    if not folders.recognises(folder, options):
        raise FoldNetError(f"{folder} has no class folders and no label file. Choose a dataset with classes")
    return folders.read(folder, options)
