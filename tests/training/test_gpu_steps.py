import copy

import pytest
import torch
from support import distance, metrics

from timm_foldnet import FoldNet, optimize

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_a_step_never_waits_for_the_device():
    from timm_foldnet.training import hardware
    from timm_foldnet.training.learner import Learner
    from timm_foldnet.training.recipes import FAST

    model = optimize(FoldNet(3, 64, 60, num_classes=10).cuda())
    learner = Learner(model, FAST, hardware.start("bfloat16"), seed=0, recomputes=False)
    batches = iter([(torch.randn(16, 3, 32, 32, device="cuda"), torch.full((16, 10), 0.1, device="cuda"))] * 2)
    learner.step(0, 0.1, batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums = learner.step(1, 0.1, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums.isfinite().all()


def test_replayed_steps_equal_launched_ones_as_the_images_grow():
    from timm_foldnet.training import hardware
    from timm_foldnet.training.learner import Learner
    from timm_foldnet.training.recipes import FAST

    torch.manual_seed(0)
    start, accelerator = FoldNet(3, 64, 4, num_classes=10, drop_rate=0.2).cuda(), hardware.start("bfloat16")
    batches = [(torch.randn(16, 3, n, n).cuda(), torch.rand(16, 10).softmax(1).cuda()) for n in (16, 16, 16, 24, 24)]
    replayed, launched = (Learner(optimize(copy.deepcopy(start)), FAST, accelerator, 0, False) for _ in range(2))
    assert replayed.replay
    launched.replay = None
    for step, batch in enumerate(batches):
        assert distance(*(learner.step(step, 0.3, iter([batch])) for learner in (replayed, launched))) < 1e-3
    for name, value in launched.model.state_dict().items():
        assert distance(replayed.model.state_dict()[name], value) <= 0.1 * distance(start.state_dict()[name], value)


def test_digits_train_on_the_gpu(cli, tmp_path):
    assert cli("train", "--optimize", "--output", tmp_path)[0] == 0
    assert metrics(tmp_path)[-1]["eval_top1"] >= 97
