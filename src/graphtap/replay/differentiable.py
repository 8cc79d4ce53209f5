"""A stage whose result needs gradients: one autograd node, with a backend's forward and a backend's
backward.

It is used only where a single differentiable tensor leaves the stage, so that no program can ask
about one inside. A stage with more is first cut into pieces that have one each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from graphtap import _C
from graphtap.graph.modes import current_mode, switched
from graphtap.lowering import Segment
from graphtap.monitor.state import settings
from graphtap.monitor.tensors.leaf_hooks import count_hooked
from graphtap.runtime.timesheet import Activity
from graphtap.signals import reraise_interrupt

_Change = Callable[[Tensor], Tensor]
_alias = torch.ops.aten._unsafe_view.default


class Derivative(Protocol):
    """The backward of one call of a stage."""

    @property
    def reached(self) -> Sequence[int]:
        """The positions of the inputs that get a gradient."""

    @property
    def exposed(self) -> Sequence[int]:
        """The positions of the saved tensors that a caller can write."""

    def gradients(self, saved: Sequence[Tensor], tangent: Tensor) -> Sequence[Tensor] | None:
        """None if there is no plan yet. The tangent is contiguous."""

    def with_saved_values(
        self, inputs: list[Any], saved: Sequence[Tensor], changed: list[int]
    ) -> Tensor:
        """The result, with the history that it would have in eager, though the inputs no longer
        hold what they did.

        Gradients depend only on what was saved, so each such value is put back as soon as it is
        made. Those that the caller has changed are then marked so, and autograd raises if it needs
        one.
        """


class Forward(NamedTuple):
    outputs: list[Any]
    saved: list[Tensor]
    derivative: Derivative


class Differentiable:
    """Like any plan, it gives None for inputs that `forward` does not hold for."""

    def __init__(
        self,
        segment: Segment,
        calls: Callable[..., tuple[Any, ...]],
        written: list[int],
        forward: Callable[[Sequence[Any]], Forward | None],
    ) -> None:
        self._calls, self._written, self._forward = calls, written, forward
        self._mode, self._result = segment.mode, result_position(segment)
        self._is_random = draws(segment)
        self._differentiable = [i for i, value in enumerate(segment.inputs) if value.requires_grad]

    def __call__(self, *inputs: Any) -> tuple[Any, ...] | None:
        # One node gives all gradients at once, so hooks would not run in eager's order.
        if count_hooked(inputs[position] for position in self._differentiable) > 1:
            _C.spend_time_on(Activity.AUTOGRAD)
            return self._calls(*inputs)
        kept = list(inputs)
        for position in self._written:
            kept[position] = inputs[position].clone()
        random_state = torch.get_rng_state() if self._is_random else None
        with torch.no_grad():
            forward = self._forward(inputs)
        if forward is None:
            return None
        outputs, reached = forward.outputs, forward.derivative.reached
        run = _Run(self, kept, forward, random_state)
        # A later write in place gives a tensor another history, and leaves this alias the one that
        # it has now.
        run.histories = {
            i: _alias(inputs[i], inputs[i].shape) for i in reached if not inputs[i].is_leaf
        }
        run.keep_result(outputs[self._result])
        outputs[self._result] = _Replay.apply(run, *[inputs[i] for i in reached])  # type: ignore[no-untyped-call]
        return tuple(outputs)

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
        derivative, changed, written = run.derivative, run.changed_since(), self._written
        create_graph = torch.is_grad_enabled()
        with torch.random.fork_rng([], enabled=self._is_random), torch.enable_grad():
            if run.random_state is not None:
                torch.set_rng_state(run.random_state)
            given = with_tensors(run.inputs, written, Tensor.detach, Tensor.detach)
            for i in derivative.reached:
                given[i] = run.histories.get(i, run.inputs[i])
            is_stale = bool(changed) or run.versions != _versions(run.inputs)
            if not is_stale:
                # Views, so that an input that was computed from another does not pass its gradient
                # on twice.
                inputs = with_tensors(given, written, lambda item: item.view_as(item), Tensor.clone)
                with switched(current_mode(), self._mode):
                    result = self._calls(*inputs)[self._result]
                is_stale = run.differs_from(result)  # a write through `.data` moves no version
            if is_stale:
                if run.random_state is not None:
                    torch.set_rng_state(run.random_state)
                inputs = with_tensors(given, written, Tensor.clone, Tensor.clone)
                result = derivative.with_saved_values(inputs, run.saved, changed)
        targets = [inputs[i] for i, is_wanted in zip(derivative.reached, wanted) if is_wanted]
        gradients = iter(torch.autograd.grad(result, targets, tangent, create_graph=create_graph))
        return [next(gradients) if is_wanted else None for is_wanted in wanted]


def result_position(segment: Segment) -> int:
    return next(i for i, value in enumerate(segment.outputs) if value.requires_grad)


def draws(segment: Segment) -> bool:
    return any("random" in node.marks for node in segment.nodes)


def with_tensors(
    inputs: Sequence[Any], written: list[int], if_read: _Change, if_written: _Change
) -> list[Any]:
    return [
        (if_written if i in written else if_read)(item) if isinstance(item, Tensor) else item
        for i, item in enumerate(inputs)
    ]


def _versions(inputs: Sequence[object]) -> list[int]:
    return [
        item._version for item in inputs if isinstance(item, Tensor) and not item.is_inference()
    ]


class _Run:
    """One call of the stage."""

    def __init__(
        self,
        stage: Differentiable,
        inputs: list[Any],
        forward: Forward,
        random_state: Tensor | None,
    ) -> None:
        self.stage, self.inputs, self.random_state = stage, inputs, random_state
        self.saved, self.derivative = forward.saved, forward.derivative
        self.versions = _versions(inputs)
        self.histories: dict[int, Tensor] = {}
        self._saved_versions = self._exposed_versions()
        self.result: Tensor | None = None  # with no history, which would make a cycle
        self._result_version = 0

    def keep_result(self, result: Tensor) -> None:
        self.result, self._result_version = result, result._version

    def differs_from(self, again: Tensor) -> bool:
        """Whether the calls now give another result than they did, by more than rounding."""
        result = self.result
        if result is None or result._version != self._result_version or not result.numel():
            return False
        with torch.no_grad(), torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
            tolerance = torch.finfo(result.dtype).eps ** 0.75 * result.abs().max()
            return bool((again - result).abs().max() > tolerance)

    def _exposed_versions(self) -> dict[int, int]:
        saved = self.saved
        return {
            i: saved[i]._version for i in self.derivative.exposed if not saved[i].is_inference()
        }

    def changed_since(self) -> list[int]:
        return [i for i, now in self._exposed_versions().items() if now != self._saved_versions[i]]


class _Replay(torch.autograd.Function):
    @staticmethod
    def _replay(ctx: Any, run: _Run, *_: Tensor) -> Tensor:
        ctx.run = run
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*run.saved)
        assert run.result is not None
        return run.result.detach()

    forward = _replay  # in a profile, a frame called "forward" means that the user's Python ran

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Tensor | None, ...]:
        run = ctx.run
        saved = _unpacked(ctx) if run.inputs else ctx.saved_tensors
        gradients: Sequence[Tensor | None] | None = None
        if tangent is None:
            gradients = [None] * len(ctx.next_functions)
        elif saved is not None and _can_use_plan(tangent):
            plain = tangent.resolve_conj().resolve_neg().contiguous()
            activity = _C.spend_time_on(Activity.NATIVE)
            gradients = run.derivative.gradients(saved, plain)
            _C.spend_time_on(activity)
        if gradients is None:
            gradients = run.stage.through_autograd(
                run, tangent, [_is_wanted(node) for node, _ in ctx.next_functions]
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            run.inputs, run.saved, run.histories, run.result = [], [], {}, None
        return None, *gradients


def _can_use_plan(tangent: Tensor) -> bool:
    if torch.is_grad_enabled() or type(tangent) is not Tensor or settings.interference():
        return False
    is_plain = tangent.layout is torch.strided and torch._C._has_storage(tangent)
    return is_plain and bool(tangent.data_ptr())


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
