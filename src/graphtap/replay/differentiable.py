"""A stage whose result needs gradients: one autograd node, with a backend's forward and a backend's backward.

Both come from recording the stage's calls once more, together with their backward. It is used only
where a single differentiable tensor leaves the stage, so that no program can ask about one inside.
A stage with more is first cut into pieces that have one each. Backward's ops hold sizes as constants,
so a node serves only the sizes and numbers that it was derived for.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graphtap.backends.exclusion import exclusively
from graphtap.backends.segments import compile_segment
from graphtap.graph import Graph, Mode, Node, Value
from graphtap.lowering import LoweringError, Segment, can_lower
from graphtap.monitor import settings
from graphtap.monitor.tensors import history_changed_by
from graphtap.recorder import Recorder, recording
from graphtap.replay.options import Options

_Calls = Callable[..., tuple[Any, ...]]
_Change = Callable[[Tensor], Tensor]
_NUMBERS = (int, float, bool, torch.Size)
_FEWEST_CALLS = 8  # a piece with fewer saves less than its autograd node costs


def is_eligible(segment: Segment) -> bool:
    results = [value for value in segment.outputs if value.requires_grad]
    given = {value.root for value in segment.inputs}
    if len(results) != 1 or results[0].root in given or segment.mode.autocast:
        return False
    leaving = given | {value.root for value in segment.outputs if not value.requires_grad}
    changes_history = any(value.root in leaving for node in segment.nodes for value in history_changed_by(node))
    is_plain = all(value.is_tensor or type(value.sample) in _NUMBERS for value in segment.inputs)
    is_reproducible = all(
        v.device.type == "cpu" for n in segment.nodes if "random" in n.marks for v in n.outputs if v.device
    )
    return is_plain and is_reproducible and not changes_history and all(n.kind != "function" for n in segment.nodes)


def hidden_writes(nodes: Sequence[Node]) -> set[Node]:
    """The calls that change a differentiable tensor behind autograd's back, and the reads of `.data` that they use."""
    differentiable, found = set[Value](), set[Node]()
    for node in nodes:
        if any(value.root in differentiable for value in node.writes) and not history_changed_by(node):
            found.add(node)
        differentiable.update(value.root for value in node.outputs if value.requires_grad)
        differentiable.update(value.root for value in history_changed_by(node))
    written = {value.root for node in found for value in node.writes}
    return found | {n for n in nodes if n.target is getattr and n.args[1] == "data" and n.args[0].root in written}


def cut(nodes: list[Node], needed: Collection[Value]) -> Iterator[list[Node]]:
    """The nodes, in the longest runs that one differentiable tensor leaves, and what lies between those."""
    last_use = {value.first: index for index, node in enumerate(nodes) for value in node.inputs}
    last_use |= {value: len(nodes) for node in nodes for value in node.outputs if value in needed}
    done = start = 0
    while start < len(nodes):
        end, looked = _longest_run(nodes, start, last_use)
        if end - start < _FEWEST_CALLS and (start, end) != (0, len(nodes)):
            start += 1 + (looked - start) // 16  # so that the search stays about linear
            continue
        yield from filter(None, [nodes[done:start], nodes[start:end]])
        done = start = end
    yield from filter(None, [nodes[done:]])


def _longest_run(nodes: list[Node], start: int, last_use: dict[Value, int]) -> tuple[int, int]:
    """Where the run from `start` ends, and how far the search went."""
    end, made, leaving, lasting = start, set[Value](), set[Value](), 0
    for index in range(start, len(nodes)):
        node = nodes[index]
        if lasting > 1 or any(value.root not in made for value in history_changed_by(node)):
            return end, index
        made.update(node.outputs)
        # An input that is only handed back was not made here, and does not leave from here.
        fresh = {value.first for value in node.outputs if value.requires_grad and value.first in made} - leaving
        lasting += sum(last_use.get(value) == len(nodes) for value in fresh)
        leaving = {value for value in leaving | fresh if last_use.get(value, index) > index}
        if len(leaving) == 1:
            end = index + 1
    return end, len(nodes)


