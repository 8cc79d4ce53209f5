"""Builds a node for each call that the function mode sees, around the ops that the dispatch mode sees."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphtap import _C
from graphtap.errors import GraphtapWarning
from graphtap.graph import Graph, Node, Value, Varies
from graphtap.graph.ir import Kind, Mark
from graphtap.graph.modes import current_mode
from graphtap.graph.signatures import short_name
from graphtap.graph.targets import expect
from graphtap.graph.trees import map_tree
from graphtap.recorder import ops
from graphtap.recorder.scopes import Scopes
from graphtap.recorder.tracker import Entry, Tracker

MAX_NODES = 2_000_000

_LITERALS = {int, float, bool, complex, str, torch.dtype, torch.device, torch.layout}


class Observer:
    """Hears of what is recorded, with the real objects at hand. Nothing that it does is recorded."""

    follows = False  # whether it can tell what the program does with a number

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A call is about to be recorded."""

    def outside(self, tensor: Tensor) -> None:
        """The program uses a tensor that no recorded call made."""

    def recorded(self, node: Node, result: Any) -> None:
        """A node is complete."""

    def returned(self, path: str, result: Any) -> None:
        """A module's call is complete."""

    def answered(self, target: Any) -> None:
        """A call was accounted for, with or without a node."""

    def follow(self, value: Value, target: Any) -> Any:
        """A number is about to reach the program. Return what it gets instead, or None to have it checked."""

    def differentiating(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The program is about to run the autograd engine."""

    def differentiated(self) -> None:
        """It has."""

    def unexplained(self, cause: str) -> None:
        """Something happened that the graph does not capture."""


@dataclass(slots=True)
class Open:
    """A call that has begun."""

    node: Node
    inner: list[Node] = field(default_factory=list)
    rebound: list[tuple[Entry, Tensor]] = field(default_factory=list)  # as they were before ops wrote them
    writes: dict[Value, None] = field(default_factory=dict)
    reads_data: bool = False


class Recorder:
    def __init__(self, graph: Graph, *, values: bool = False, observer: Observer | None = None) -> None:
        self.graph = graph
        self.observer = observer or Observer()
        self.scopes = Scopes()
        self.tracker = Tracker(values)
        self.followed: dict[int, Value] = {}  # numbers and other objects that are values, by id; the observer's
        self.open: list[Open] = []  # Functions, then at most one call
        self.error: Exception | None = None
        self.stopped = False
        self.has_escaped = False
        self.forwards: dict[int, Node] = {}  # by the sequence number of their autograd nodes
        self._sequence = torch.autograd._get_sequence_nr()

    def stop(self, error: Exception | None = None) -> None:
        self.stopped, self.graph.complete, self.error = True, False, self.error or error

    # Values

    def leaf(self, kind: Kind, name: str) -> Node:
        node = Node(self.scopes.unique(name), kind, phase=self.scopes.phase, mode=self.graph.mode)
        self.graph.nodes.append(node)
        return node

    def declare(self, thing: Any, kind: Kind, name: str) -> Value:
        """A value that comes from outside: a tensor, or an object that the observer follows."""
        node = self.leaf(kind, name)
        if isinstance(thing, Tensor):
            value = self.tracker.define(thing, node)
            self.tracker.measure(thing)
        else:
            value = Value(node, sample=thing, varies=Varies.WITH_INPUTS)
        node.result, node.outputs = value, (value,)
        return value

    def entry(self, tensor: Tensor) -> Entry:
        entry = self.tracker.entry(tensor)
        if entry is None:
            self.observer.outside(tensor)
            entry = self.tracker.entry(tensor) or self._adopt(tensor)
        return entry

    def _adopt(self, tensor: Tensor) -> Entry:
        name = self.scopes.state_name(tensor)
        kind: Kind = "parameter" if name or isinstance(tensor, nn.Parameter) else "constant"
        value = self.declare(tensor, kind, name or self.scopes.prefix + kind)
        node = value.node
        node.scope, node.source = self.scopes.current, self.scopes.source()
        if value.base and value.base.node.target is not None:  # a view made unseen, as by nn.Parameter(x)
            node.kind, node.target, node.marks = "op", torch.as_strided, frozenset(["opaque"])
            node.args = value.base, value.shape, value.strides, tensor.storage_offset()
            self._note_use(value.base)
        else:
            self.graph.tensors[value] = tensor
            if self.has_escaped and kind == "constant":
                node.marks = frozenset(["escape"])
        return self.entry(tensor)

    def literal(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that torch made, unseen, from Python data. It is a constant inside the open call."""
        with torch._C._DisableTorchDispatch():
            copy = tensor.clone()
        if self.open:
            node = Node("literal", "constant")
            self.open[-1].inner.append(node)
            node.result = self.tracker.define(copy, self.open[0].node)
            node.outputs = (node.result,)
        else:
            node = self.declare(copy, "constant", self.scopes.prefix + "literal").node
            node.scope, node.source = self.scopes.current, self.scopes.source()
        self.graph.tensors[node.result] = copy
        if self.has_escaped and not tensor.untyped_storage().resizable():  # it is numpy's memory
            node.marks = frozenset(["escape"])
        return copy

    def _note_use(self, value: Value) -> None:
        maker = value.node
        if value not in maker.outputs and not (self.open and maker is self.open[0].node):
            for node in (maker, *maker.walk()):
                if node.inner:
                    node.marks |= {"unpacked"}

    def operands(self, args: Any, kwargs: Any) -> tuple[Any, Any, list[Entry]]:
        """The arguments with Values in place of what the graph knows."""
        entries: list[Entry] = []

        def operand(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                entries.append(entry := self.entry(leaf))
                self._note_use(entry.value)
                return entry.value
            return self.followed.get(id(leaf)) or (leaf.copy() if type(leaf) is np.ndarray else leaf)

        return map_tree(operand, args), map_tree(operand, kwargs) if kwargs else {}, entries

    # Nodes

    def begin(self, kind: Kind, target: Any, args: Any, kwargs: Any, name: str | None = None) -> Open:
        args, kwargs, entries = self.operands(args, kwargs)
        node = Node(name or short_name(target), kind, target, args, kwargs)
        writers = [e.memory.writer for e in entries if e.memory.writer and e.memory.writer is not e.writer]
        if writers:
            top = self.open[0].node if self.open else None
            node.after = tuple(writer for writer in dict.fromkeys(writers) if writer is not top)
        self._place(node)
        self.open.append(opened := Open(node))
        return opened

    def _place(self, node: Node) -> None:
        outer = self.open[-1].node if self.open else None
        if outer and outer.kind != "function":
            node.scope, node.source, node.phase, node.mode = outer.scope, outer.source, outer.phase, outer.mode
            return
        scopes = self.scopes
        node.scope, node.source, node.phase, node.mode = scopes.current, scopes.source(), scopes.phase, current_mode()
        if node.phase == "backward" and (step := torch._C._current_autograd_node()):
            node.forward = self.forwards.get(step._sequence_nr())
            if node.forward:
                node.scope, node.source = node.forward.scope, node.forward.source

    def wrote(self, tensors: Iterable[Tensor]) -> None:
        """The innermost open call is about to write these."""
        for tensor in tensors:
            entry = self.entry(tensor)
            entry.memory.writer = self.open[0].node
            self.open[-1].writes[entry.value] = None
            self.open[-1].rebound.append((entry, tensor))

    def finish(self, result: Any, marks: Iterable[Mark] = ()) -> Node:
        """Complete the innermost open call."""
        top, opened = self.open[0].node, self.open.pop()
        node = opened.node
        node.inner = tuple(opened.inner)
        made = {value for op in node.inner for value in op.outputs}
        outputs: list[Value] = []

        def output(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            entry = self.tracker.entry(leaf)
            value = entry.value if entry and (entry.value in made or entry.value in outputs) else None
            if value is None:
                value = self.tracker.define(leaf, top)
                self.tracker.measure(leaf)
            value.requires_grad = leaf.requires_grad  # autograd has had its say only now
            outputs.append(value)
            return value

        node.result = map_tree(output, result)
        if not outputs and _is_literal(result):
            outputs.append(Value(top, sample=map_tree(lambda leaf: leaf, result)))
            node.result = outputs[0]
        node.outputs = tuple(outputs)
        node.marks = node.marks.union(marks, *(op.marks for op in node.inner)) - {"unpacked", "failed"}
        if opened.writes:
            self._settle_writes(opened, made)
        self._settle_variation(opened)
        self.attach(opened)
        self.observer.recorded(node, result)
        return node

    def _settle_writes(self, opened: Open, made: set[Value]) -> None:
        """Writes are told in terms of values that the caller can see, and those values keep their tensors."""
        node = opened.node
        visible = {value.base or value: value for value in reversed(node.inputs)}
        roots = {value: value.base or value for value in opened.writes}
        outer = [
            visible.get(root, root) if value in made else value for value, root in roots.items() if root not in made
        ]
        node.writes = tuple(dict.fromkeys(outer))
        for before, tensor in reversed(opened.rebound):
            now = self.tracker.entry(tensor)
            if now and now.value not in node.outputs and before.value not in made:
                now.value, now.writer = before.value, before.writer

    def _settle_variation(self, opened: Open) -> None:
        node = opened.node
        inputs = node.inputs
        varies = max([value.varies for value in inputs if value.is_tensor], default=Varies.NEVER)
        numbers = [value.varies for value in inputs if not value.is_tensor and value.sample is not None]
        if numbers and not _is_pointwise(node):
            varies = max(varies, *numbers)
        if opened.reads_data:
            varies = max(varies, Varies.WITH_DATA)
        if node.kind == "extension":
            varies = Varies.FREELY
        if node.kind == "function":
            varies = max([varies, *(value.varies for call in node.inner for value in call.outputs)])
        for value in node.outputs:
            is_odd = value.is_tensor and value.strides is None
            value.varies = max(varies, Varies.WITH_DATA) if is_odd else varies

    def attach(self, opened: Open) -> None:
        """Put a call that has ended in its place."""
        node = opened.node
        if self.open:
            outer = self.open[-1]
            outer.inner.append(node)
            outer.reads_data |= opened.reads_data
            if opened.writes:
                outer.writes |= opened.writes
                outer.rebound += opened.rebound
            return
        stem = f"{node.forward.name}.{node.name}" if node.forward else node.name
        is_forward = node.phase == "forward"
        node.name = self.scopes.name_node(stem) if is_forward else self.scopes.unique(f"{node.phase}.{stem}")
        self.graph.nodes.append(node)
        if node.mode.grad or node.kind == "function":
            first, self._sequence = self._sequence, torch.autograd._get_sequence_nr()
            self.forwards.update(dict.fromkeys(range(first, self._sequence), node))
        if len(self.graph.nodes) >= MAX_NODES:
            self.stop()
            warnings.warn(f"graphtap stopped recording at its limit of {MAX_NODES:,} nodes", GraphtapWarning, 2)

    def abort(self, opened: Open) -> None:
        """The call raised."""
        del self.open[self.open.index(opened) :]
        opened.node.inner, opened.node.marks = tuple(opened.inner), frozenset(["failed"])
        for before, tensor in reversed(opened.rebound):
            if now := self.tracker.entry(tensor):
                now.value = before.value
        self.attach(opened)
        self.observer.recorded(opened.node, _C.MISSING)

    # Numbers

    def compute(
        self, target: Callable[..., Any], args: tuple[Any, ...], result: Any, varies: Varies | None = None
    ) -> Any:
        """Record a call that gives plain values. A tuple of sizes has a Value for each."""
        opened = self.begin("op", target, args, {})
        node, top = opened.node, self.open[0].node
        self.open.pop()
        if varies is None:
            varies = max([value.varies for value in node.inputs], default=Varies.NEVER)
        if type(result) is torch.Size:
            node.result = node.outputs = tuple(Value(top, sample=size, varies=varies) for size in result)
        else:
            node.result = Value(top, sample=result, varies=varies)
            node.outputs = (node.result,)
        self.attach(opened)
        self.observer.recorded(node, result)
        return node.result

    def check(self, value: Value) -> None:
        """The rest of the graph holds only if `value` comes out as it did."""
        opened = self.begin("check", expect, (value, value.sample), {}, name="check")
        self.open.pop()
        self.attach(opened)
        self.observer.recorded(opened.node, None)


def _is_literal(result: Any) -> bool:
    return type(result) in _LITERALS or (isinstance(result, (list, tuple)) and all(map(_is_literal, result)))


def _is_pointwise(node: Node) -> bool:
    """Then the numbers among its arguments say nothing about shapes."""
    inner = [op.target for op in node.inner] or [node.target]
    return all(isinstance(op, torch._ops.OpOverload) and ops.describe(op).is_pointwise for op in inner)
