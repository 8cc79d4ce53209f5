"""The forward and backward of a stage whose sizes are fixed.

Both come from recording the stage's calls once more, together with their backward. That is much
quicker than deriving them on symbols, and serves ops that cannot take symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from graphtap.backends.segments import compile_segment
from graphtap.graph import Graph, Mode, Value, evaluator
from graphtap.graph.interpreter import successful_calls
from graphtap.lowering import LoweringError, Segment, can_lower
from graphtap.lowering.static import require_recorded_layout
from graphtap.monitor.tensors.mutations import statistics_updated_by
from graphtap.recorder import Recorder, recording
from graphtap.replay.differentiable import Forward, draws, result_position, with_tensors
from graphtap.replay.journal import overwrite
from graphtap.replay.options import Options
from graphtap.runtime.exclusion import exclusively


class RecordedDerivative:
    def __init__(
        self,
        segment: Segment,
        examples: Sequence[object],
        calls: Callable[..., tuple[Any, ...]],
        written: list[int],
        options: Options,
        frozen: Collection[int],
    ) -> None:
        self._calls, self._written = calls, written
        self._result = result_position(segment)
        self._is_random = draws(segment)
        self._forward_plan: Callable[..., Any] | None = None
        self._backward_plan: Callable[..., Any] | None = None
        inputs = self._derive(examples)
        self._positions = [inputs.index(value) for value in self._forward.inputs]
        fixed = [index for index, position in enumerate(self._positions) if position in frozen]
        self._forward_source = options.plan_source(self._forward, fixed)
        self._backward_source = options.plan_source(self._backward)
        at_hand = [*inputs, *self._forward.outputs]
        self._saved_values = [
            value for value in self._backward.inputs if value is not self._tangent
        ]
        self._saved = [at_hand.index(value) for value in self._saved_values]
        # Callers may write these.
        visible = {value.root for value in (*inputs, *self._outputs) if type(value) is Value}
        self.exposed = [i for i, value in enumerate(self._saved_values) if value.root in visible]
        self._sources = {
            i: at_hand.index(value) for i, value in enumerate(self._outputs) if type(value) is Value
        }

    def is_compiling(self) -> bool:
        return self._forward_source.is_compiling() or self._backward_source.is_compiling()

    def get_plans(self, examples: Sequence[object]) -> bool:
        """Whether it can be called now. Where calls wait, the first backward waits for its own."""
        if self.is_compiling():
            return False
        shown = [examples[position] for position in self._positions]
        self._forward_plan = self._forward_plan or self._forward_source.get(shown)
        if not self._backward_source.waits:
            with suppress(LoweringError):
                self._backward_source.get(list(map(_empty_like, self._backward.inputs)))
        return self._forward_plan is not None and not self.is_compiling()

    def _derive(self, examples: Sequence[Any]) -> list[Value | None]:
        copies = with_tensors(
            examples, self._written, Tensor.detach, lambda item: item.detach().clone()
        )
        wanted = [
            i for i, item in enumerate(examples) if isinstance(item, Tensor) and item.requires_grad
        ]
        recorder = Recorder(graph := Graph())
        inputs = [
            recorder.declare(copy.requires_grad_(i in wanted), "input", "input")
            if isinstance(copy, Tensor)
            else None
            for i, copy in enumerate(copies)
        ]
        for i in wanted:
            if examples[i].is_leaf:
                copies[i].grad_dtype = examples[i].grad_dtype
        with torch.random.fork_rng([], enabled=self._is_random), torch.enable_grad():
            with recording(recorder):
                outputs = self._calls(*copies)
            if recorder.operands(outputs[self._result]).root in inputs:
                raise LoweringError("at some sizes their result is a view of an input")
            middle, tangent = len(graph.nodes), torch.ones_like(outputs[self._result]).contiguous()
            self._tangent = recorder.declare(tangent, "input", "tangent")
            try:
                with recording(recorder):
                    given = [copies[i] for i in wanted]
                    gradients = torch.autograd.grad(
                        outputs[self._result], given, tangent, allow_unused=True
                    )
            except RuntimeError as error:  # as it would in eager, if the program ever asked for it
                raise LoweringError(f"their backward fails with {error!r:.120}") from None
        self.reached = [i for i, gradient in zip(wanted, gradients) if gradient is not None]
        self._outputs = recorder.operands(list(outputs))
        self._gradients = recorder.operands(
            [gradient for gradient in gradients if gradient is not None]
        )
        tensors = [value for value in self._outputs if type(value) is Value]
        before, after = (
            [n for n in part if n.target is not None]
            for part in (graph.nodes[:middle], graph.nodes[middle:])
        )
        if recorder.stopped or not all(
            can_lower(node) and node.kind == "op" for node in (*before, *after)
        ):
            raise LoweringError("their backward holds ops that a backend cannot take")
        self._backward = Segment.of(after, set(self._gradients), Mode(), graph.tensors)
        self._forward = Segment.of(
            before, {*tensors, *self._backward.inputs}, Mode(), graph.tensors
        )
        if not set(self._forward.inputs) <= set(inputs):
            raise LoweringError("they use a tensor that is not among their inputs")
        moved = {value.root for node in before for value in statistics_updated_by(node)}
        self._statistics = [i for i in self._written if inputs[i] in moved]
        uneven = {inputs[i] for i in self._written if copies[i]._version != 1} - moved
        # Its version is put right only after us.
        if any(value.root in uneven for value in self._backward.inputs):
            raise LoweringError("their backward needs an input that they write more than once")
        return inputs

    def run_forward(self, inputs: Sequence[Any]) -> Forward:
        assert self._forward_plan
        results = self._forward_plan(*[inputs[position] for position in self._positions])
        at_hand = [*inputs, *(results or ())]
        outputs = [
            at_hand[self._sources[i]] if i in self._sources else out
            for i, out in enumerate(self._outputs)
        ]
        # Batch norm's statistics move with every call, and autograd lets them.
        saved = [at_hand[i].data if i in self._statistics else at_hand[i] for i in self._saved]
        return Forward(outputs, saved, self)

    def gradients(self, saved: Sequence[Tensor], tangent: Tensor) -> Sequence[Tensor] | None:
        if any(tensor is None for tensor in saved):  # a workspace that only autograd asks for
            return None
        remaining = iter(saved)
        if tangent.stride() != self._tangent.strides:  # which a dimension of size 1 leaves open
            tangent = tangent.as_strided(tangent.shape, self._tangent.strides or ())
        inputs = [
            tangent if value is self._tangent else next(remaining)
            for value in self._backward.inputs
        ]
        if self._backward_plan is None:
            with exclusively():
                self._backward_plan = self._backward_plan or self._compile_backward(inputs)
        if self._backward_plan is None:
            return None
        found = dict(zip(self._backward.outputs, self._backward_plan(*inputs)))
        return [found.get(value, tangent) for value in self._gradients]

    def _compile_backward(self, inputs: list[Tensor]) -> Callable[..., Any] | None:
        try:
            for value, tensor in zip(self._backward.inputs, inputs):
                require_recorded_layout(value, tensor)
            return self._backward_source.get(inputs)
        except LoweringError:
            return compile_segment(self._backward, inputs, "reference")

    def with_saved_values(
        self, inputs: list[Any], saved: Sequence[Tensor], changed: list[int]
    ) -> Tensor:
        env = {**self._forward.literals} | {
            value: inputs[i] for value, i in zip(self._forward.inputs, self._positions)
        }
        earlier = dict(zip(self._saved_values, saved))
        for call in successful_calls(self._forward.nodes):
            evaluator.run([call], env, Mode(grad=True))
            for value in earlier.keys() & set(call.outputs):
                overwrite(env[value].data, earlier[value].data)
        torch.autograd.graph.increment_version([env[self._saved_values[i]] for i in changed])
        result: Tensor = evaluator.substitute(self._outputs[self._result], env)
        return result


def _empty_like(value: Value) -> Tensor:
    return torch.empty_strided(
        value.shape, value.strides or (), dtype=value.dtype, device=value.device
    )