class Differentiable:
    def __init__(
        self,
        segment: Segment,
        examples: Sequence[Any],
        calls: _Calls,
        written: list[int],
        options: Options,
        frozen: Collection[int],
    ) -> None:
        self._calls, self._written, self._options = calls, written, options
        self._result = next(i for i, value in enumerate(segment.outputs) if value.requires_grad)
        self._is_random = any("random" in node.marks for node in segment.nodes)
        self._backward_plan: Callable[..., Any] | None = None
        inputs = self._derive(examples)
        self._positions = [inputs.index(value) for value in self._forward.inputs]
        fixed = [index for index, position in enumerate(self._positions) if position in frozen]
        shown = [examples[position] for position in self._positions]
        self._forward_plan = compile_segment(self._forward, shown, options.backend, frozen=fixed)
        at_hand = [*inputs, *self._forward.outputs]
        self._saved = [at_hand.index(value) for value in self._backward.inputs if value is not self._tangent]
        self._sources = {i: at_hand.index(value) for i, value in enumerate(self._outputs) if type(value) is Value}

    def _derive(self, examples: Sequence[Any]) -> list[Value | None]:
        copies = self._with_tensors(examples, Tensor.detach, lambda item: item.detach().clone())
        wanted = [i for i, item in enumerate(examples) if isinstance(item, Tensor) and item.requires_grad]
        recorder = Recorder(graph := Graph())
        inputs = [
            recorder.declare(copy.requires_grad_(i in wanted), "input", "input") if isinstance(copy, Tensor) else None
            for i, copy in enumerate(copies)
        ]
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
                    gradients = torch.autograd.grad(outputs[self._result], given, tangent, allow_unused=True)
            except RuntimeError as error:  # as it would in eager, if the program ever asked for it
                raise LoweringError(f"their backward fails with {error!r:.120}") from None
        self._reached = [i for i, gradient in zip(wanted, gradients) if gradient is not None]
        self._outputs = recorder.operands(list(outputs))
        self._gradients = recorder.operands([gradient for gradient in gradients if gradient is not None])
        tensors = [value for value in self._outputs if type(value) is Value]
        before, after = (
            [n for n in part if n.target is not None] for part in (graph.nodes[:middle], graph.nodes[middle:])
        )
        if recorder.stopped or not all(can_lower(node) and node.kind == "op" for node in (*before, *after)):
            raise LoweringError("their backward holds ops that a backend cannot take")
        self._backward = Segment.of(after, set(self._gradients), Mode(), graph.tensors)
        self._forward = Segment.of(before, {*tensors, *self._backward.inputs}, Mode(), graph.tensors)
        if not set(self._forward.inputs) <= set(inputs):
            raise LoweringError("they use a tensor that is not among their inputs")
        moved = {value.root for node in before for op in node.walk() if "batch_norm" in op.name for value in op.writes}
        self._statistics = [i for i in self._written if inputs[i] in moved]
        uneven = {inputs[i] for i in self._written if copies[i]._version != 1} - moved
        if any(value.root in uneven for value in self._backward.inputs):  # its version is put right only after us
            raise LoweringError("their backward needs an input that they write more than once")
        return inputs

    def _with_tensors(self, inputs: Sequence[Any], read: _Change, written: _Change) -> list[Any]:
        return [
            (written if i in self._written else read)(item) if isinstance(item, Tensor) else item
            for i, item in enumerate(inputs)
        ]

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        run = _Run(self, list(inputs))
        result = _Replay.apply(run, *[inputs[position] for position in self._reached])  # type: ignore[no-untyped-call]
        outputs, run.outputs = run.outputs, []
        outputs[self._result] = result
        return tuple(outputs)

    def run_forward(self, run: _Run) -> tuple[Tensor, list[Tensor]]:
        """The differentiable result, and what backward needs."""
        inputs = run.inputs
        run.inputs = (
            [item.clone() if i in self._written else item for i, item in enumerate(inputs)] if self._written else inputs
        )
        run.versions = _versions(run.inputs)
        run.random_state = torch.get_rng_state() if self._is_random else None
        at_hand = [*inputs, *(self._forward_plan(*[inputs[position] for position in self._positions]) or ())]
        run.outputs = [at_hand[self._sources[i]] if i in self._sources else out for i, out in enumerate(self._outputs)]
        # Batch norm's statistics move with every call, and autograd lets them.
        saved = [at_hand[i].data if i in self._statistics else at_hand[i] for i in self._saved]
        return run.outputs[self._result].detach(), saved

    def backward(self, run: _Run, saved: Sequence[Tensor], tangent: Tensor) -> Sequence[Tensor | None]:
        is_plain = type(tangent) is Tensor and tangent.layout is torch.strided and torch._C._has_storage(tangent)
        if torch.is_grad_enabled() or not is_plain or settings.interference() or not tangent.data_ptr():
            return self._through_autograd(run, tangent)
        tangent, remaining = tangent.resolve_conj().resolve_neg().contiguous(), iter(saved)
        if tangent.stride() != self._tangent.strides:  # which a dimension of size 1 leaves open
            tangent = tangent.as_strided(tangent.shape, self._tangent.strides or ())
        inputs = [tangent if value is self._tangent else next(remaining) for value in self._backward.inputs]
        if self._backward_plan is None:
            with exclusively():
                self._backward_plan = self._backward_plan or self._compile_backward(inputs)
        found = dict(zip(self._backward.outputs, self._backward_plan(*inputs)))
        return [found.get(value, tangent) for value in self._gradients]

    def _compile_backward(self, inputs: list[Tensor]) -> Callable[..., Any]:
        try:
            return compile_segment(self._backward, inputs, self._options.backend)
        except LoweringError:
            return compile_segment(self._backward, inputs, "reference")

    def _through_autograd(self, run: _Run, tangent: Tensor) -> Sequence[Tensor | None]:
        """For a second derivative, or under a transform: make the calls again, and let autograd do it."""
        if not run.inputs or run.versions != _versions(run.inputs):
            raise RuntimeError(
                "a tensor needed for gradient computation has been freed, or modified by an inplace operation"
            )
        create_graph = torch.is_grad_enabled()
        with torch.random.fork_rng([], enabled=self._is_random), torch.enable_grad():
            if run.random_state is not None:
                torch.set_rng_state(run.random_state)
            # Views, so that an input that was computed from another does not pass its gradient on twice.
            inputs = self._with_tensors(run.inputs, lambda item: item.view_as(item), Tensor.clone)
            result = self._calls(*inputs)[self._result]
        return torch.autograd.grad(result, [inputs[i] for i in self._reached], tangent, create_graph=create_graph)


def _versions(inputs: list[Any]) -> list[int]:
    return [item._version for item in inputs if isinstance(item, Tensor) and not item.is_inference()]


class _Run:
    """One call of the stage."""

    __slots__ = ("inputs", "outputs", "random_state", "stage", "versions")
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
    def backward(ctx: Any, tangent: Tensor) -> Any:
        gradients = ctx.run.stage.backward(ctx.run, ctx.saved_tensors, tangent)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.run.inputs = []
        return None, *gradients
