import json
import math
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse, stats
from support import ROOT, TINY

from timm_foldnet import incoherence
from timm_foldnet.data.dataset import Dataset, Split, array_split
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.data.subsets import class_counts, kept_rows, without
from timm_foldnet.models import baselines
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity import ambiguity, orders, pilot, trials
from timm_foldnet.studies.complexity.design import Design, presets
from timm_foldnet.studies.complexity.networks import Network, matched, parse_series
from timm_foldnet.training import jobs

SMALL = shlex.split(
    "study complexity --data digits --img-size 8 --classes 2 10 --fixed --repeats 1 --min-steps 30 --epochs 2 -b 16 "
    "--per-class 20 --amp-dtype float32 --jobs 1"
)
ONE = "--scale", "base_resnet4:width=8"


@given(st.integers(0, 100), st.integers(24, 40), st.sampled_from([None, 25]))
def test_subsets_are_nested_and_balanced_and_share_the_pixels(seed, total, cap):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(12), np.arange(20, 32)))
    split = array_split(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)
    data, counts = Dataset("x", list("abcdefghijkl"), {"train": split, "val": split}), np.bincount(labels)
    order = orders.random_order(counts > 0, seed)

    def rows(classes, regime):
        part = orders.subset(order, classes, regime, counts, data.classes, cap).of(data)
        train, val = (kept_rows(part.splits[name].labels) for name in ("train", "val"))
        assert part.splits["train"].pixels is split.pixels and set(labels[val]) == set(order[:classes])
        assert [part.classes[i] for i in part.splits["train"].labels[train]] == [data.classes[i] for i in labels[train]]
        return set(train)

    growing = [rows(k, orders.Regime()) for k in (2, 5, 12)]
    assert growing[0] < growing[1] < growing[2] and len(growing[2]) == counts.clip(0, cap).sum()
    few, many = (rows(k, orders.Regime(total)) for k in (2, 12))
    assert len(few) == len(many) == total and np.ptp(np.bincount(labels[list(many)])) <= 1
    assert {row for row in many if labels[row] in order[:2]} <= few  # new classes replace images of the old


