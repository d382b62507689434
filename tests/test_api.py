import inspect
import logging
import os
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import datasets
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from accelerate import Accelerator
from PIL import Image
from support import python, same_weights
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

from timm_foldnet import FoldNet, FoldNetError, evaluate, export, predict, train
from timm_foldnet.private import fresh_accelerate_state

QUICK = {"epochs": 8, "batch_size": 12, "threads": 1, "amp_dtype": "float32"}


@pytest.fixture(scope="module")
def run(digit_folder, tmp_path_factory):
    return train("foldnet2_h16_n2", digit_folder, output=tmp_path_factory.mktemp("run"), **QUICK)


def test_the_import_loads_no_heavy_library_that_timm_does_not():
    code = "import sys, timm; before = set(sys.modules); import timm_foldnet; print(*set(sys.modules) - before)"
    assert {name.partition(".")[0] for name in python("-c", code).stdout.split()} <= {"timm_foldnet", "difflib"}


@pytest.mark.parametrize(
    ("function", "command"), [(train, "train"), (evaluate, "eval"), (predict, "predict"), (export, "export")]
)
def test_every_keyword_is_a_documented_flag_and_help_opens_with_examples(cli, function, command):
    text = cli(command, "--help")[1]
    assert f"examples:\n  foldnet {command} --" in text[:300] and "--model" in text[:900]
    for name in inspect.signature(function).parameters:
        assert f"\n    {name}: " in function.__doc__ and (name == "inputs" or f"--{name.replace('_', '-')}" in text)


def test_a_type_checker_knows_the_keywords_and_the_results(tmp_path):
    (tmp_path / "use.py").write_text(
        "import timm_foldnet\n"
        "top1: float = timm_foldnet.train('m', data='d', epochs=5, budget='5m').scores.top1\n"
        "advice: str = timm_foldnet.train('m', lr_range_test=True).advice\n"
        "label: str = timm_foldnet.predict('m', ['a.jpg'])[0].label\n"
        "timm_foldnet.evaluate('m', data='d', batch_size='many')\n"
        "timm_foldnet.train('m', epoch=5)\n"
    )
    lines = python("-m", "mypy", tmp_path / "use.py", check=False).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["5", "6"], lines


def test_the_api_and_the_command_train_the_same_weights(cli, run, digit_folder, tmp_path):
    assert (
        cli(*run.settings.command.split()[1:], "--threads", 1, "--amp-dtype", "float32", "--output", tmp_path)[0] == 0
    )
    assert same_weights(run.folder, tmp_path) and len(run.history) == 8 and run.scores.top1 > 90


def kinds_of_data(folder):
    files = {split: ImageFolder(folder / split) for split in ("train", "val")}
    tables = {
        split: datasets.Dataset.from_dict(
            {"image": [image for image, _ in items], "label": [items.classes[label] for label in items.targets]}
        )
        for split, items in files.items()
    }
    tensors = {split: ImageFolder(folder / split, transforms.ToTensor()) for split in files}
    pairs = {
        split: [(np.asarray(image), items.classes[label]) for image, label in items] for split, items in files.items()
    }
    return {"torch": files, "tensors": tensors, "pairs": pairs, "datasets": datasets.DatasetDict(tables)}


@pytest.mark.parametrize("kind", ["torch", "tensors", "pairs", "datasets"])
def test_data_in_memory_gives_what_its_files_give(run, digit_folder, tmp_path, kind):
    data = kinds_of_data(digit_folder)[kind]
    assert evaluate(run.folder, data["val"]).loss == pytest.approx(run.scores.loss)
    begun = train("foldnet2_h16_n2", data, time_limit=0, output=tmp_path, **QUICK)
    with pytest.raises(FoldNetError, match="Pass the same data again"):
        train(resume=begun.folder)
    with pytest.raises(FoldNetError, match="was given from Python"):
        train(config=begun.folder / "args.yaml")
    assert train(resume=begun.folder, data=data).scores.top1 > 90


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]), "Leave Normalize out"),
        (transforms.RandomCrop(4), "transform is random"),
        (lambda image: torch.zeros(8, 8, 3), "cannot take the shape"),
    ],
)
def test_a_dataset_whose_images_would_be_misread_is_refused(run, digit_folder, transform, cause):
    with pytest.raises(FoldNetError, match=cause):
        evaluate(run.folder, ImageFolder(digit_folder / "val", transform))


