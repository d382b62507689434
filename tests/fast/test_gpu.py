import copy
import time

import pytest
import torch
from support import distance, metrics, unsettle

from timm_foldnet import FoldNet, optimize

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def gradients(model, images, dtype):
    torch.manual_seed(0)
    with torch.autocast("cuda", dtype, dtype is not None):
        loss = model(images).float().square().mean()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_compiled_layer_matches_the_plain_one(dtype, checkpointing):
    torch.compiler.reset()
    plain, images = unsettle(FoldNet(3, 64, 8, num_classes=10)).cuda(), torch.randn(16, 3, 32, 32, device="cuda")
    fast = optimize(copy.deepcopy(plain))
    fast.set_grad_checkpointing(checkpointing)
    assert distance(gradients(fast, images, dtype), gradients(plain, images, None)) < 0.06
    for ours, theirs in zip(fast.buffers(), plain.buffers(), strict=True):
        assert distance(ours, theirs) < 0.02


def test_sixty_layers_compile_once_and_a_step_never_waits_for_the_device():
    from torch._dynamo.utils import counters

    from timm_foldnet.training import hardware
    from timm_foldnet.training.learner import Learner
    from timm_foldnet.training.recipes import FAST

    torch.compiler.reset()
    counters.clear()
    model, started = optimize(FoldNet(3, 64, 60, num_classes=10).cuda()), time.monotonic()
    learner = Learner(model, FAST, hardware.start("bfloat16"), seed=0, recomputes=False)
    batches = iter([(torch.randn(16, 3, 32, 32, device="cuda"), torch.full((16, 10), 0.1, device="cuda"))] * 2)
    learner.step(0, 0.1, batches)
    print(f"first step after {time.monotonic() - started:.0f} s")
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums = learner.step(1, 0.1, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums.isfinite().all() and counters["stats"]["unique_graphs"] <= 2


def test_digits_train_on_the_gpu(cli, tmp_path):
    assert cli("train", "--optimize", "--output", tmp_path)[0] == 0
    assert metrics(tmp_path)[-1]["eval_top1"] >= 97
