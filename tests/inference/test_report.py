import csv
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import timm
import torch
from torch import nn

from timm_foldnet import evaluate, predict, train
from timm_foldnet.inference.grad_cam import grad_cam

HOSTILE = '=<img src=x onerror="alert(1)">$title'


def test_the_page_is_whole_and_keeps_names_as_text(digit_folder, tmp_path):
    data = shutil.copytree(digit_folder, tmp_path / "data")
    shutil.move(data / "val/zero/20.png", data / "val/two/mislabelled.png")
    for split in ("train", "val"):
        (data / split / "zero").rename(data / split / HOSTILE)
    run = train("foldnet2_h16_n2", data, epochs=15, batch_size=12, output=tmp_path / "run")
    scores = evaluate(run.folder, data, report=tmp_path / "report")

    page, tags = (tmp_path / "report" / "index.html").read_text(encoding="utf-8"), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    mistakes = round(21 - 21 * scores.top1 / 100)
    assert len(sources) == 1 + 2 * mistakes and all(source.startswith("data:image/") for source in sources)
    assert not any("onerror" in attributes for _, attributes in tags) and "two/mislabelled.png" in page
    assert sum(map(int, re.findall(r"background: rgb[^>]*>(\d+)", page))) == 21

    rows = list(csv.DictReader((tmp_path / "report" / "predictions.csv").read_text("utf-8-sig").splitlines()))
    answers = predict(run.folder, [row["image"] for row in rows])
    assert [row["prediction"].removeprefix("'") for row in rows] == [answer.label for answer in answers]
    assert {row["class"] for row in rows} == {"one", "two", f"'{HOSTILE}"}
    assert 100 * np.mean([int(row["right"]) for row in rows]) == pytest.approx(scores.top1)


def test_the_heat_lies_on_the_evidence():
    model = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2, False))
    model[0].weight.data, model[3].weight.data = torch.eye(2, 3)[..., None, None], torch.eye(2)
    images = torch.zeros(1, 3, 4, 4)
    images[0, 0, 3, 1], images[0, 1, 0, 2] = 2, 1  # the first class wins
    assert grad_cam(model, images)[0].nonzero().tolist() == [[3, 1]]


@pytest.mark.parametrize(("name", "side"), [("foldnet2_h64_n16", 16), ("test_resnet", 5), ("test_vit", 10)])
def test_timm_models_have_a_map_of_their_features_size(name, side):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3).eval()
    heat = grad_cam(model, torch.randn(8, *model.pretrained_cfg["input_size"]))
    assert heat.shape == (8, side, side) and heat.max() == 1
