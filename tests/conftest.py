import os

import hypothesis
import pytest

# Tests run side by side, and idle threads that spin would take the cores from each other. Set before torch loads.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# The tests' Hub is on loopback. A machine's own timeouts are for its network, and a huge one overflows in the client.
for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    os.environ.pop(name, None)

hypothesis.settings.register_profile("quick", deadline=None, derandomize=True, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    os.environ["FOLDNET_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(autouse=True)
def _one_thread(request):
    """Tests run side by side, so only those of the kernels share their work among threads."""
    import torch

    before = torch.get_num_threads()
    if request.path.parent.name != "fast":
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def digit_folder(tmp_path_factory):
    """Real handwritten digits as PNG files: train/ with 20 and val/ with 7 of each of three classes."""
    from support import write_digit_folder

    return write_digit_folder(tmp_path_factory.mktemp("data") / "digit_folder")


@pytest.fixture
def cli(capsys):
    """Runs `foldnet` in this process, and returns its exit code, output and error output."""
    from timm_foldnet.cli import main

    def run(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail, and returns its one line of error."""

    def run(*arguments):
        code, _, err = cli(*arguments)
        assert code != 0
        assert "Traceback" not in err
        assert err.splitlines()[-1].startswith("error: ")
        return err.splitlines()[-1]

    return run
