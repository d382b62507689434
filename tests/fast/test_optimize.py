"""An optimized model behaves as the plain one, whatever is done to it and wherever it runs."""

import copy
import gc
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import assert_as_accurate, observe, only_kernels, plain_gelus
from support import distance, python, unsettle
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast.export import fuse_batchnorms


@pytest.fixture
def twins():
    """A plain model, an optimized copy that has run already, and images."""
    torch.manual_seed(0)
    plain, images = unsettle(FoldNet(2, 16, 3, num_classes=5)).eval(), torch.randn(4, 3, 12, 12)
    fast = optimize(copy.deepcopy(plain))
    with torch.no_grad(), only_kernels():
        fast(images)
    return plain, fast, images


def assert_same(plain, fast, images):
    with torch.no_grad():
        assert_close(fast(images), plain(images), atol=1e-5, rtol=1e-4)
    assert_close(observe(fast.train(), images), observe(plain.train(), images), atol=1e-4, rtol=1e-3)


def test_it_works_in_place_and_keeps_the_keys(twins):
    plain, fast, _ = twins
    wrapper = nn.Sequential(fast)
    assert optimize(wrapper) is wrapper and list(fast.state_dict()) == list(plain.state_dict())


def set_data(tensor, change):
    tensor.data = change(tensor.data)


def patch_forward(module):
    forward = module.forward
    module.forward = lambda *inputs: 2 * forward(*inputs)


STILL_FAST = {
    "write through data": lambda m: m.blocks[1].norm1.running_var.data.mul_(3),
    "write through NumPy": lambda m: m.blocks[1].pointwise.weight.detach().numpy().fill(0.1),
    "new data": lambda m: set_data(m.blocks[1].pointwise.weight, lambda w: -w),
    "new parameter": lambda m: setattr(m.blocks[2].depthwise, "weight", nn.Parameter(torch.ones(16, 1, 5, 5) / 9)),
    "new buffer": lambda m: setattr(m.stem.norm, "running_mean", torch.ones(16)),
    "assigned state": lambda m: m.load_state_dict({k: 2 * v for k, v in m.state_dict().items()}, assign=True),
    "shared memory": lambda m: m.share_memory(),
    "eps": lambda m: setattr(m.blocks[0].norm2, "eps", 0.5),
    "cumulative average": lambda m: setattr(m.blocks[0].norm2, "momentum", None),
    "tied weights": lambda m: setattr(m.blocks[1].pointwise, "weight", m.blocks[0].pointwise.weight),
    "fewer layers": lambda m: m.prune_intermediate_layers([1], prune_head=False),
    "other pool": lambda m: setattr(m.global_pool, "pool", nn.AdaptiveMaxPool2d(1)),
    "own attribute": lambda m: setattr(m.blocks[0], "note", torch.ones(3)),
    "hook on the model": lambda m: m.register_forward_hook(lambda _, __, out: -out),
}
PLAIN = {
    "hook on a part": lambda m: m.blocks[1].pointwise.register_forward_hook(lambda _, __, out: out * 2),
    "hook on a layer": lambda m: m.blocks[1].register_forward_pre_hook(lambda _, inputs: (-inputs[0], inputs[1])),
    "hook on the stem": lambda m: m.stem.register_forward_hook(lambda _, __, out: out * 2),
    "backward hook": lambda m: m.blocks[1].act2.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
    "patched part": lambda m: patch_forward(m.blocks[1].pointwise),
    "patched layer": lambda m: patch_forward(m.blocks[1]),
    "patched stem": lambda m: patch_forward(m.stem.conv),
    "patched mix": lambda m: setattr(m.blocks[1], "mix", torch.sin),
    "other activation": lambda m: setattr(m.blocks[1], "act1", nn.SiLU()),
    "approximate GELU": lambda m: setattr(m.blocks[1].act2, "approximate", "tanh"),
    "other class": lambda m: setattr(m.blocks[1].act2, "__class__", nn.Tanh),
    "other norm": lambda m: setattr(m.blocks[1], "norm1", nn.GroupNorm(4, 16)),
    "no affine": lambda m: setattr(m.blocks[1], "norm1", nn.BatchNorm2d(16, affine=False).eval()),
    "no statistics": lambda m: setattr(m.blocks[1], "norm2", nn.BatchNorm2d(16, track_running_stats=False)),
    "shared norm": lambda m: setattr(m.blocks[1], "norm2", m.blocks[0].norm2),
    "reflection": lambda m: setattr(m.blocks[1].depthwise, "padding_mode", "reflect"),
    "dilation": lambda m: setattr(m.blocks[1], "depthwise", nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16)),
    "mixed filters": lambda m: setattr(m.blocks[1], "depthwise", nn.Conv2d(16, 16, 3, padding=1, groups=16)),
    "full convolution": lambda m: setattr(m.blocks[1], "pointwise", nn.Conv2d(16, 16, 3, padding=1)),
    "overlapping patches": lambda m: setattr(m.stem.conv, "stride", (1, 1)),
    "other stem": lambda m: setattr(m, "stem", nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 16, 3)))),
    "no bias": lambda m: setattr(m.blocks[1].pointwise, "bias", None),
    "transposed data": lambda m: set_data(m.blocks[1].depthwise.weight, lambda w: w.transpose(2, 3)),
    "weight norm": lambda m: nn.utils.parametrizations.weight_norm(m.blocks[1].pointwise),
    "pruning": lambda m: prune.l1_unstructured(m.blocks[1].pointwise, "weight", 0.5),
    "rewired": lambda m: setattr(m.blocks[2], "source", 1),
    "swapped layers": lambda m: m.blocks.insert(0, m.blocks.pop(1)),
}


