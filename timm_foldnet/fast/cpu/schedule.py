"""The order of the steps in each kind of pass. Steps that share a phase are fused: they run item by item."""

from numba.core.dispatcher import Dispatcher

from timm_foldnet.fast.cpu import activation, batchnorm, depthwise, fixed_point, fusion, layout, pointwise, residual
from timm_foldnet.fast.cpu.plan import Plan
from timm_foldnet.fast.cpu.tasks import Phase

Step = tuple[Dispatcher, int]  # a function, and the stage to apply it to


class Schedule:
    """In the methods, `layer` has the depthwise stage 2 * layer - 1 and the pointwise stage 2 * layer."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.request = plan, plan.request
        self.depthwise = depthwise.steps(plan.request.architecture.kernel_size)

    def phases(self, kind: str) -> list[Phase]:
        """`kind` is "inference", "forward", "forward again" or "backward"."""
        if kind == "inference":
            return self.inference()
        return self.backward() if kind == "backward" else self.forward(again=kind == "forward again")

    def blocks(self, *steps: Step, count: int | None = None) -> Phase:
        return Phase(count or self.plan.sizes["blocks"], self.request.threads, steps)

    def planes(self, *steps: Step) -> Phase:
        return Phase(self.request.batch * self.plan.sizes["blocks"], self.plan.parts, steps)

    def strips(self, *steps: Step, parts: int | None = None) -> Phase:
        return Phase(self.request.batch * self.plan.sizes["strips"], parts or self.plan.parts, steps, reverse=True)

    def inference(self) -> list[Phase]:
        def prepare(layer: int) -> Phase:
            steps = [(batchnorm.infer, 2 * layer)]
            if layer > 0:
                steps += [(self.depthwise.prepare_infer, 2 * layer - 1), (batchnorm.infer, 2 * layer - 1)]
            return self.blocks(*steps)

        phases = [prepare(0)]
        for layer in range(self.plan.depth + 1):
            first = (self.depthwise.infer, 2 * layer - 1) if layer > 0 else (layout.read_patches, 0)
            phases.append(self.strips(first, (pointwise.infer, 2 * layer))._replace(reverse=layer % 2 == 1))
            if layer < self.plan.depth:  # beside this layer, so that threads meet once a layer
                phases.append(prepare(layer + 1)._replace(waits=False))
            if layer in self.request.outputs:
                phases.append(self.planes((layout.write_features, 2 * layer)))
        return phases

    def forward(self, again: bool = False) -> list[Phase]:
        """A forward pass that keeps activations. When it runs `again`, its tables stand and it returns nothing."""
        phases: list[Phase] = []
        pending: list[Step] = []  # the sum that makes x_{l-1} is fused with the convolution that reads it
        for layer in range(self.plan.depth + 1):
            phases += self._transform(layer, pending, again)
            pending = [(residual.add, 2 * layer)]
            if self.request.reversible:
                pending = [(residual.add_exactly, 2 * layer), *self._read_stream(layer)]
            if layer in self.request.outputs and not again:
                pending.append((layout.write_features, 2 * layer))
        return [*phases, self.planes(*pending)]

    def _read_stream(self, layer: int) -> list[Step]:
        copies = self.request.reversible and not self.plan.outputs_are_streams
        return [(residual.read_stream, 2 * layer)] if copies else []

    def _transform(self, layer: int, make_input: list[Step], again: bool) -> list[Phase]:
        """Both stages of a layer, up to the last BatchNorm's table."""

        def stage(index: int, prepare: Dispatcher, convolve: Phase) -> list[Phase]:
            rounding = self._round_weights(index, transposed=False) if index % 2 == 0 else []
            if again:
                return [self.blocks((prepare, index)), *rounding, convolve]
            sample = [(layout.sample_stem, 0)] if index == 0 else []
            before = self.blocks((prepare, index), *sample, (batchnorm.choose_pivot, index))
            return [before, *rounding, convolve, self.blocks((batchnorm.forward, index))]

        if layer == 0:
            read = [] if again else [(layout.read_patches, 0)]
            return stage(0, fusion.pack, self.strips(*read, (pointwise.forward, 0)))
        first, second = 2 * layer - 1, 2 * layer
        return [
            *stage(first, self.depthwise.prepare, self.planes(*make_input, (self.depthwise.forward, first))),
            *stage(second, fusion.pack_fused, self.strips((pointwise.forward, second))),
        ]

    def _input_blocks(self, stage: int) -> int:
        return self.plan.sizes["blocks"] if stage > 0 else self.plan.patch_blocks

    def _round_weights(self, stage: int, transposed: bool) -> list[Phase]:
        if not self.plan.fixed_point:
            return []
        counts = self._input_blocks(stage), self.plan.sizes["blocks"]
        steps = zip(fixed_point.weight_steps(transposed), counts[::-1] if transposed else counts, strict=True)
        return [self.blocks((function, stage), count=count) for function, count in steps]

    def backward(self) -> list[Phase]:
        request, depth = self.request, self.plan.depth
        assert request.first_trained is not None
        phases = [self.planes((residual.clear_gradient, 2 * depth), *self._output_gradient(depth))]
        for layer in range(depth, request.first_trained - 1, -1):
            if request.recompute:
                undo = [(residual.subtract_exactly, 2 * layer)] if request.reversible and layer > 0 else []
                phases += self._transform(layer, self._read_stream(layer - 1), again=True)
                phases.append(self.planes(*undo, (residual.sum_gradient, 2 * layer)))
            phases += self._pointwise_backward(layer)
            if layer > 0:
                phases += self._depthwise_backward(layer, last=layer == request.first_trained)
        return phases

    def _output_gradient(self, layer: int) -> list[Step]:
        """Complete x_l's gradient, from the part that came through the next layer."""
        steps = [(layout.add_feature_gradient, 2 * layer)] if layer in self.request.outputs else []
        steps.append((residual.add_gradients, 2 * layer))
        return steps if self.request.recompute else [*steps, (residual.sum_gradient, 2 * layer)]

    def _pointwise_backward(self, layer: int) -> list[Phase]:
        stage, input_blocks = 2 * layer, self._input_blocks(2 * layer)
        phases, products = [self.blocks((batchnorm.backward, stage))], [(pointwise.backward, stage)]
        if layer > 0 or self.request.image_gradient:
            phases.append(self.blocks((fusion.pack_transposed, stage), count=input_blocks)._replace(waits=False))
            phases += self._round_weights(stage, transposed=True)
            products.append((pointwise.input_gradient, stage))
        return [
            *phases,
            self.strips(*products, parts=self.plan.weight_parts),
            self.blocks((activation.bias_gradient, stage)),
            self.blocks((fusion.weight_gradient, stage), count=input_blocks),
        ]

    def _depthwise_backward(self, layer: int, last: bool) -> list[Phase]:
        stage = 2 * layer - 1
        return [
            self.blocks((batchnorm.backward, stage), (self.depthwise.prepare_backward, stage)),
            self.planes((self.depthwise.backward, stage), *([] if last else self._output_gradient(layer - 1))),
            self.blocks((self.depthwise.filter_gradient, stage), (activation.bias_gradient, stage)),
        ]