def own_network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 7))


def altered_timm_model():
    model = timm.create_model("foldnet2_h64_n16", dim=16, depth=2)
    model.stem.act = nn.Tanh()
    return model


@pytest.mark.parametrize(
    ("build", "rebuilds"),
    [
        (lambda: timm.create_model("foldnet2_h64_n16", dim=16, depth=2), True),
        (lambda: FoldNet(3, 12, 3), True),
        (own_network, False),
        (altered_timm_model, False),
    ],
)
def test_a_module_is_trained_as_a_copy_and_can_be_used_at_once(digit_folder, tmp_path, build, rebuilds):
    torch.manual_seed(0)
    module = build()
    before = deepcopy(module.state_dict())
    train(module, digit_folder, pretrained=False, time_limit=0, output=tmp_path / "run", **QUICK)
    run = train(module, digit_folder, pretrained=False, output=tmp_path / "run", **QUICK)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.training and run.scores.top1 > 80 and evaluate(run.model, digit_folder) == run.scores
    assert predict(run.model, digit_folder / "val/zero/20.png")[0].label == "zero"
    if rebuilds:
        assert evaluate(run.folder, digit_folder) == run.scores
    else:
        with pytest.raises(FoldNetError, match="a module that timm cannot build"):
            evaluate(run.folder, digit_folder)


def test_a_bare_module_needs_a_size_and_answers_with_numbers(digit_folder):
    with pytest.raises(FoldNetError, match="Give img_size"):
        predict(own_network(), digit_folder / "val/one")
    assert predict(own_network(), digit_folder / "val/one", img_size=8)[0].label in "0123456"


def test_files_and_images_get_the_same_answers_in_order(run, digit_folder, tmp_path):
    files = [digit_folder / "val" / name for name in ("two/22.png", "zero/20.png", "one/21.png")]
    mixed = [Image.open(files[0]), str(files[1]), np.asarray(Image.open(files[2]))]
    answers = predict(run.folder, mixed, embeddings=tmp_path / "features.npy")
    assert [answer.label for answer in answers] == ["two", "zero", "one"]
    assert [answer.classes for answer in answers] == [answer.classes for answer in predict(run.model, files)]
    logits = run.model.head(torch.from_numpy(np.load(tmp_path / "features.npy")))
    assert logits.softmax(1).amax(1).tolist() == pytest.approx([answer.probability for answer in answers])
    threshold = float(np.median([answer.probability for answer in answers]))
    labels = [answer.label for answer in predict(run.folder, files, threshold=threshold)]
    assert labels == [answer.label if answer.probability >= threshold else "unsure" for answer in answers]


def test_an_image_that_cannot_be_loaded_is_named_and_the_others_are_answered(run, digit_folder):
    with Image.open(digit_folder / "val/two/22.png") as closed:
        pass
    answers = predict(run.folder, [closed, Image.open(digit_folder / "val/two/22.png")])
    assert [answer.label for answer in answers] == ["unreadable", "two"] and "closed" in answers[0].error


def process_settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    environment = {
        name: value for name, value in os.environ.items() if name.startswith(("ACCEL", "OMP", "RANK", "WORLD"))
    }
    torchs = (
        torch.get_num_threads(),
        torch.backends.cudnn.benchmark,
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
    )
    others = np.random.get_state()[1].tolist(), logging.getLogger("torch.onnx").level, list(warnings.filters)
    return handlers, environment, torchs, others, datasets.is_progress_bar_enabled()


