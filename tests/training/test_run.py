import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import load_file
from support import TINY, metrics, python, same_weights

from timm_foldnet import FoldNet, optimize
from timm_foldnet.run_folder import folder as run_folder
from timm_foldnet.runtime import machine
from timm_foldnet.runtime.context import open_runtime
from timm_foldnet.training import memory, plots
from timm_foldnet.training.batches import Batch
from timm_foldnet.training.learner import Learner
from timm_foldnet.training.recipes import FAST
from timm_foldnet.training.task import Classification


@pytest.fixture
def train(cli, digit_folder, tmp_path):
    def run(name, *arguments):
        code, out, err = cli(
            "train", *TINY, "--data", digit_folder, "--epochs", 2, "--output", tmp_path / name, *arguments
        )
        assert code == 0, err
        return tmp_path / name, out + err

    return run


def test_with_no_arguments_it_learns_digits_offline(tmp_path):
    done = python("-m", "accelerate.commands.launch", "train.py", "--output", tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert metrics(tmp_path)[-1]["eval_top1"] >= 97
    assert "--data cifar10" in done.stdout and "img/s" in done.stderr and "left" in done.stderr
    assert f"{machine.cores()} thread" in done.stderr or torch.cuda.is_available()
    assert "fast path" in done.stderr or torch.cuda.is_available()
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_folder_is_a_model_that_repeats_its_final_score(train, cli, digit_folder):
    folder, _ = train("run", "--model-kwargs", "fold=3", "--in-chans", 1, "--model-kwargs", "kernel_size=3")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    assert (model.fold, model.kernel_size, model.in_chans) == (3, 3, 1)
    assert model.pretrained_cfg["label_names"] == ["one", "two", "zero"]
    result = json.loads(cli("eval", "--model", folder, "--data", digit_folder, "--json")[1])
    final = json.loads((folder / "result.json").read_bytes())["scores"]
    assert (result["top1"], result["loss"], result["samples"]) == (final["top1"], final["loss"], 21)


@pytest.mark.parametrize(
    "settings",
    [
        "--drop-path 0.2 --drop 0.1 --mixup 0.5 --model-ema --grad-accum-steps 2",
        "--recipe paper --workers 1",
        "--optimize --amp-dtype bfloat16 --grad-checkpointing --img-size 24",
        "--amp-dtype float16 --clip-grad 1 --opt sgd --layer-decay 0.8",
        "--opt lamb --stream",
        "--model test_resnet --img-size 32",
        "--model foldnet2_h64_n16 --pretrained --img-size 8 --cutmix 1 --crop-scale 0.5",
    ],
)
def test_a_run_in_slices_ends_bit_identical(train, settings):
    whole, _ = train("whole", *settings.split(), "--batch-size", 30)
    for _ in range(metrics(whole)[-1]["step"]):
        sliced, output = train("sliced", *settings.split(), "--batch-size", 30, "--time-limit", 0)
    assert "Finished" in output and "resuming" in output and same_weights(whole, sliced)
    assert [row | {"seconds": 0} for row in metrics(whole)] == [row | {"seconds": 0} for row in metrics(sliced)]


def test_streaming_trains_the_same_weights_as_the_cache(train):
    assert same_weights(train("cached")[0], train("streamed", "--stream")[0])


def test_accumulated_passes_add_up_to_one_step():
    batch, results = Batch(torch.randn(4, 3, 8, 8), torch.arange(4)), []
    for passes in (1, 3):  # the same batch three times has the same BatchNorm statistics, and must give the same step
        torch.manual_seed(0)
        model, recipe = FoldNet(2, 8, 2, num_classes=4), replace(FAST, opt="sgd", grad_accum_steps=passes)
        with open_runtime() as runtime:
            task = Classification(batch.labels.numpy(), 4, recipe, runtime.device)
            assert Learner(model, task, recipe, runtime).step(0, 1.0, iter([batch] * passes))[2] == 4 * passes
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", torch.bfloat16), ("float16", torch.float16)])
def test_mixed_precision_really_computes_in_that_type(train, name, dtype):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: seen.add(out.dtype) if isinstance(module, torch.nn.Conv2d) and module.training else None
    ):
        train("run", "--amp-dtype", name)
    assert seen == {dtype}


