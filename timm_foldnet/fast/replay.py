"""A forward and backward pass as a CUDA graph. Launching a layer's kernels can take the host longer than they run."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor, nn

from timm_foldnet.models.recompute import PreservedBuffers


class Replay:
    """Records `work` once for each shape of its inputs, and keeps the latest recording.

    So `work` must do the same on every call, and nothing on the host. Gradients are set, never added to.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.inputs: list[Tensor] = []

    def __call__(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if [x.shape for x in inputs] != [x.shape for x in self.inputs]:
            self._record(work, inputs)
        for recorded, x in zip(self.inputs, inputs, strict=True):
            recorded.copy_(x)
        self.graph.replay()
        for parameter, grad in self.grads:
            parameter.grad = grad
        return self.output.clone()

    def _record(self, work: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> None:
        self.graph, self.output = torch.cuda.CUDAGraph(), torch.empty(0)
        self.grads: list[tuple[Tensor, Tensor | None]] = []
        self.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()  # an earlier recording's memory
        self.inputs, stream = [x.clone() for x in inputs], torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Kernels compile and choose their algorithms in a trial, which must leave no trace.
        with torch.cuda.stream(stream), torch.random.fork_rng([inputs[0].device]), PreservedBuffers(self.model):
            work(*self.inputs)
        self.model.zero_grad()
        with torch.cuda.graph(self.graph, stream=stream):
            self.output = work(*self.inputs)
        self.grads = [(parameter, parameter.grad) for parameter in self.model.parameters()]
