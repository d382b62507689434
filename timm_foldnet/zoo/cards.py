"""Model cards and the zoo's table, written from records."""

import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from timm_foldnet.models.weights import read_records
from timm_foldnet.progress import duration
from timm_foldnet.tables import as_text as text
from timm_foldnet.tables import markdown_table
from timm_foldnet.zoo.records import Record

PAPER = "The Incoherence of Deep Isotropic Neural Networks Increases Their Performance in Image Classification"
TABLE_START, TABLE_END = "<!-- zoo table: written by foldnet zoo cards -->", "<!-- end of zoo table -->"


def _code(content: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", content)), default=0))
    return f"{fence}{language}\n{content}\n{fence}"


def grown_notice(record: Record) -> str:
    return (
        f"{record['name']} has not been trained at this size. It is grown at load time from {record['grown_from']}, "
        f"and has that checkpoint's accuracy: {record['scores']['top1']:.2f}% top-1 on {record['data']['title']}."
    )


def table_rows(records: Iterable[Record]) -> list[list[str]]:
    rows = [["checkpoint", "data", "top-1", "paper", "incoherence", "parameters", "GFLOP"]]
    for record in records:
        rows.append(
            [
                record["name"],
                record["data"]["title"],
                f"{record['scores']['top1']:.2f}%" + (" (grown)" if "grown_from" in record else ""),
                f"{record['paper_top1']:.2f}%" if record.get("paper_top1") else "",
                f"{record['incoherence']:.4f}",
                f"{record['parameters']:,}",
                f"{record['flops'] / 1e9:.2f}",
            ]
        )
    return rows


def in_order(records: dict[str, Record]) -> list[Record]:
    return sorted(records.values(), key=lambda record: (record["data"]["title"], record["parameters"], record["name"]))


def table(records: dict[str, Record]) -> str:
    header, *rows = table_rows(in_order(records))
    notices = [grown_notice(record) for record in records.values() if "grown_from" in record]
    return "\n\n".join([markdown_table([header, *([f"`{row[0]}`", *row[1:]] for row in rows)]), *notices])


def _training(record: Record) -> str:
    parts = []
    for number, stage in enumerate(record["training"]):
        recipe = stage["recipe"]
        origin = f" as {stage['checkpoint']}" if stage.get("checkpoint", record["name"]) != record["name"] else ""
        parts.append(
            f"{'Then trained' if number else 'Trained'}{origin} for {recipe['epochs']} epochs on {stage['images']:,} "
            f"images with seed {recipe['seed']}, in {duration(stage['seconds'])} on {text(stage['hardware'])}:"
        )
        if number:
            grown = stage.get("checkpoint") != record["training"][number - 1].get("checkpoint")
            parts[-1] = f"{parts[-1][:-1]}. The folder `start` holds the weights so far{', grown' * grown}:"
        parts.append(_code(stage["command"], "sh"))
    if record["data"].get("key") == "cifar10-jpeg":
        parts.append("`cifar10-jpeg` stands for a folder that holds the JPEG copy.")
    return "\n\n".join(parts)


def _results(record: Record) -> str:
    scores, data = record["scores"], record["data"]
    interval = " (95% interval {:.2f} to {:.2f})".format(*scores["top1_ci95"]) if "top1_ci95" in scores else ""
    paper = record.get("paper_top1")
    rows = {
        "data": f"{text(data['title'])}: {scores['samples']:,} {data['split']} images, {record['classes']} classes",
        "top-1": f"{scores['top1']:.2f}%{interval}",
        "top-5": f"{scores['top5']:.2f}%",
        "top-1 in the paper": paper and f"{paper:.2f}% (lossless images, a longer schedule, the best epoch)",
        "incoherence": record["incoherence"] and f"{record['incoherence']:.4f}",
        "parameters": f"{record['parameters']:,}",
        "GFLOP an image": f"{record['flops'] / 1e9:.3f} at {'x'.join(map(str, record['input_size']))}",
    }
    return markdown_table([["measure", "value"], *([name, value] for name, value in rows.items() if value)])


def _terms(data: Record) -> str:
    return f"{data['credit']} {data['terms']}" if "terms" in data else ""


_METHOD = (
    "Each figure is from one run's last epoch, measured in float32 with the stored weights. The base recipe was tuned "
    "on images held out from CIFAR-10's training split, and the flags in each command were set without a search. "
    "Where training has several stages, the score of one was known when the next was planned, and a stage is kept "
    "only if it scores higher. No ImageNet weights or teacher were used."
)
_LIMITS = (
    "A classifier gives every image one of its own classes, also an image that shows none of them. Small training "
    "images make it less accurate on ordinary photos; fine-tune it on your own. It has not been tested for fairness "
    "or safety."
)


def repo_card(record: Record, repo: str | None = None) -> str:
    """The README.md of one Hub repo."""
    data, scores = record["data"], record["scores"]
    results = [
        EvalResult(
            task_type="image-classification",
            dataset_type=data.get("hub_id", "imagefolder"),
            dataset_name=data["title"],
            dataset_split=data["split"],
            metric_type="accuracy",
            metric_name=title,
            metric_value=round(scores[key], 2),
        )
        for key, title in (("top1", "Top-1 accuracy (%)"), ("top5", "Top-5 accuracy (%)"))
    ]
    metadata = ModelCardData(
        library_name="timm",
        pipeline_tag="image-classification",
        tags=["timm", "image-classification", *(["foldnet"] if record["incoherence"] else [])],
        license=data.get("license"),
        license_name="imagenet-non-commercial" if data.get("license") == "other" else None,
        datasets=[data["hub_id"]] if "hub_id" in data else None,
        model_name=record["name"],
        eval_results=results,
    )
    source = f"hf-hub:{repo}" if repo else record["name"]
    imports = "import timm\nimport timm_foldnet  # registers the architecture"
    usage = f'{imports}\n\nmodel = timm.create_model("{source}", pretrained=True).eval()'
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {text(record['name'])}",
        f"**{grown_notice(record)}**" if "grown_from" in record else "",
        f"An image classifier: `{record['architecture']}` for {text(data['title'])}, made with timm-foldnet."
        + (f" FoldNet is from the paper *{PAPER}*." if record["incoherence"] else ""),
        _code(usage, "python"),
        "## Results",
        _results(record),
        _METHOD if "terms" in data else "The figures are from the epoch that the run kept.",
        "## Training",
        _training(record),
        "## Data and limits",
        _terms(data),
        _LIMITS,
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def zoo_card(records: dict[str, Record]) -> str:
    """MODEL_CARD.md."""
    parts = [
        "# Model card\n\n<!-- Written by foldnet zoo cards from hub/*/record.json. -->",
        f"FoldNet image classifiers, after the paper *{PAPER}*.",
        table(records),
        _METHOD,
        "## Data and limits",
        *dict.fromkeys(_terms(record["data"]) for record in records.values()),
        _LIMITS,
    ]
    for record in in_order(records):
        parts += [f"## {record['name']}", _results(record)]
        parts += [grown_notice(record) if "grown_from" in record else _training(record)]
    return "\n\n".join(parts) + "\n"


def documents(hub: Path) -> dict[Path, str]:
    """What each generated file should hold. A README beside the zoo takes part if it has the table's markers."""
    records = read_records(hub)
    found = {hub / name / "README.md": repo_card(record) for name, record in records.items()}
    readme = hub.parent / "README.md"
    before, marker, rest = (readme.read_text(encoding="utf-8") if readme.is_file() else "").partition(TABLE_START)
    if marker:
        found[readme] = f"{before}{marker}\n{table(records)}\n{TABLE_END}{rest.partition(TABLE_END)[2]}"
        found[hub.parent / "MODEL_CARD.md"] = zoo_card(records)
    return found