@pytest.mark.skipif(torch.cuda.is_available(), reason="this is about CPUs")
def test_a_cpu_that_only_stores_bfloat16_takes_it_for_the_kernels_alone(monkeypatch):
    monkeypatch.setattr("timm_foldnet.runtime.machine.has_fast_bf16", lambda: False)
    monkeypatch.setattr("timm_foldnet.runtime.machine.has_avx512", lambda: True)
    plain, fast, hooked = FoldNet(2, 8, 2), optimize(FoldNet(2, 8, 2)), optimize(FoldNet(2, 8, 2))
    hooked.stem.register_forward_hook(lambda *_: None)
    with open_runtime(amp_dtype="auto") as runtime:
        runtime = runtime.for_training(fast)
        assert runtime.precision == "bfloat16"
        assert runtime.for_training(plain).precision == runtime.for_training(hooked).precision == "float32"
        seen, labels = [], torch.arange(4)
        fast.head.register_forward_hook(lambda module, _, out: seen.append(out.dtype))
        learner = Learner(fast, Classification(labels.numpy(), 1000, FAST, runtime.device), FAST, runtime)
        learner.step(0, 1.0, iter([Batch(torch.randn(4, 3, 8, 8), labels, None)]))
        assert seen == [torch.bfloat16]
    with open_runtime(amp_dtype="float32") as runtime:
        assert runtime.for_training(fast).precision == "float32"


@pytest.mark.parametrize("model", ["test_vit", "resnet10t"])
def test_any_timm_model_trains_and_checkpointing_moves_statistics_once(train, model):
    folder, _ = train(
        "run", "--model", model, "--img-size", 32, "--epochs", 1, "--grad-checkpointing", "--no-precise-bn"
    )
    assert timm.create_model(f"local-dir:{folder}", pretrained=True)(torch.randn(2, 3, 32, 32)).shape == (2, 3)
    assert {int(v) for k, v in load_file(folder / "model.safetensors").items() if "tracked" in k} <= {5}


def test_checkpointing_turns_on_when_the_batch_would_not_fit(train, monkeypatch):
    assert "checkpointing" not in train("roomy")[1].replace("test_checkpointing", "")
    monkeypatch.setattr(memory, "free_bytes", lambda device: 100_000)
    assert "the batch would not fit" in train("tight")[1]


def test_a_weight_average_in_a_short_run_is_above_chance(train):
    assert metrics(train("run", "--model-ema", "--epochs", 8)[0])[-1]["eval_top1"] > 80


def test_fine_tuning_starts_from_the_weights_and_keeps_a_matching_head(train):
    base, _ = train("base")
    tuned, _ = train("tuned", "--model", base, "--lr", 0, "--epochs", 1, "--no-fit-head", "--no-calibrate")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tuned))
    assert all(torch.equal(before[key], after[key]) for key in ("head.weight", "blocks.1.pointwise.weight"))
    fresh, _ = train("zoo", "--model", "foldnet2_h64_n16", "--pretrained", "--epochs", 1)
    config = json.loads((fresh / "config.json").read_bytes())
    assert config["label_names"] == ["one", "two", "zero"] and config["pretrained_cfg"]["input_size"] == [3, 32, 32]


def test_without_a_validation_split_it_holds_images_out_and_says_so(train, digit_folder):
    output = train("run", "--data", digit_folder / "train", "--stratified-holdout")[1]
    assert "54 training and 6 held-out images" in output and "classes 'one', 'two', 'zero'" in output