@pytest.mark.parametrize("name", STILL_FAST | PLAIN)
def test_a_change_after_the_first_call_takes_effect(twins, name):
    plain, fast, images = twins
    for model in (plain, fast):
        torch.manual_seed(0)
        (STILL_FAST | PLAIN)[name](model)
    with torch.no_grad(), plain_gelus() as calls:
        fast(images)
    assert bool(calls) == (name in PLAIN)
    assert_same(plain, fast, images)


def test_a_change_takes_effect_however_often_it_is_made_and_undone(twins):
    """Python specialises an assignment that it has run often, and then writes to the dictionary in another way."""
    plain, fast, images = twins
    for turn in range(40):
        for model in (plain, fast):
            object.__setattr__(model.blocks[0].norm2, "eps", 1e-5)
            vars(model.blocks[1].norm1)["eps"] = 1 + turn // 3
            model.blocks[2].norm1.eps = 1 + turn // 2
        with torch.no_grad():
            assert_close(fast(images), plain(images), atol=1e-5, rtol=1e-4)


def test_the_kernels_return_once_a_hook_is_removed(twins):
    _, fast, images = twins
    with fast.blocks[0].register_forward_hook(lambda *_: None):
        fast(images)
    with only_kernels():
        fast(images)


def test_global_hooks_and_dispatch_modes_see_every_part(twins):
    plain, fast, images = twins
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: -out if type(m) is nn.GELU else None):
        assert_same(plain, fast, images)
    with FlopCounterMode(display=False) as expected:
        plain(images)
    with FlopCounterMode(display=False) as found:
        fast(images)
    assert found.get_total_flops() == expected.get_total_flops() > 0


def test_a_forward_patched_on_the_class_takes_effect(twins, monkeypatch):
    monkeypatch.setattr(nn.GELU, "forward", lambda self, x: x.tanh())
    assert_same(*twins)


def test_a_default_device_does_not_reach_the_kernels(twins):
    plain, fast, images = twins
    with torch.device("meta"), only_kernels():
        found = fast.train()(images)
        found.sum().backward()
    assert_close(found, plain.train()(images))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_parameter_types_take_the_plain_path(twins, dtype):
    plain, fast, images = (part.to(dtype) for part in twins)
    assert distance(fast(images), plain(images)) < 0.02


@pytest.mark.parametrize("shape", [(2, 4, 8, 8), (2, 3, 1, 8), (3, 8, 8), (1, 3, 2, 2)])
def test_bad_images_get_the_plain_models_error(twins, shape):
    plain, fast, _ = twins
    with pytest.raises((RuntimeError, ValueError)) as expected:
        plain.train()(torch.randn(shape))
    with pytest.raises(expected.type):
        fast.train()(torch.randn(shape))


def test_an_empty_batch_and_strided_images_work(twins):
    plain, fast, images = twins
    for view in (images[:0], images.transpose(2, 3), images[::2, :, 1::2], images[:, :1].expand(-1, 3, -1, -1)):
        assert_close(fast(view), plain(view))


