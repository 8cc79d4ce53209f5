"""Backward as one call, which a replay makes through autograd.

Backward's own ops hold sizes and numbers as constants, and leave out hooks that are written in C++.
Where that matters, the forward's stages leave autograd nodes with compiled backwards, and the
replay runs autograd's engine over those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphtap import _C
from graphtap.errors import CheckFailedError
from graphtap.graph import Node
from graphtap.graph.ir import Mark
from graphtap.graph.trees import leaves
from graphtap.monitor.state.builder import RecordingBuilder, WarmingUpError
from graphtap.monitor.state.steps import Step
from graphtap.monitor.tensors.backward import Backward, autograd_nodes, leaves_among
from graphtap.monitor.tensors.leaf_hooks import has_hooks
from graphtap.monitor.tensors.reducers import has_reducer
from graphtap.recorder.recorder import Open

Gradients = Sequence[Tensor | None]
_Keywords = dict[str, object]


@dataclass(eq=False)
class RunBackward:
    """The call's target. It gives each leaf's new `.grad`, or None where that is the old object.

    A leaf from before the call gets its `.grad` later, as an effect.
    """

    function: Callable[..., object]
    is_outside: list[bool]
    layouts: list[torch.layout | None]  # of the results, when recorded
    __name__ = "backward"

    def __call__(
        self, variables: Sequence[Tensor], before: Gradients, args: tuple[object], kwargs: _Keywords
    ) -> Gradients:
        as_found = [leaf.grad for leaf in variables]
        try:
            for leaf, gradient in zip(variables, before):
                leaf.grad = gradient
            self.function(*args, **kwargs)
            gradients = _new_gradients(variables, before)
        finally:
            for leaf, gradient, is_outside in zip(variables, as_found, self.is_outside):
                if is_outside:
                    leaf.grad = gradient
        if _layouts(gradients) != self.layouts:
            raise CheckFailedError("backward reached other tensors than when it was recorded")
        return gradients


def runs_autograd(node: Node) -> bool:
    """It reads whatever was saved for it, so no call may move across it."""
    return type(node.target) is RunBackward or node.target is torch.autograd.grad


class BackwardCalls:
    def __init__(self, builder: RecordingBuilder, backward: Backward) -> None:
        self._builder, self._backward, self._recorder = builder, backward, builder.recorder
        self.has_run = False
        self.reduces_gradients = False  # backward runs collectives
        self.saw_parallel_forward = False  # which itself tells whether it will
        self._was_declined = False

    def look_for_reducer(self, roots: list[Tensor], outside: dict[Step, Tensor]) -> None:
        """A forward from before the call may have told it to reduce what this backward gives."""
        if not self._builder.strict or self.reduces_gradients or self.saw_parallel_forward:
            return
        reached = set(map(id, leaves_among(autograd_nodes(roots))))
        steps = tuple(step for step, tensor in outside.items() if id(tensor) in reached)
        self.reduces_gradients = has_reducer(*(outside[step] for step in steps))
        path = "whether DistributedDataParallel reduces the gradients"
        self._builder.guard(has_reducer, steps, self.reduces_gradients, path)

    def is_wanted(
        self, roots: list[Tensor], kwargs: _Keywords, outside: dict[Step, Tensor]
    ) -> bool:
        """Whether this run of the engine is to be one call. All of a program's are, or none."""
        builder, hints = self._builder, self._builder.hints
        if not builder.strict or self._recorder.open:
            return False
        is_needed = self.reduces_gradients or self.has_run
        if not is_needed and (hints.fixed_sizes or self._was_declined):
            return False
        if not (is_needed or hints.calls_backward or self._sizes_vary()):
            self._was_declined = bool(kwargs.get("create_graph"))
            return False
        if obstacle := self._obstacle(roots, kwargs, outside):
            if self.reduces_gradients:
                builder.refuse(f"backward reduces gradients, and {obstacle}", remedy="")
            if self.has_run:
                self.give_up()
            self._was_declined = True
            return False
        hints.calls_backward = self.has_run = True
        if self._backward.has_run:
            raise WarmingUpError
        return True

    def give_up(self) -> None:
        """The next recording follows backward op by op."""
        if not self._builder.hints.fixed_sizes:
            self._builder.hints.fixed_sizes = True
            raise WarmingUpError
        self._builder.refuse("backward runs Python code, and cannot be followed op by op here")

    def _sizes_vary(self) -> bool:
        nodes = (node for node in self._recorder.graph.nodes if node.mode.grad)
        return any(
            value.is_tensor and value.varies
            for node in nodes
            if any(output.requires_grad for output in node.outputs)
            for value in (*node.inputs, *node.outputs)
        )

    def _obstacle(
        self, roots: list[Tensor], kwargs: _Keywords, outside: dict[Step, Tensor]
    ) -> str | None:
        """Python that autograd calls would not see the effects that a replay still holds back."""
        reached = autograd_nodes(roots)
        targets = {id(node.target) for node in self._recorder.graph.nodes}
        if kwargs.get("create_graph") or id(Tensor.retain_grad) in targets:
            return "keeps more than the gradients of leaves"
        if any(tensor.grad_fn in reached for tensor in outside.values()):
            return "reaches a tensor that has a history of its own"
        is_python = any(hasattr(step, "_forward_cls") for step in reached)
        if is_python or self._backward.is_required or any(map(has_hooks, leaves_among(reached))):
            return "runs a hook, a checkpoint or an autograd.Function"
        if id(Tensor.requires_grad_) in targets and not self.reduces_gradients:
            is_switched = any("irreversible" in node.marks for node in self._recorder.graph.nodes)
            return "comes after a weight was frozen or thawed" if is_switched else None
        return None

    def begin(
        self, function: Callable[..., object], args: tuple[Any, ...], kwargs: _Keywords
    ) -> Callable[[], None]:
        """Returns what is to be called once the real backward has run."""
        recorder, tracked = self._recorder, self._builder.tracked
        variables = leaves_among(autograd_nodes(leaves(args[:1] or kwargs, Tensor)))
        before = [leaf.grad for leaf in variables]
        target = RunBackward(function, [id(leaf) in tracked for leaf in variables], [])
        opened = recorder.begin("op", target, (variables, before, args, kwargs), {}, "backward")
        opened.node.mode = opened.node.mode._replace(grad=False)
        recorder.wrote(leaves(before, Tensor))
        return lambda: self._finish(opened, variables, before)

    def _finish(self, opened: Open, variables: list[Tensor], before: Gradients) -> None:
        if _C.take_intruders():
            self.give_up()
        gradients = _new_gradients(variables, before)
        opened.node.target.layouts += _layouts(gradients)
        marks: list[Mark] = ["opaque", "irreversible"] if self.reduces_gradients else ["opaque"]
        node = self._recorder.finish(gradients, marks)
        for leaf, value, gradient in zip(node.args[0], node.result, gradients):
            if gradient is not None and value.strides is not None:
                value.varies = leaf.varies  # autograd lays it out like its leaf
        self._backward.note_new_gradients()


def _new_gradients(variables: Sequence[Tensor], before: Gradients) -> list[Tensor | None]:
    return [None if leaf.grad is old else leaf.grad for leaf, old in zip(variables, before)]


def _layouts(gradients: Gradients) -> list[torch.layout | None]:
    return [None if gradient is None else gradient.layout for gradient in gradients]
