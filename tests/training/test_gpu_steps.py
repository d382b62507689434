import copy

import numpy as np
import pytest
import torch
from support import distance, metrics

from timm_foldnet import FoldNet, optimize
from timm_foldnet.runtime.context import open_runtime
from timm_foldnet.training.batches import Batch
from timm_foldnet.training.learner import Learner
from timm_foldnet.training.recipes import FAST
from timm_foldnet.training.task import Classification

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def learner_for():
    with open_runtime(amp_dtype="bfloat16") as runtime:
        task = Classification(np.arange(10), 10, FAST, runtime.device)
        yield lambda model: Learner(model, task, FAST, runtime)


def batch(side):
    return Batch(torch.randn(16, 3, side, side, device="cuda"), torch.randint(10, (16,), device="cuda"), 0.2)


def test_a_step_never_waits_for_the_device(learner_for):

    model = optimize(FoldNet(3, 64, 60, num_classes=10).cuda())
    learner = learner_for(model)
    batches = iter([batch(32)] * 2)
    learner.step(0, 0.1, batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums = learner.step(1, 0.1, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums.isfinite().all()


def test_replayed_steps_equal_launched_ones_as_the_images_grow(learner_for):

    torch.manual_seed(0)
    start = FoldNet(3, 64, 4, num_classes=10, drop_rate=0.2).cuda()
    batches = [batch(n) for n in (16, 16, 16, 24, 24)]
    replayed, launched = (learner_for(optimize(copy.deepcopy(start))) for _ in range(2))
    assert replayed.replay
    launched.replay = None
    for step, one in enumerate(batches):
        assert distance(*(learner.step(step, 0.3, iter([one])) for learner in (replayed, launched))) < 1e-3
    for name, value in launched.model.state_dict().items():
        assert distance(replayed.model.state_dict()[name], value) <= 0.1 * distance(start.state_dict()[name], value)


def test_digits_train_on_the_gpu(cli, tmp_path):
    assert cli("train", "--optimize", "--output", tmp_path)[0] == 0
    assert metrics(tmp_path)[-1]["eval_top1"] >= 97
