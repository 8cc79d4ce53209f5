"""Backward inside a program.

Its ops are replayed with no autograd, so what autograd relied on has to be guarded.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from graphtap.graph import Node, Value
from graphtap.monitor.state.attributes import Attributes
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.steps import Step
from graphtap.monitor.tensors.leaf_hooks import guard_hooks
from graphtap.monitor.tensors.node_hooks import has_node_hooks
from graphtap.recorder import ops

# For complex vectors, backward raises if the loss depends on their phase. It skips that test under
# a dispatch mode, so the test is never among the recorded ops.
_TEST_PHASES = (
    ops.aten.linalg_eig.default,
    ops.aten._linalg_eigh.default,
    ops.aten._linalg_svd.default,
)


class Backward:
    def __init__(self, builder: RecordingBuilder, attributes: Attributes) -> None:
        self._builder, self._attributes, self._recorder = builder, attributes, builder.recorder
        self.has_run = False
        self.is_required = False  # the call can be replayed only with backward's ops in its graph
        self._reached: dict[Step, Tensor] = {}  # the outside leaves
        # For each run of the engine, which may nest, the leaves that it reaches and their gradients
        # before.
        self._leaves: list[list[tuple[Tensor, Tensor | None]]] = []

    def require_inside(self, reason: str) -> None:
        """Only autograd needs what the program is doing, and a replay cannot do it.

        That is no loss if the call goes on to run backward.
        """
        if self._builder.strict and not self.is_required:
            self.is_required = True
            self._builder.refuse_at_end_unless(
                lambda: self.has_run,
                f"{reason}, and the call does not run backward itself",
                "Compile the whole step, with its backward.",
            )

    def recorded(self, node: Node) -> None:
        is_complex = any(x.requires_grad and x.dtype and x.dtype.is_complex for x in node.outputs)
        if (
            is_complex
            and self._builder.strict
            and any(op.target in _TEST_PHASES for op in node.inner)
        ):
            self._builder.refuse(f"{node.name} gives complex vectors that need gradients", "")

    def begin(self, roots: list[Tensor], outside: dict[Step, Tensor]) -> None:
        self.has_run = True
        self.guard_leaves(roots, outside)

    def guard_leaves(self, roots: list[Tensor], outside: dict[Step, Tensor]) -> None:
        self._leaves.append([])
        reached = autograd_nodes(roots)
        variables = set(map(id, leaves_among(reached)))
        for step, tensor in list(outside.items()):
            if id(tensor) in variables or tensor.grad_fn in reached:
                self._guard_leaf(step, tensor)

    def end(self) -> None:
        self.note_new_gradients()
        self._settle_scalars()

    def note_new_gradients(self) -> None:
        for tensor, before in self._leaves.pop():
            if tensor.grad is not before:
                self._attributes.set_gradient(tensor, tensor.grad)

    def defer_flags(self, outside: Iterable[Tensor]) -> None:
        """With no autograd at replay, setting `requires_grad` of an outside tensor can wait, as an
        effect.
        """
        switched = set()
        for node in self._recorder.graph.nodes if self.has_run else ():
            is_setter = node.target is setattr and node.args[1] == "requires_grad"
            if (is_setter or node.target is Tensor.requires_grad_) and node.args[
                0
            ].first.node.target is None:
                switched.add(node.args[0].first)
                node.target, node.marks = _leave_as_it_is, node.marks - {"irreversible"}
        for tensor in outside if switched else ():
            if (entry := self._recorder.tracker.entry(tensor)) and entry.value.first in switched:
                self._builder.effect(setattr, tensor, "requires_grad", tensor.requires_grad)

    def guard_accumulators(self) -> None:
        if self._reached:
            self._builder.guard(
                has_node_hooks, tuple(self._reached), False, "the hooks on autograd's nodes"
            )

    def _settle_scalars(self) -> None:
        """Backward's ops hold the scalars of forward as constants, so those are put back in, or
        specialised.
        """
        nodes = list(self._recorder.graph.nodes)
        steps: dict[Node | None, list[Node]] = {}
        for node in nodes:
            steps.setdefault(node.forward, []).append(node)
        for node in nodes:
            if "unpacked" in node.marks or (
                any(value.requires_grad for value in (*node.outputs, *node.inputs))
                and node.mode.grad
            ):
                for value in (value for call in (node, *node.walk()) for value in call.inputs):
                    is_number = not value.is_tensor and value.sample is not None
                    if (
                        is_number
                        and not _put_back(value, node, steps.get(node, []))
                        and self._builder.first_time(value)
                    ):
                        self._recorder.check(value)
                        self._builder.hints.calls_backward = True  # should it change again

    def _guard_leaf(self, step: Step, tensor: Tensor) -> None:
        builder = self._builder
        if not tensor.is_leaf:
            builder.refuse(f"backward reaches {step.path}, which has a history of its own")
        if has_node_hooks(tensor):
            builder.refuse(f"backward reaches {step.path}, whose autograd node has hooks")
        if builder.first_time(("leaf", step)):
            self._reached[step] = tensor
            guard_gradient_dtype(builder, step, tensor)
            builder.guard(getattr, (step, "is_leaf"), True, f"{step.path}.is_leaf")
            guard_hooks(builder, self._attributes, step, tensor)
        self._attributes.gradient(tensor)
        self._leaves[-1].append((tensor, tensor.grad))


def guard_gradient_dtype(builder: RecordingBuilder, step: Step, leaf: Tensor) -> None:
    if builder.first_time(("grad_dtype", step)):
        builder.guard(getattr, (step, "grad_dtype"), leaf.grad_dtype, f"{step.path}.grad_dtype")


def _leave_as_it_is(tensor: Tensor, /, *_: object, **__: object) -> Tensor:
    return tensor


def autograd_nodes(roots: list[Tensor]) -> dict[object, None]:
    """In an order that does not depend on their addresses."""
    pending: list[Any] = [
        torch.autograd.graph.get_gradient_edge(root).node for root in roots if root.requires_grad
    ]
    reached: dict[object, None] = {}
    while pending:
        if (step := pending.pop()) is not None and step not in reached:
            reached[step] = None
            pending += [following for following, _ in step.next_functions]
    return reached


def leaves_among(steps: Iterable[Any]) -> list[Tensor]:
    """The tensors whose gradients these autograd nodes accumulate."""
    return [step.variable for step in steps if hasattr(step, "variable")]


def _put_back(number: Value, forward: Node, backward: list[Node]) -> bool:
    """Where a tensor was only scaled or shifted by `number`, make backward use it too."""
    if (
        "unpacked" in forward.marks
        or len(forward.inner) != 1
        or forward.kwargs
        or len(forward.inputs) != 2
    ):
        return False
    if any(node.mode.grad for node in backward):  # a second derivative would hold it too
        return False
    op = forward.inner[0].target
    scalings = [node for node in backward if node.target is op and type(node.args[1]) is not Value]
    if (
        op in (ops.aten.mul.Tensor, ops.aten.div.Tensor)
        and type(forward.inner[0].args[1]) is not Value
    ):
        for node in scalings:
            node.args = node.args[0], number
        return any(node.target is op and node.args[1] is number for node in backward)
    return op in (ops.aten.add.Tensor, ops.aten.sub.Tensor, ops.aten.rsub.Scalar)


def has_freed_history(tensor: Tensor) -> bool:
    """Whether differentiating it would fail, because backward has freed something that was saved on
    the way.
    """
    for step in autograd_nodes([tensor]) if tensor.grad_fn else ():
        prefix = "_raw_" if hasattr(step, "_forward_cls") else "_raw"
        try:
            for name in dir(type(step)):
                if name.startswith("_raw_saved_") and not _is_behind_hook(getattr(step, name)):
                    getattr(step, name.removeprefix(prefix))
        except RuntimeError as error:
            if "a second time" in str(error):
                return True
    return False


def _is_behind_hook(saved: object) -> bool:
    """Then it is not freed, and reading it would run a checkpoint's function."""
    parts = saved if isinstance(saved, tuple) else (saved,)
    return any(getattr(part, "unpack_hook", None) for part in parts)


@functools.cache
def _history_named(name: str) -> Any:
    class Spent(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, anchor: Tensor, held: list[Tensor]) -> Tensor:
            return held[0].detach()

        @staticmethod
        def backward(*_: object) -> None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: the "
                "compiled step has run backward"
            )

    Spent._backward_cls.__name__ = name
    return Spent


def with_history(tensor: Tensor, name: str, gradient: Tensor | None = None) -> object:
    """The tensor, with the look of one whose `grad_fn` is called `name` and has been run."""
    with torch.enable_grad():
        result = _history_named(name).apply(torch.empty(0, requires_grad=True), [tensor])
    if gradient is not None:
        result.retain_grad()
        result.grad = gradient
    return result