def test_calls_leave_the_process_as_they_found_it(digit_folder, tmp_path, monkeypatch, capsys):
    def calls(epochs):
        run = train(
            "foldnet2_h8_n2", digit_folder, epochs=epochs, drop=0.1, threads=3, amp_dtype="bfloat16", quiet=True
        )
        evaluate(run.folder, digit_folder, threads=3, quiet=True)
        predict(run.folder, digit_folder, threads=3)
        (path,) = export(run.folder, tmp_path / "model.onnx")
        assert onnxruntime.InferenceSession(path).get_outputs()[0].shape[1] == 3
        return run.folder.name

    monkeypatch.chdir(tmp_path)
    assert calls(1) == "foldnet2_h8_n2-digit_folder-fast"  # the libraries' own imports may change things
    with fresh_accelerate_state(), torch.no_grad():
        mine, before = Accelerator(mixed_precision="no", gradient_accumulation_steps=4), process_settings()
        capsys.readouterr()
        assert calls(2) == "foldnet2_h8_n2-digit_folder-fast-2" and capsys.readouterr() == ("", "")
        assert process_settings() == before and (mine.mixed_precision, mine.gradient_accumulation_steps) == ("no", 4)


def test_it_trains_outside_the_main_thread(digit_folder, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, "foldnet2_h8_n2", digit_folder, epochs=1, output=tmp_path).result().finished


def test_ctrl_c_saves_the_run_and_then_interrupts_the_caller(digit_folder, tmp_path):
    def interrupt(module, inputs, output):
        if isinstance(module, FoldNet) and len(output) == 12 and module.training:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with nn.modules.module.register_module_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        train("foldnet2_h8_n2", digit_folder, output=tmp_path, **QUICK)
    signal.signal(signal.SIGINT, before)
    assert train(resume=tmp_path, time_limit=0).step == 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: train(epoch=3), "Did you mean epochs"),
        (lambda: train(epochs=2.5), "whole number"),
        (lambda: train(model=3), "a name, a folder or an nn.Module"),
        (lambda: train(data=3), "cannot use this int as data"),
        (lambda: train(config="missing.yaml"), "missing.yaml"),
        (lambda: evaluate("foldnet2_h64_n16"), "--data is required"),
        (lambda: predict("foldnet2_h64_n16", [None]), "expected a PIL image"),
    ],
)
def test_a_wrong_argument_is_a_foldnet_error(call, cause):
    with pytest.raises(FoldNetError, match=cause):
        call()


def test_it_works_in_a_notebook(digit_folder, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    cells = [
        f"import timm_foldnet\ndata = {str(digit_folder)!r}",
        "run = timm_foldnet.train('foldnet2_h16_n2', data, epochs=8, batch_size=12, stream=True, threads=1)",
        "again = timm_foldnet.train(run.model, data, epochs=1, amp_dtype='float32', threads=1)",
        "timm_foldnet.export(run.folder, 'model.pt2')",
        "answers = timm_foldnet.predict(again.model, data + '/val/zero')",
        "timm_foldnet.evaluate(run.folder, data) == run.scores, answers[0].label",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert notebook.cells[-1].outputs[-1].data["text/plain"] == "(True, 'zero')" and (tmp_path / "model.pt2").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, workers import the script")
def test_a_script_runs_once_without_a_main_guard_and_its_data_need_not_pickle(digit_folder, tmp_path):
    (tmp_path / "script.py").write_text(
        "import timm_foldnet, torchvision\n"
        "print('begun', flush=True)\n"
        f"data = torchvision.datasets.ImageFolder({str(digit_folder / 'train')!r}, lambda image: image.rotate(90))\n"
        f"options = dict(epochs=1, stream=True, workers=2, quiet=True, output={str(tmp_path / 'run')!r})\n"
        "print(timm_foldnet.train('foldnet2_h8_n2', data, **options).finished)\n"
    )
    assert python(tmp_path / "script.py").stdout == "begun\nTrue\n"
