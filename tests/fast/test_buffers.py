import os

import numpy as np
import pytest
import warm

from timm_foldnet import FoldNetError
from timm_foldnet.fast.cpu.buffers import CACHE_LINE, OWN_MAPPING, allocate
from timm_foldnet.runtime.context import open_runtime


def test_training_takes_no_more_memory_after_an_evaluation():
    code = """
import psutil, torch
from timm_foldnet import FoldNet, optimize
from timm_foldnet.runtime.allocator import keep_freed_memory
keep_freed_memory()
model, images, kept = optimize(FoldNet(2, 32, 16, num_classes=5)), torch.randn(96, 3, 32, 32), []
model(images[:2]).sum().backward(), model.eval()(images[:2])
for epoch in range(4):
    model.train()(images).sum().backward()
    print(psutil.Process().memory_info().rss >> 20)
    kept.append(torch.empty(2**24))  # never touched, but in the way of the blocks beside it
    with torch.no_grad():
        model.eval()(images[:2])
    kept.append(torch.empty(2**24))
"""
    first, *later = map(int, warm.python("-c", code).stdout.split())
    assert max(later) - first < 100, (first, later)  # MiB; a step keeps 250


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("floats", [0, 5, OWN_MAPPING // 4])
def test_memory_is_zeroed_aligned_and_not_shared_with_a_forked_child(floats):
    memory = allocate({"one": ((16,), np.float32), "two": ((floats,), np.float32)})
    if not (child := os.fork()):
        memory.fill(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert len(memory) >= 4 * (16 + floats) and memory.ctypes.data % CACHE_LINE == 0 and not memory.any()


def test_a_pass_that_cannot_get_its_memory_says_what_to_lower():
    with pytest.raises(FoldNetError, match=r"out of memory.*--batch-size"), open_runtime():
        allocate({"all": ((2**55,), np.float32)})
