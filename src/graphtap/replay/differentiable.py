"""A stage whose result needs gradients: one autograd node, with a backend's forward and a backend's
backward.

Both come from recording the stage's calls once more, together with their backward. It is used only
where a single differentiable tensor leaves the stage, so that no program can ask about one inside.
A stage with more is first cut into pieces that have one each. Backward's ops hold sizes as
constants, so a node serves only the sizes and numbers that it was derived for.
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
from graphtap.monitor.state import settings
from graphtap.monitor.tensors.mutations import statistics_updated_by
from graphtap.recorder import Recorder, recording
from graphtap.replay.journal import overwrite
from graphtap.replay.options import Options
from graphtap.runtime.exclusion import exclusively
from graphtap.signals import reraise_interrupt

_Change = Callable[[Tensor], Tensor]
_alias = torch.ops.aten._unsafe_view.default


class Differentiable:
    def __init__(
        self,
        segment: Segment,
        examples: Sequence[object],
        calls: Callable[..., tuple[Any, ...]],
        written: list[int],
        options: Options,
        frozen: Collection[int],
    ) -> None:
        self._calls, self._written, self._options = calls, written, options
        self._result = next(i for i, value in enumerate(segment.outputs) if value.requires_grad)
        self._is_random = any("random" in node.marks for node in segment.nodes)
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
        self._exposed = [i for i, value in enumerate(self._saved_values) if value.root in visible]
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
        copies = self._with_tensors(examples, Tensor.detach, lambda item: item.detach().clone())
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
        self._reached = [i for i, gradient in zip(wanted, gradients) if gradient is not None]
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

    def _with_tensors(self, inputs: Sequence[Any], read: _Change, written: _Change) -> list[Any]:
        return [
            (written if i in self._written else read)(item) if isinstance(item, Tensor) else item
            for i, item in enumerate(inputs)
        ]

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        run = _Run(self, list(inputs))
        # A later write in place gives a tensor another history, and leaves this alias the one that
        # it has now.
        run.histories = {
            i: _alias(inputs[i], inputs[i].shape) for i in self._reached if not inputs[i].is_leaf
        }
        result = _Replay.apply(run, *[inputs[position] for position in self._reached])  # type: ignore[no-untyped-call]
        outputs, run.outputs = run.outputs, []
        outputs[self._result] = result
        return tuple(outputs)

    def run_forward(self, run: _Run) -> tuple[Tensor, list[Tensor]]:
        """The differentiable result, and what backward needs."""
        inputs = run.inputs
        run.inputs = (
            [item.clone() if i in self._written else item for i, item in enumerate(inputs)]
            if self._written
            else inputs
        )
        run.versions = _versions(run.inputs)
        run.random_state = torch.get_rng_state() if self._is_random else None
        assert self._forward_plan
        at_hand = [
            *inputs,
            *(self._forward_plan(*[inputs[position] for position in self._positions]) or ()),
        ]
        run.outputs = [
            at_hand[self._sources[i]] if i in self._sources else out
            for i, out in enumerate(self._outputs)
        ]
        # Batch norm's statistics move with every call, and autograd lets them.
        saved = [at_hand[i].data if i in self._statistics else at_hand[i] for i in self._saved]
        run.saved, run.saved_versions = (
            saved,
            [saved[i]._version for i in self._exposed if not saved[i].is_inference()],
        )
        return run.outputs[self._result].detach(), saved

    def backward(self, saved: Sequence[Tensor], tangent: Tensor) -> Sequence[Tensor | None] | None:
        """None if the plan cannot serve."""
        is_plain = (
            type(tangent) is Tensor
            and tangent.layout is torch.strided
            and torch._C._has_storage(tangent)
        )
        if (
            torch.is_grad_enabled()
            or not is_plain
            or settings.interference()
            or not tangent.data_ptr()
        ):
            return None
        tangent, remaining = tangent.resolve_conj().resolve_neg().contiguous(), iter(saved)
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

    def through_autograd(
        self, run: _Run, tangent: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """Make the calls again, and let autograd do it.

        That serves a second derivative, a transform, and a caller who has since written to a tensor
        in place.
        """
        if not run.inputs:
            raise RuntimeError(
                "Trying to backward through the graph a second time: its "
                "saved tensors have been freed"
            )
        create_graph, changed = torch.is_grad_enabled(), self._changed_since(run)
        with torch.random.fork_rng([], enabled=self._is_random), torch.enable_grad():
            if run.random_state is not None:
                torch.set_rng_state(run.random_state)
            given = self._with_tensors(run.inputs, Tensor.detach, Tensor.detach)
            for i in self._reached:
                given[i] = run.histories.get(i, run.inputs[i])
            if changed or run.versions != _versions(run.inputs):
                inputs = self._with_tensors(given, Tensor.clone, Tensor.clone)
                result = self._with_saved_values(inputs, run.saved, changed)
            else:
                # Views, so that an input that was computed from another does not pass its gradient
                # on twice.
                inputs = self._with_tensors(given, lambda item: item.view_as(item), Tensor.clone)
                result = self._calls(*inputs)[self._result]
        targets = [inputs[i] for i, is_wanted in zip(self._reached, wanted) if is_wanted]
        gradients = iter(torch.autograd.grad(result, targets, tangent, create_graph=create_graph))
        return [next(gradients) if is_wanted else None for is_wanted in wanted]

    def _changed_since(self, run: _Run) -> list[Value]:
        exposed = [i for i in self._exposed if not run.saved[i].is_inference()]
        return [
            self._saved_values[i]
            for i, old in zip(exposed, run.saved_versions)
            if run.saved[i]._version != old
        ]

    def _with_saved_values(
        self, inputs: list[Any], saved: list[Tensor], changed: list[Value]
    ) -> Tensor:
        """The result, with the history that it would have in eager, though the inputs no longer
        hold what they did.

        Gradients depend only on what was saved, so each such value is put back as soon as it is
        made. Those that the caller has changed are then marked so, and autograd raises if it needs
        one.
        """
        env = {**self._forward.literals} | {
            value: inputs[i] for value, i in zip(self._forward.inputs, self._positions)
        }
        earlier = dict(zip(self._saved_values, saved))
        for call in successful_calls(self._forward.nodes):
            evaluator.run([call], env, Mode(grad=True))
            for value in earlier.keys() & set(call.outputs):
                overwrite(env[value].data, earlier[value].data)
        torch.autograd.graph.increment_version([env[value] for value in changed])
        result: Tensor = evaluator.substitute(self._outputs[self._result], env)
        return result


def _empty_like(value: Value) -> Tensor:
    return torch.empty_strided(
        value.shape, value.strides or (), dtype=value.dtype, device=value.device
    )


def _versions(inputs: list[Any]) -> list[int]:
    return [
        item._version for item in inputs if isinstance(item, Tensor) and not item.is_inference()
    ]


class _Run:
    """One call of the stage."""

    __slots__ = (
        "histories",
        "inputs",
        "outputs",
        "random_state",
        "saved",
        "saved_versions",
        "stage",
        "versions",
    )
    histories: dict[int, Tensor]
    saved: list[Tensor]
    saved_versions: list[int]
    outputs: list[Any]
    versions: list[int]
    random_state: Tensor | None

    def __init__(self, stage: Differentiable, inputs: list[Any]) -> None:
        self.stage, self.inputs = stage, inputs


class _Replay(torch.autograd.Function):
    @staticmethod
    def _replay(ctx: Any, run: _Run, *_: Tensor) -> Tensor:
        result, saved = run.stage.run_forward(run)
        ctx.run = run
        ctx.save_for_backward(*saved)
        return result

    forward = _replay  # in a profile, a frame called "forward" means that the user's Python ran

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.run
        saved = _unpacked(ctx) if run.inputs else ctx.saved_tensors
        gradients = None if saved is None else run.stage.backward(saved, tangent)
        if gradients is None:
            gradients = run.stage.through_autograd(
                run, tangent, [_is_wanted(node) for node, _ in ctx.next_functions]
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            run.inputs, run.saved, run.histories = [], [], {}
        return None, *gradients


def _unpacked(ctx: Any) -> Sequence[Tensor] | None:
    """None if one of them was changed in place.

    The gradients that are wanted may not depend on that one.
    """
    try:
        saved: Sequence[Tensor] = ctx.saved_tensors
    except RuntimeError as error:
        reraise_interrupt(error)
        return None
    return saved


def _is_wanted(node: torch.autograd.graph.Node) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # which is its answer for a leaf that torch.autograd.grad was asked about
        return True