@given(st.integers(0, 1000))
def test_easy_classes_come_first_and_the_order_ends_at_the_limit(seed):
    twins = sparse.csr_array(([0.4] * 20, (range(20), [i ^ 1 for i in range(20)])))
    usable = np.ones(20, bool)
    assert sorted(i // 2 for i in orders.easy_first_order(usable, seed, twins, 0.5)) == list(range(10))
    whole = orders.easy_first_order(usable, seed, twins, 2)
    assert sorted(whole) == list(range(20)) and len({i // 2 for i in whole[:10]}) >= 9


def convolutions(model):
    return sum(isinstance(m, torch.nn.Conv2d) and "downsample" not in name for name, m in model.named_modules())


@pytest.mark.parametrize(("name", "layers"), [*zip(baselines.NAMES, (10, 10, 10, 10, 85, 4), strict=True)])
def test_a_base_network_has_the_papers_layers_and_scales(name, layers):
    model = timm.create_model(name, width=8, num_classes=3)
    assert convolutions(model) == layers and model(torch.randn(2, 3, 32, 32)).shape == (2, 3)
    deeper = timm.create_model(name, layers=layers + 6, width=4)
    assert convolutions(deeper) == layers + 6 and (incoherence(deeper) == 0) == (name == "base_cnn")


@pytest.mark.parametrize("budget", [330_000, 7_000_000])
def test_every_compared_architecture_meets_a_budget(budget):
    for network in presets()["cpu"][1].compared:
        assert matched(network, budget, 200).parameters(200) == pytest.approx(budget, rel=0.05)


def test_keys_scale_in_tandem():
    assert [n.kwargs for n in parse_series("base_densenet: growth=8, 12: layers=85,121:width=16")] == [
        {"growth": 8, "layers": 85, "width": 16},
        {"growth": 12, "layers": 121, "width": 16},
    ]


def test_a_study_draws_rates_fits_lines_and_keeps_its_order(cli, tmp_path):
    flags = *SMALL, "--scale", "base_resnet4:width=4,8", "--fixed", "40:10", "--repeats", 2, "--output", tmp_path
    code, out, _ = cli(*flags)
    results = store.results(tmp_path)
    assert code == 0 and len(results) == 2 * 3 * 2 and (tmp_path / "scaling.png").exists()
    own = [result for name, result in results.items() if "width8-growing" in name]
    slopes = [
        stats.linregress([math.log2(r["classes"]) for r in own[i::2]], [*map(store.top1, own[i::2])])[0] for i in (0, 1)
    ]
    assert f"| {np.mean(slopes):+.1f} |" in out and max(slopes) < 0
    assert [r["images"] for r in own] == [200, 200, 40, 40] and all(r["incoherence"] > 0 for r in own)
    assert [r["history"][-1]["step"] for r in own] == [50, 50, 30, 30]  # whole passes, to reach 30 steps in 2 epochs
    assert own[0]["training"]["lr"] != own[1]["training"]["lr"] and len(list(tmp_path.glob("rates/*.json"))) == 6

    first_two = json.loads((tmp_path / "orders.json").read_text())["orders"][0][:2]
    run = tmp_path / "runs" / "base_resnet4-width8-growing-k2-order0-repeat0"
    assert timm.create_model(f"local-dir:{run}", pretrained=True).pretrained_cfg["label_names"] == first_two
    assert "12 runs, 0 to do" in cli(*flags)[2] and cli("study", "report", tmp_path)[1] == out


def test_a_run_that_resumes_keeps_its_rate(cli, tmp_path):
    flags = *SMALL, *ONE, "--classes", 3, "--output", tmp_path
    cli(*flags)
    before, (rates,), (result,) = store.results(tmp_path), tmp_path.glob("rates/*.json"), tmp_path.glob("results/*")
    sweep = json.loads(rates.read_text())
    rates.write_text(json.dumps(sweep | {"rates": [2 * rate for rate in sweep["rates"]]}))
    result.unlink()
    assert cli(*flags)[0] == 0 and store.results(tmp_path) == before


def test_a_folder_of_format_1_reports_and_takes_another_repeat(cli, tmp_path):
    shutil.copytree(ROOT / "tests" / "studies" / "format1", tmp_path, dirs_exist_ok=True)
    stored = store.results(tmp_path)
    assert f"| {store.top1(*stored.values()):.1f} |" in cli("study", "report", tmp_path)[1]
    assert "2 runs, 1 to do" in cli(*SMALL, *ONE, "--classes", 3, "--repeats", 2, "--output", tmp_path)[2]
    assert stored.items() < store.results(tmp_path).items()


def test_a_diverged_model_stands_in_the_table_beside_the_others(cli, tmp_path):
    assert cli(*SMALL, "--compare", "base_resnet4:width=4", "foldnet2_h8_n2", "--lr", 0.1, "--output", tmp_path)[0] == 0
    store.write_result(tmp_path, "foldnet2_h8_n2-growing-k2-order0-repeat0", {"status": "diverged", "error": "NaN"})
    out = cli("study", "report", tmp_path)[1]
    assert "| - (1 diverged) |" in out and "1 diverged" in out.splitlines()[4] and not (tmp_path / "rates").exists()


@given(st.lists(st.integers(5, 40), min_size=3, max_size=6), st.integers(6, 8))
def test_without_a_val_split_every_regime_is_scored_on_the_same_unseen_images(sizes, total):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    data = Dataset("x", list(map(str, range(len(sizes)))), {"train": array_split(labels[:, None, None, None], labels)})

    def rows(regime, shares):
        counts = class_counts(without(data, shares), "train")
        part = replace(orders.subset([2, 0, 1], 3, regime, counts, data.classes, None), set_aside=shares).of(data)
        return [set(kept_rows(part.splits[name].labels)) for name in ("train", part.scored_on)]

    (grown, scored), (fixed, also_scored) = (rows(regime, (0.2,)) for regime in (orders.Regime(), orders.Regime(total)))
    assert scored == also_scored and len(fixed) == total and fixed < grown and not grown & scored
    assert len(grown | scored) == sum(sizes[:3]) and set.union(*rows(orders.Regime(), (0.2, 0.2))) == grown  # a pilot's


def test_uneven_classes_raise_chance_and_a_class_too_small_is_named(cli, digit_folder, tmp_path):
    shutil.copytree(digit_folder / "train", data := tmp_path / "data")
    for name, kept in (("one", 5), ("two", 1)):
        [path.unlink() for path in sorted((data / name).iterdir())[kept:]]
    flags = "--data", data, "--classes", 2, "--recipe", "adam", "--lr", 0.01, "--output", tmp_path / "study"
    code, out, err = cli(*SMALL, "--scale", "base_resnet4:width=2,4", *flags)
    assert code == 0 and "leaves out 1: 'two'" in err and "| 2 | 5 | 80.0 | none is clearly above chance |" in out


def test_the_papers_preset_plans_on_long_tailed_classes(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 700, 15_000)
    split = Split(np.repeat(np.arange(len(sizes)), sizes), lambda _: Image.new("RGB", (8, 8)), "")
    data, design = Dataset("x", list(map(str, range(len(sizes)))), {"train": split}), presets()["paper"][1]
    design, aside = replace(design, compared=(), series=[design.series[0][:1]]), trials.set_aside(design, data)
    order = trials.class_orders(design, without(data, aside), tmp_path)
    planned = trials.Study(trials.settled(design, order), jobs.SharedData(data), order, aside).trials()
    assert [t.facts["images"] for t in planned if t.facts["classes"] == 3761] == [3761 * 400, 100_000] * 5


def test_a_presets_total_that_starts_past_the_classes_is_left_out(cli, tmp_path):
    flags = "study", "complexity", "--img-size", 8, *ONE, "--classes", 8, 10, "--plan", "--output", tmp_path
    code, _, err = cli(*flags, "--data", "digits")
    assert code == 0 and "1,000 images in all" in err and "4,000" not in err


def test_a_study_opens_its_data_once_and_takes_the_named_column(cli, refused, digit_folder, tmp_path, monkeypatch):
    shutil.copytree(digit_folder / "train", data := tmp_path / "data")
    rows = [f"{path.relative_to(data)},{path.parent.name},x" for path in data.rglob("*.png")]
    (data / "labels.csv").write_text("\n".join(["filename,digit,writer", *rows]))
    flags = *SMALL, *ONE, "--data", data, "--classes", 2, 3, "--output", tmp_path / "study"
    assert "--target-key" in refused(*flags)
    opened = []
    monkeypatch.setattr(
        "timm_foldnet.data.in_memory.open_dataset", lambda *source: opened.append(source) or open_dataset(*source)
    )
    assert "2 finished" in cli(*flags, "--target-key", "digit")[1] and len(opened) == 1


def test_early_stopping_chooses_on_held_out_images_and_scores_on_others(cli, tmp_path):
    assert cli(*SMALL, *ONE, "--classes", 3, "--recipe", "adam", "--lr", 0.01, "--output", tmp_path)[0] == 0
    (result,) = store.results(tmp_path).values()
    assert (result["split"], result["history"][-1]["eval_samples"]) == ("test", 6) and result["top1"] > 40


def test_references_are_measured_on_training_images_and_end_the_order(cli, refused, tmp_path):
    assert cli("train", *TINY, "--epochs", 1, "--batch-size", 64, "--output", tmp_path / "weak")[0] == 0
    data = open_dataset("digits")
    data = replace(data, splits={"train": data.splits["train"]})
    matrix = ambiguity.confusion(data, [str(tmp_path / "weak")] * 2, 30, tmp_path).toarray()
    assert matrix.sum(1) == pytest.approx(np.ones(10)) and 2 < matrix.trace() < 10
    flags = *SMALL, *ONE, "--references", tmp_path / "weak", "--output", tmp_path / "study"
    assert "classes stay within an ambiguity of 0.01" in refused(*flags, "--max-ambiguity", 0.01)
    assert "lacks 10 of the 10 classes" in refused(*flags, "--references", "foldnet2_h64_n16")


def test_the_pilot_spaces_the_steps_and_ends_a_series_where_gains_do():
    asked = []

    def top1(design):
        asked.append(design)
        return [105 - 7 * math.log2(p.classes) - 64 / p.network.kwargs["width"] for p in design.points()]

    found = pilot.search(Design(series=[parse_series("base_cnn:width=8,16,32,64,128,256")], steps=[2, 512]), top1)
    assert found.steps == [2, 5, 13, 32, 81, 203, 512] and found.series[0][-1] == Network("base_cnn", {"width": 128})
    assert asked[-1].steps == [256]


def test_the_pilot_runs_and_resumes(cli, tmp_path):
    flags = *SMALL, "--scale", "base_resnet4:width=2,4", "--classes", 4, "--lr", 0.1, "--pilot", "--output", tmp_path
    assert "pilot has not finished" in cli(*flags, "--time-limit", 0.001)[2]
    assert cli(*flags)[0] == 0 and {r["split"] for r in store.results(tmp_path / "pilot").values()} == {"held-out"}
    assert {r["classes"] for r in store.results(tmp_path).values()} == {2, 4}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--classes", 2, 11), "needs 11 classes, and digits has 10"),
        (("--fixed", "1,000"), "1,000 images over 2 classes needs 500 of each, and '"),
        (("--fixed", 15), "leaves a class fewer than 2"),
        (("--fixed", "100:50"), "past the last step of 10"),
        (("--scale", "base_bottleneck:layers=11"), "must be 4, 7, 10, 13"),
        (("--scale", "base_cnn:width=4,8:layers=4,6,8"), "different numbers of values"),
        (("--scale", "foldnet2_h8_n2:width=4,8"), "sizes are fold, dim"),
        (("--compare", "resnet18", "--budget", "1M"), "not within 5% of 1,000,000"),
    ],
)
def test_a_bad_design_is_refused_before_anything_is_written(flags, cause, refused, tmp_path):
    assert cause in refused(*SMALL, *ONE, *flags, "--output", tmp_path / "out") and not (tmp_path / "out").exists()
