"""What the forward of an autograd.Function keeps on its ctx.

Replay sets the same on a ctx of its own.
"""

from __future__ import annotations

from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from graphtap import _C
from graphtap.graph import Node
from graphtap.graph.trees import all_leaves, make_tuple, map_tree
from graphtap.monitor.state.attributes import Attributes
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.containers import items_of
from graphtap.monitor.state.steps import Step
from graphtap.monitor.tensors.arguments import Arguments
from graphtap.monitor.tensors.backward import Backward


class FunctionContexts:
    def __init__(
        self,
        builder: RecordingBuilder,
        attributes: Attributes,
        arguments: Arguments,
        backward: Backward,
    ) -> None:
        self._builder, self._attributes, self._arguments = builder, attributes, arguments
        self._recorder, self._backward = builder.recorder, backward
        self.steps: dict[Node, Step] = {}  # each builds the dict of one ctx's attributes
        # The ids of new lists and dicts, of which replay makes copies.
        self.kept_containers: set[int] = set()

    def finish(self, node: Node) -> None:
        state = self._attributes.contexts.pop(node, {})
        needs_autograd = node.mode.grad and any(
            value.requires_grad for value in (*node.outputs, *node.inputs)
        )
        if self._builder.strict and not needs_autograd and "failed" not in node.marks:
            state = {}
            _drop_callables(node)
        pairs = tuple(pair for pair in state.items() if pair[1] is not _C.MISSING)
        self.steps[node] = Step(dict, (self._kept(pairs),))

    def conclude(self) -> None:
        if self._backward.has_run:
            for node in self.steps:
                if "failed" not in node.marks:
                    self.steps[node] = Step(dict)
                    _drop_callables(node)

    def _kept(self, thing: Any) -> object:
        """Replay sets these from inside its own forward, so they do not count as leaving the
        Function.
        """
        kind, builder = type(thing), self._builder
        if isinstance(thing, Tensor):
            return self._recorder.entry(thing).value
        if isinstance(thing, tuple):
            return Step(make_tuple, (kind, *map(self._kept, thing)))
        if kind is slice:
            return Step(slice, tuple(map(self._kept, (thing.start, thing.stop, thing.step))))
        if kind in (list, dict) and id(thing) not in builder.tracked:
            self.kept_containers.add(id(thing))
            builder.at_end.append(partial(self._must_be_unchanged, thing, all_leaves(thing)))
            return Step(kind, (self._kept(tuple(items_of(thing))),))
        is_lasting = (
            self._arguments.is_lasting
            if kind in (FunctionType, MethodType)
            else builder.guard_identity
        )
        if id(thing) not in self._recorder.followed and not is_lasting(thing):
            self._backward.require_inside(
                f"an autograd.Function keeps a {kind.__name__} on its ctx"
            )
        return self._recorder.followed.get(id(thing), thing)

    def _must_be_unchanged(self, container: object, before: list[object]) -> None:
        if list(map(id, all_leaves(container))) != list(map(id, before)):
            self._builder.refuse(
                f"a {type(container).__name__} changes after an autograd.Function has kept it"
            )


def _drop_callables(node: Node) -> None:
    """Only its calls are replayed, so the trace need not hold a closure that it was given."""
    node.args = map_tree(lambda leaf: None if callable(leaf) else leaf, node.args)
