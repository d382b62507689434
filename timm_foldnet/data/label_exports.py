"""The JSON and XML that labelling tools export, as one record an image."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from timm_foldnet.data.formats import is_image_name
from timm_foldnet.data.text import open_text
from timm_foldnet.errors import FoldNetError

MAX_JSON_BYTES = 200 * 10**6  # parsed whole, JSON takes about ten times its size in memory
Record = dict[str, object]


def read_json(path: Path) -> Iterator[Record]:
    """A list of objects, Label Studio's tasks, COCO's tables, or an object from file names to classes."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise FoldNetError(f"{path} is past the limit of {MAX_JSON_BYTES // 10**6} MB. Export CSV or JSON Lines")
    with open_text(path) as file:
        content = json.load(file)
    try:
        if isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys():
            yield from _coco(content)
        elif isinstance(content, dict):
            yield from ({"file": name, "label": label} for name, label in content.items() if is_image_name(name))
        else:
            for item in content:
                yield _label_studio_task(item) if isinstance(item.get("data"), dict) else item
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("it is not a list of objects, or a Label Studio or COCO export") from error


def _label_studio_task(task: dict[str, Any]) -> Record:
    """Each control of the labelling form becomes a column, with all that was chosen in it."""
    chosen: dict[str, list[str]] = defaultdict(list)
    for annotation in task.get("annotations") or task.get("completions") or []:
        if not annotation.get("was_cancelled"):
            for result in annotation["result"]:
                if choices := result.get("value", {}).get("choices"):
                    chosen[result.get("from_name", "choice")] += choices
    return {**task["data"], **chosen, "annotation_id": task.get("id")}


def _coco(content: dict[str, Any]) -> Iterator[Record]:
    names = {category["id"]: category["name"] for category in content["categories"]}
    labels = defaultdict(list)
    for annotation in content["annotations"]:
        labels[annotation["image_id"]].append(names[annotation["category_id"]])
    for image in content["images"]:
        yield {"file": image["file_name"], "label": labels[image["id"]], "annotation_id": image["id"]}


def read_cvat(path: Path) -> Iterator[Record]:
    """The format "CVAT for images", in which a class is a tag."""
    with path.open("rb") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == "image" and "name" in element.attrib:
                labels = [tag.get("label") for tag in element.iter("tag")]
                record: Record = {"file": element.get("name"), "label": labels, "annotation_id": element.get("id")}
                if subset := element.get("subset"):
                    record["subset"] = "train" if subset == "default" else subset
                yield record
                element.clear()
