"""The data flow of any torch module, operation by operation.

A copy of the module runs on the meta device, which has shapes and no values, under a dispatch mode that sees every
operator. So Python control flow is followed as it happens, and no weight is read.
"""

import copy
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from timm_foldnet.errors import FoldNetError, brief

_JOINS = {"add", "sub", "rsub", "cat", "stack", "lerp", "slice_scatter", "select_scatter", "index_add", "index_put"}
_ADD_A_PRODUCT = {"addcmul", "addcdiv", "addmm", "baddbmm"}
Example = Sequence[int] | Sequence[Sequence[int]] | Tensor | tuple[Tensor, ...] | None


@dataclass(frozen=True)
class Operation:
    inputs: tuple[int, ...]  # earlier operations; the model's input has none
    weights: frozenset[str] = frozenset()  # the names of the parameters that it uses
    joins: bool = False  # a sum or a concatenation


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.operations = [Operation(())]
        self.made_by = dict.fromkeys(map(id, inputs), 0)
        self.weights = {id(p): frozenset([name]) for name, p in model.named_parameters()}  # and what derives from them
        self.written_by: dict[int, int] = {}  # the last operation to change each storage in place
        self.alive: list[Any] = []  # so that no id is used twice
        self.paused = False

    def add(self, inputs: Sequence[int | None], weights: frozenset[str] = frozenset(), joins: bool = False) -> int:
        self.operations.append(Operation(tuple(dict.fromkeys(i for i in inputs if i is not None)), weights, joins))
        return len(self.operations) - 1

    def source(self, tensor: Tensor) -> int | None:
        """The operation whose result the tensor holds. A write through another view joins the two."""
        own, written = self.made_by.get(id(tensor)), self.written_by.get(id(tensor.untyped_storage()))
        if written is not None and (own is None or own < written):
            own = self.made_by[id(tensor)] = self.add([own, written], joins=True)
            self.alive.append(tensor)
        return own

    def note(self, name: str, operands: list[Tensor], results: list[Tensor], in_place: bool = False) -> None:
        self.alive += results
        sources = [self.source(tensor) for tensor in operands]
        weights = frozenset[str]().union(*(self.weights.get(id(tensor), ()) for tensor in operands))
        if all(source is None for source in sources):
            self.weights |= dict.fromkeys(map(id, results), weights)
            return
        if name in _ADD_A_PRODUCT and sources[0] is not None and any(s is not None for s in sources[1:]):
            made = self.add([sources[0], self.add(sources[1:], weights)], joins=True)
        else:
            made = self.add(sources, weights, name in _JOINS)
        for tensor in results:
            self.made_by[id(tensor)] = made
            self.weights.pop(id(tensor), None)
            if in_place:
                self.alive.append(storage := tensor.untyped_storage())
                self.written_by[id(storage)] = made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands, name = _tensors((args, kwargs)), func.overloadpacket.__name__
        if any(tensor.is_meta for tensor in operands):  # buffers and constants keep their values until here
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        try:
            result = func(*args, **(kwargs or {}))
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            raise FoldNetError(f"cannot trace the operation {func}: {brief(error)}") from error
        if not (self.paused or name.startswith("new_") or name.endswith("_like")):  # those read only a shape
            in_place = name.endswith("_") or "out" in (kwargs or {})
            self.note(name.rstrip("_"), operands[name == "copy_" :], _tensors(result), in_place)
        return result

    def as_one_operation(self, name: str, module: nn.Module) -> None:
        def after(_: Any, inputs: Any, outputs: Any) -> None:
            self.paused = False
            self.note(name, [*_tensors(inputs), *module.parameters()], _tensors(outputs))

        module.register_forward_pre_hook(lambda *_: setattr(self, "paused", True))
        module.register_forward_hook(after)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _input_size(model: nn.Module) -> Sequence[int]:
    """timm's config has it. Otherwise the first layer tells the channels, and images are taken to be 224 wide."""
    if size := getattr(model, "pretrained_cfg", {}).get("input_size"):
        return size
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return module.in_channels, *[224] * len(module.kernel_size)
        if isinstance(module, nn.Linear):
            return (module.in_features,)
    return 3, 224, 224


def record(model: nn.Module, example: Example = None) -> list[Operation]:
    """The operations that depend on the input, in order. The last one joins the model's outputs."""
    parameters = list(model.parameters())
    if not parameters:
        raise FoldNetError(f"{type(model).__name__} holds no weights, so its graph has no nodes")
    if any(map(nn.parameter.is_lazy, parameters)):
        raise FoldNetError(f"{type(model).__name__} has lazy layers, which have no shapes yet. Run it once first")
    if not (given := _tensors(example)):
        size: Any = example or _input_size(model)
        sizes = size if isinstance(size[0], Sequence) else [size]
        given = [torch.empty(2, *one, dtype=parameters[0].dtype, device="meta") for one in sizes]
    inputs = tuple(tensor.detach().to("meta") for tensor in given)
    on_meta: dict[int, Any] = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta"), requires_grad=False) for p in parameters
    }
    kept = (tensor for module in model.modules() for tensor in _tensors(vars(module)) if not tensor.is_leaf)
    # deepcopy refuses tensors that are not leaves.
    on_meta |= {id(tensor): torch.empty_like(tensor.detach(), device="meta") for tensor in kept}
    model = copy.deepcopy(model, on_meta).eval()
    recorder = _Recorder(model, inputs)
    for name, module in model.named_modules():
        if isinstance(module, nn.RNNBase):  # its sums run along the sequence, and are no part of the wiring
            recorder.as_one_operation(name, module)
    shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in inputs)
    advice = f"The input was {shapes}; if the model takes another, give its size or an example"
    try:
        with torch.no_grad(), recorder:
            outputs = model(*inputs)
    except FoldNetError as error:
        raise FoldNetError(f"{error}. {advice}") from error
    except Exception as error:  # a model's own checks raise any type
        lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)]
        line = next(line for line in reversed(lines) if not line.startswith("raise "))
        raise FoldNetError(f"cannot trace the operation `{line}`: {brief(error)}. {advice}") from error
    ends = [recorder.source(tensor) for tensor in _tensors(outputs)]
    if all(end is None for end in ends):
        raise FoldNetError(f"{type(model).__name__} returns no tensor that depends on its input")
    recorder.add(ends, joins=True)
    return recorder.operations