def test_a_parameter_changed_before_the_backward_pass_is_an_error(twins):
    _, fast, images = twins
    loss = fast(images).sum()
    with torch.no_grad():
        fast.blocks[0].pointwise.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_saved_activations_can_be_offloaded_or_checkpointed(twins):
    plain, fast, images = twins
    expected = observe(plain, images)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone), only_kernels():
        assert_close(observe(fast, images), expected, atol=1e-4, rtol=1e-3)
    fast.zero_grad(), plain.zero_grad()
    checkpoint(fast, images, use_reentrant=False).sum().backward()
    plain(images).sum().backward()
    assert_close(fast.stem.conv.weight.grad, plain.stem.conv.weight.grad, atol=1e-4, rtol=1e-3)


def test_a_copy_has_its_own_weights_and_memory_goes_with_the_model(twins):
    plain, fast, images = twins
    twin = copy.deepcopy(fast)
    nn.init.zeros_(fast.blocks[0].pointwise.weight)
    with only_kernels():
        found = twin(images)
    assert_close(found, plain(images))
    kernels = weakref.ref(twin.fast_path)
    del twin, found
    gc.collect()
    assert kernels() is None


def test_a_frozen_trunk_keeps_activations_for_its_trained_layers_only():
    def saved_bytes(frozen):
        model, sizes = optimize(FoldNet(2, 32, 20)), []
        for part in [model.stem, *model.blocks][:frozen]:
            part.requires_grad_(False)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
            model(torch.randn(8, 3, 32, 32))
        return sum(sizes)

    assert saved_bytes(19) < saved_bytes(0) / 5


def test_threads_can_share_a_model(twins):
    plain, fast, _ = twins
    batches = [torch.randn(1 + i % 3, 3, 16, 16) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(fast), batches))
    assert_close(found, [plain(images).detach() for images in batches])


def test_it_runs_in_a_forked_child_and_without_openmp_and_leaves_the_allocator_alone():
    code = """
import os, signal, threading
import psutil, torch
from timm_foldnet import FoldNet, optimize
model, images = FoldNet(2, 16, 2, num_classes=5).eval().requires_grad_(False), torch.randn(4, 3, 16, 16)
expected = model(images)
optimize(model)
def is_right():
    return torch.allclose(model(images), expected, atol=1e-5) and model.fast_path.snapshot is not None

torch.set_num_threads(2)
assert is_right()
for threads in (1, 2):
    if not (child := os.fork()):
        signal.alarm(60)
        torch.set_num_threads(threads)
        features = model.forward_features(images)  # the kernels alone: PyTorch's own threads do not survive a fork
        torch.set_num_threads(1)
        os._exit(not torch.allclose(model.forward_head(features), expected, atol=1e-5))
    assert os.waitpid(child, 0)[1] == 0

from timm_foldnet.fast.cpu import tasks
tasks._START_TEAM, results = 0, []
callers = [threading.Thread(target=lambda: results.extend(is_right() for _ in range(20))) for _ in range(2)]
[caller.start() for caller in callers], [caller.join() for caller in callers]
assert results == 40 * [True]
assert not any("ufunc/omppool" in mapped.path for mapped in psutil.Process().memory_maps())

block = torch.ones(2**26)
held = psutil.Process().memory_info().rss
del block
assert held - psutil.Process().memory_info().rss > 2**27, "freed memory no longer goes back to the system"
"""
    python("-c", code)


def test_fusing_batchnorms_keeps_the_logits_and_the_original(twins):
    plain, fast, images = twins
    expected, fused = plain(images), fuse_batchnorms(fast.train())
    assert not any(isinstance(module, nn.BatchNorm2d) or module.training for module in fused.modules())
    assert_close((fused(images), torch.export.export(fused, (images,)).module()(images)), (expected, expected))
    assert fast.training and fast.state_dict().keys() == plain.state_dict().keys()


def test_fusing_leaves_alone_what_it_does_not_recognise(twins):
    plain, _, images = twins
    PLAIN["full convolution"](plain)
    plain.blocks[2].register_forward_hook(lambda _, __, out: -out)
    assert_close(fuse_batchnorms(plain)(images), plain(images))
    tokens = unsettle(FoldNet(2, 16, 2, block="mlp", img_size=12)).eval()
    assert_close(fuse_batchnorms(tokens)(images), tokens(images))


def test_the_reference_notices_a_fallback():
    model = FoldNet(2, 16, 2)
    model.blocks[0].act1 = nn.ReLU()
    with pytest.raises(AssertionError, match="did not run"):
        assert_as_accurate(model, torch.randn(2, 3, 8, 8))