def test_tensorboard_gets_the_metrics(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, _ = train("run", "--log-with", "tensorboard")
    events = EventAccumulator(str(folder / "logs")).Reload().Scalars("eval_top1")
    assert [event.value for event in events] == pytest.approx([row["eval_top1"] for row in metrics(folder)])


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize(
    "change", ["--seed 1", "--epochs 3", "--model foldnet3_h16_n2", "--img-size 10", "--holdout 0.2"]
)
def test_another_config_neither_resumes_nor_overwrites(train, refused, digit_folder, change):
    folder, _ = train("run", "--time-limit", 0)
    before = snapshot(folder)
    line = refused("train", *TINY, "--data", digit_folder, "--epochs", 2, "--output", folder, *change.split())
    assert "a different run" in line and snapshot(folder) == before


def test_moved_data_resumes_and_other_images_do_not(train, refused, digit_folder, tmp_path):
    folder, _ = train("run", "--time-limit", 0)
    moved = shutil.copytree(digit_folder, tmp_path / "moved")
    assert "resuming" in train("run", "--data", moved, "--time-limit", 0)[1]
    shutil.copy(moved / "train/one/0.png", moved / "train/two/0.png")
    assert "its images" in refused("train", *TINY, "--data", moved, "--epochs", 2, "--output", folder)


def test_a_non_finite_loss_stops_and_keeps_the_last_good_state(train, refused, digit_folder, monkeypatch):
    folder, _ = train("run", "--time-limit", 0)
    before = snapshot(folder)
    monkeypatch.setattr("timm_foldnet.data.augment.resize", lambda images, size: images * torch.inf)
    line = refused("train", *TINY, "--data", digit_folder, "--epochs", 2, "--output", folder)
    assert "not finite" in line and "step 1" in line and snapshot(folder) == before


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-50], lambda b: b[:-50] + bytes([b[-50] ^ 1]) + b[-49:], lambda b: b""]
)
def test_a_damaged_checkpoint_is_refused(train, refused, digit_folder, damage):
    folder, _ = train("run", "--time-limit", 0)
    path = folder / run_folder.CHECKPOINT
    path.write_bytes(damage(path.read_bytes()))
    assert "damaged" in refused("train", *TINY, "--data", digit_folder, "--epochs", 2, "--output", folder)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model foldnet2_h64n16", "Did you mean foldnet2_h64_n16"),
        ("--model foldnet2_h0_n1", "unknown model"),
        ("--model runs/missing", "no config.json"),
        ("--model foldnet2_h16_n2 --pretrained", "These have: foldnet2_"),
        ("--model-kwargs colour=1", "colour"),
        ("--model-kwargs fold 3", "write KEY=VALUE"),
        ("--model vgg11", "--img-size"),
        ("--data missing", "no dataset"),
        ("--data {tmp}/empty", "no images"),
        ("--data {tmp}/full/notes.txt", "notes.txt"),
        ("--resume {tmp}/empty", "holds no run"),
        ("--config {tmp}/full/notes.txt", "must hold lines"),
        ("--epochs 2 --budget 1m", "Leave out one"),
        ("--output {tmp}/full", "holds other files"),
        ("--recipe finetune", "--pretrained"),
        ("--epochs 0", "--epochs must be at least 1"),
        ("--lr nan", "--lr must be"),
        ("--opt magic", "unknown optimizer"),
        ("--time-limit soon", "duration"),
        ("--log-with diary", "diary"),
    ],
)
def test_bad_input_gets_one_line(refused, tmp_path, arguments, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "notes.txt").write_text("mine")
    assert cause in refused("train", "--output", tmp_path / "run", *arguments.format(tmp=tmp_path).split())


@pytest.mark.parametrize("mode", ["--stream", "--no-stream"])
def test_a_corrupt_image_is_named(refused, digit_folder, tmp_path, mode):
    data = shutil.copytree(digit_folder, tmp_path / "data")
    (data / "val/two/22.png").write_bytes(b"oops")
    line = refused("train", *TINY, "--data", data, "--output", tmp_path / "run", mode)
    assert line.startswith("error: cannot read the image") and "22.png" in line


def test_all_corrupt_images_are_named_at_once(refused, digit_folder, tmp_path):
    data = shutil.copytree(digit_folder, tmp_path / "data")
    for name in ("one/a.jpg", "two/b.HEIC", "zero/c.png"):
        (data / "train" / name).touch()
    line = refused("train", *TINY, "--data", data, "--output", tmp_path / "run")
    assert [line.count(name) for name in ("a.jpg", "b.HEIC", "c.png")] == [1, 1, 1]


@pytest.mark.parametrize("arguments", ["--data cifar10", "--model hf-hub:someone/model"])
def test_no_network_gets_one_line(tmp_path, arguments):
    done = python("train.py", *arguments.split(), env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}, check=False)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "network" in done.stderr


def test_balancing_stops_a_model_from_learning_how_common_each_class_is(train, tmp_path):
    from PIL import Image

    for name, count in (("common", 54), ("rare", 6)):  # the images are all alike, so only the counts can be learnt
        for split, size in (("train", count), ("val", 1)):
            (tmp_path / "data" / split / name).mkdir(parents=True)
            for index in range(size):
                Image.new("L", (8, 8), 90).save(tmp_path / "data" / split / name / f"{index}.png")
    settings = "--data", tmp_path / "data", "--epochs", 20, "--smoothing", 0, "--lr", 0.05, "--batch-size", 30
    losses = [metrics(train(mode, *settings, mode)[0])[-1]["eval_loss"] for mode in ("--balance", "--no-balance")]
    assert losses[0] == pytest.approx(0.693, abs=0.03) and losses[1] > 1  # even odds, against 9 to 1


@pytest.mark.parametrize("loss", [0.0012, 2.3, 123456, 1e30])
def test_the_curves_labels_stay_in_the_picture_and_apart(monkeypatch, loss):
    drawn = []
    monkeypatch.setattr(plots, "save", lambda figure, path: drawn.append(figure))
    history = [
        {"epoch": n, "train_loss": loss / n, "eval_loss": loss, "train_top1": 99.9 + n / 1000, "eval_top1": 99.91}
        for n in range(1, 13)
    ]
    plots.plot_curves(history, "held-out", None)
    left, right = (axes.get_tightbbox() for axes in drawn[0].axes)
    assert 0 < left.x0 < left.x1 < right.x0 < right.x1 < drawn[0].bbox.x1
    assert 0 < left.y0 < left.y1 < drawn[0].bbox.y1
