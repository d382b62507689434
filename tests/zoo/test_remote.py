"""The real Hub clients against a loopback server."""

import json
import os
import shutil

import pytest
import timm
import torch
from hub_server import TOKEN, Hub
from huggingface_hub import ModelCard, constants
from PIL import Image
from support import TINY, python, samples
from timm.models._hub import save_for_hf

from timm_foldnet import FoldNetError
from timm_foldnet.models import weights
from timm_foldnet.models.weights import HUB
from timm_foldnet.zoo import remote

NAME = "foldnet2_h64_n16.cifar10"
REPO = f"owner/{NAME}"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    for name, value in {
        "HF_ENDPOINT": server.url,
        "HF_HOME": tmp_path / "home",
        "HF_TOKEN": TOKEN,
        "HF_HUB_DISABLE_XET": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    # The client read the environment when it was imported.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def zoo(tmp_path):
    return shutil.copytree(HUB, tmp_path / "zoo")


@pytest.fixture
def pushed(hub, zoo, cli):
    code, _, err = cli("zoo", "push", NAME, "--namespace", "owner", "--hub", zoo)
    assert code == 0, err
    return hub


def logits(name):
    model = timm.create_model(name, pretrained=True).eval()
    return model(torch.linspace(-2, 2, 3 * 16 * 16).view(1, 3, 16, 16)), model.pretrained_cfg["incoherence"]


def test_push_then_pull_into_an_empty_cache_gives_identical_logits(hub, zoo, cli, tmp_path):
    assert cli("zoo", "push", "--namespace", "owner", "--hub", zoo)[0] == 0
    assert set(hub.repos) == {f"owner/{name}" for name in weights.shipped()}
    for name in weights.shipped():
        assert cli("zoo", "pull", f"owner/{name}", "--output", tmp_path / name)[0] == 0
        for source in (f"hf-hub:owner/{name}", f"local-dir:{tmp_path / name}"):
            torch.testing.assert_close(logits(source), logits(name), atol=0, rtol=0)
        card = ModelCard(hub.files(f"owner/{name}")["README.md"].decode())
        assert card.data.library_name == "timm" and f"hf-hub:owner/{name}" in card.text
        assert card.data.eval_results[0].metric_value == round(weights.shipped()[name]["scores"]["top1"], 2)
        assert not any(TOKEN.encode() in content for content in hub.files(f"owner/{name}").values())


def test_the_transformers_pipeline_loads_what_was_pushed(pushed, tmp_path):
    from sklearn.datasets import load_sample_image

    image = Image.fromarray(load_sample_image("china.jpg"))
    image.save(tmp_path / "photo.png")
    code = f"""
import json, sys
{samples("zoo.md", "python")[0].replace("NAME", "owner")}
print(json.dumps([pipeline(sys.argv[1], top_k=10), pipeline.model.timm_model.pretrained_cfg["incoherence"]]))
"""
    found, incoherence = json.loads(python("-c", code, tmp_path / "photo.png").stdout)
    model = timm.create_model(NAME, pretrained=True).eval()
    shares = model(timm.data.create_transform(**timm.data.resolve_data_config(model=model))(image)[None]).softmax(1)
    expected = dict(zip(model.pretrained_cfg["label_names"], shares[0].tolist(), strict=True))
    assert {row["label"]: row["score"] for row in found} == pytest.approx(expected, abs=1e-5)
    assert incoherence == model.pretrained_cfg["incoherence"]


def test_pushing_again_makes_no_commit_and_the_revision_is_recorded(pushed, zoo, cli):
    head = pushed.repos[REPO]["head"]
    assert cli("zoo", "push", NAME, "--namespace", "owner", "--hub", zoo)[0] == 0
    assert pushed.repos[REPO]["head"] == head
    assert json.loads((zoo / NAME / "published.json").read_bytes()) == {
        "format_version": 1,
        "repo": REPO,
        "revision": head,
    }


def test_a_build_without_the_weights_pulls_the_published_revision(pushed, zoo, monkeypatch):
    expected = logits(NAME)
    (zoo / NAME / "model.safetensors").unlink()
    pushed.commit(REPO, {"model.safetensors": b"a later, different file"})
    monkeypatch.setattr(weights, "HUB", zoo)
    cfg = weights.tags("foldnet2_h64_n16")["cifar10"] | {"tag": "cifar10"}
    model = timm.create_model("foldnet2_h64_n16", pretrained=True, pretrained_cfg=cfg).eval()
    assert torch.equal(model(torch.linspace(-2, 2, 3 * 16 * 16).view(1, 3, 16, 16)), expected[0])


def test_a_dry_run_sends_nothing_and_private_stays_private(hub, zoo, cli, refused, monkeypatch):
    push = "zoo", "push", NAME, "--hub", zoo, "--namespace"
    assert "model.safetensors" in cli(*push, "owner", "--dry-run")[1] and not hub.repos
    assert cli(*push, "owner", "--private")[0] == cli(*push, "team")[0] == 0
    assert hub.repos[REPO]["private"] and "is public" in refused(*push, "team", "--private")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refused("zoo", "pull", REPO)


def test_a_wrong_token_is_refused_before_training_and_never_shown(hub, zoo, refused, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_wrongToken")
    for command in (
        ("zoo", "push", "--namespace", "owner", "--hub", zoo),
        ("train", "--push-to-hub", "a/b", "--output", tmp_path / "run"),
    ):
        line = refused(*command)
        assert "HTTP 401" in line and "hf_wrongToken" not in line
    assert not (tmp_path / "run").exists()


def scoped(name, *permissions):
    scopes = [{"entity": {"name": name}, "permissions": permissions}]
    return {"role": "fineGrained", "fineGrained": {"scoped": scopes}}


@pytest.mark.parametrize(
    ("token", "repo", "cause"),
    [
        ({"role": "read"}, "owner/mine", "read-only"),
        ({"role": "write"}, "stranger/mine", "no member of stranger"),
        (scoped("owner", "repo.content.read"), "owner/mine", "no permission to write"),
        (scoped("owner/other", "repo.write"), "owner/mine", "no permission to write"),
    ],
)
def test_a_token_that_cannot_write_is_refused_before_training(hub, refused, tmp_path, token, repo, cause):
    hub.token = token
    assert cause in refused("train", "--push-to-hub", repo, "--output", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for hub.token in ({"role": "write"}, scoped("team", "repo.write"), scoped("team/mine", "repo.write")):
        remote.check_access("team/mine")
    assert not hub.repos


def test_weights_on_the_hub_refuse_another_wiring(pushed):
    with pytest.raises(FoldNetError, match="another wiring, fold=2"):
        timm.create_model(f"hf-hub:{REPO}", pretrained=True, fold=1)


@pytest.mark.parametrize("key", ["hf_hub_id", "url"])
def test_an_overlay_loads_its_own_weights_and_checks_their_wiring(hub, tmp_path, key):
    own = timm.create_model(NAME, fold=3)
    save_for_hf(own, tmp_path / "own", safe_serialization="both")
    hub.repos["owner/own"] = {"private": False, "head": None, "commits": {}}
    hub.commit("owner/own", {file.name: file.read_bytes() for file in (tmp_path / "own").iterdir()})
    place = "owner/own" if key == "hf_hub_id" else f"{hub.url}/owner/own/resolve/main/pytorch_model.bin"
    options = {"pretrained": True, "pretrained_cfg_overlay": {key: place}, "cache_dir": tmp_path / "cache"}
    assert torch.equal(timm.create_model(NAME, fold=3, **options).head.weight, own.head.weight)
    with pytest.raises(FoldNetError, match="another wiring, fold=3"):
        timm.create_model(NAME, **options)


def test_a_cut_connection_resumes_and_the_cache_then_works_offline(pushed, cli, monkeypatch):
    pushed.cuts = 1
    assert cli("zoo", "pull", REPO)[0] == 0 and pushed.cuts == 0
    pushed.repos.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("zoo", "pull", REPO)[0] == 0
    torch.testing.assert_close(logits(f"hf-hub:{REPO}"), logits(NAME), atol=0, rtol=0)


def test_a_changed_file_is_refused_in_both_directions(pushed, zoo, refused, tmp_path):
    changed = pushed.files(REPO)["model.safetensors"][:-1] + b"\x07"
    pushed.commit(REPO, {"model.safetensors": changed})
    assert "SHA-256" in refused("zoo", "pull", REPO, "--output", tmp_path / "copy") and not (tmp_path / "copy").exists()
    (zoo / NAME / "model.safetensors").write_bytes(changed)
    assert "SHA-256" in refused("zoo", "push", NAME, "--namespace", "other", "--hub", zoo)


def test_an_outage_does_not_pass_for_a_repo_without_hashes(pushed, refused, monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download(repo, name, download=remote.hf_hub_download, **options):
        if name == "record.json":
            raise LocalEntryNotFoundError("503")  # what the client makes of a server's error
        return download(repo, name, **options)

    monkeypatch.setattr(remote, "hf_hub_download", download)
    assert "try again" in refused("zoo", "pull", REPO)


def test_a_finished_run_goes_up_without_its_paths_and_evaluates_the_same(hub, cli, refused, digit_folder, tmp_path):
    data = shutil.copytree(digit_folder, tmp_path / "my <b>[photos](x)")
    train = "train", *TINY, "--data", data, "--epochs", 1, "--output", tmp_path / "run", "--push-to-hub", "owner/mine"
    assert cli(*train, "--time-limit", 0)[0] == 0 and not hub.repos
    assert "Resume it first" in refused("zoo", "push", tmp_path / "run", "--namespace", "owner")
    assert cli(*train)[0] == 0
    files = hub.files("owner/mine")
    assert set(files) == {"README.md", "config.json", "model.safetensors", "record.json"}
    assert not any(str(tmp_path).encode() in content for content in files.values())
    assert r"for my \<b\>\[photos\](x)," in files["README.md"].decode()
    ours, theirs = (
        json.loads(cli("eval", "--model", m, "--data", data, "--json")[1])
        for m in (tmp_path / "run", "hf-hub:owner/mine")
    )
    assert ours["loss"] == theirs["loss"]


def test_a_hub_dataset_trains_by_its_id(pushed, digit_folder, tmp_path):
    import datasets

    pushed.repos["owner/digits"] = {"private": False, "head": None, "commits": {}}
    for split in ("train", "val"):
        files = sorted(digit_folder.glob(f"{split}/*/*.png"))
        table = {"image": [Image.open(file) for file in files], "label": [file.parent.name for file in files]}
        datasets.Dataset.from_dict(table).class_encode_column("label").to_parquet(tmp_path / "split.parquet")
        pushed.commit("owner/digits", {f"{split}.parquet": (tmp_path / "split.parquet").read_bytes()})
    env = {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    done = python("train.py", *TINY, "--data", "owner/digits", "--epochs", 1, "--output", tmp_path / "run", env=env)
    assert "60 training and 21 val images, 3 classes" in done.stderr


@pytest.mark.skipif(
    not os.environ.get("FOLDNET_TEST_NETWORK"), reason="set FOLDNET_TEST_NETWORK=1 to use huggingface.co"
)
def test_a_real_public_model_pulls(cli, tmp_path):
    assert cli("zoo", "pull", "timm/resnet18.a1_in1k", "--output", tmp_path)[0] == 0
    assert timm.create_model(f"local-dir:{tmp_path}", pretrained=True).fc.out_features == 1000
