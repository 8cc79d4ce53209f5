"""Builds a node for each call that the function mode sees, around the ops that the dispatch mode
sees.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphtap import _C
from graphtap.errors import NotReplayableError, warn_of_fallback
from graphtap.graph import Graph, Node, Value, Varies
from graphtap.graph.ir import Kind, Mark
from graphtap.graph.modes import current_mode
from graphtap.graph.op_facts import facts_of
from graphtap.graph.signatures import short_name
from graphtap.graph.subclasses import is_subclass, unflatten
from graphtap.graph.targets import expect, set_data
from graphtap.graph.trees import leaves, map_tree
from graphtap.recorder import ops
from graphtap.recorder.observer import Observer
from graphtap.recorder.scopes import Scopes
from graphtap.recorder.tracker import Entry, Tracker
from graphtap.signals import reraise_interrupt

MAX_NODES = 2_000_000

_LITERALS = {int, float, bool, complex, str, torch.dtype, torch.device, torch.layout}
_marks_of = operator.attrgetter("marks")


@dataclass(slots=True)
class Open:
    """A call that has begun."""

    node: Node
    inputs: list[Value]
    inner: list[Node]
    rebound: list[tuple[Entry, Tensor]]  # what was written, each as it was before
    reads_data: bool = False
    # It is about to raise only because autograd has all that it wants from it.
    is_cut_short: bool = False


class Recorder:
    def __init__(
        self, graph: Graph, *, values: bool = False, observer: Observer | None = None
    ) -> None:
        self.graph = graph
        self.observer = observer or Observer()
        self.scopes = Scopes()
        self.tracker = Tracker(values)
        # Numbers and other objects that are values, by id; the observer's.
        self.followed: dict[int, Value] = {}
        self.open: list[Open] = []  # Functions, then at most one call
        self.error: Exception | None = None
        self.stopped = False
        self.has_escaped = False
        self.interventions = 0  # the calls of `patch`'s and `extract`'s modules that are running
        self.has_transformed = False  # so a tensor may be one of torch.func's wrappers
        self.is_beneath_autograd = False  # in a subclass's `__torch_dispatch__`
        self.forwards: dict[int, Node] = {}  # by the sequence number of their autograd nodes
        self._writers: list[Node | None] = []  # of the memory that the latest operands are on
        self._inputs: dict[tuple[object, ...], Value] = {}  # by their place in memory
        self._names: dict[int, tuple[str, object]] = {}  # by the id of a target, which is held
        self._sequence = torch._C._autograd._get_sequence_nr()

    def stop(self, error: Exception | None = None) -> None:
        self.stopped, self.graph.complete, self.error = True, False, self.error or error
        self.observer.stopped()

    def fail(self, error: Exception) -> None:
        """Our code raised while the program ran.

        The program hears of it only if a signal handler was the cause.
        """
        # Its frames would keep the program's objects alive.
        if isinstance(error, NotReplayableError):
            error = error.with_traceback(None)
        self.stop(error)
        reraise_interrupt(error)

    # Values

    def declare(self, thing: object, kind: Kind, name: str) -> Value:
        """A value that comes from outside: a tensor, or an object that the observer follows."""
        node = Node(self.scopes.unique(name), kind, phase=self.scopes.phase, mode=self.graph.mode)
        if isinstance(thing, Tensor):
            value = self.tracker.define(thing, node)
            if kind == "input" and value.strides is not None:
                self._inputs[_position(value, thing)] = value
        else:
            value = Value(node, sample=thing, varies=Varies.WITH_INPUTS)
        node.result, node.outputs = value, (value,)
        self.graph.nodes.append(node)  # last, so that Ctrl-C leaves no half of a node
        return value

    def entry(self, tensor: Tensor) -> Entry:
        entry = self.tracker.entry(tensor)
        if entry is None:
            self.observer.outside(tensor)
            entry = self.tracker.entry(tensor) or self._adopt(tensor)
        return entry

    def _adopt(self, tensor: Tensor) -> Entry:
        name = self.scopes.state_name(tensor)
        if is_subclass(tensor) and not name:
            return self._adopt_subclass(tensor)
        kind: Kind = "parameter" if name or isinstance(tensor, nn.Parameter) else "constant"
        value = self.declare(tensor, kind, name or self.scopes.prefix + kind)
        node = value.node
        node.scope, node.source = self.scopes.current, self.scopes.source()
        # A view made unseen, as by nn.Parameter(x).
        if value.base and value.base.node.target is not None:
            node.kind, node.target, node.marks = "op", torch.as_strided, frozenset(["opaque"])
            node.args = value.base, value.shape, value.strides, tensor.storage_offset()
            self._note_use(value.base)
        elif value.base and not name and (given := self._inputs.get(_position(value, tensor))):
            # x.as_subclass(Image).
            node.kind, node.target, node.args = "op", ops.aten.alias.default, (given,)
        else:
            self.graph.tensors[value] = tensor
            if self.has_escaped and kind == "constant":
                node.marks = frozenset(["escape"])
        return self.entry(tensor)

    def _adopt_subclass(self, tensor: Any) -> Entry:
        """The graph has only its inner tensors, and now needs it whole."""
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        self.fix_layouts(parts.values())
        inner = self.operands(parts)
        node = self.declare(tensor, "op", self.scopes.prefix + "unflatten").node
        node.scope, node.source = self.scopes.current, self.scopes.source()
        node.target, node.marks = unflatten, frozenset(["opaque"])
        node.args = type(tensor), inner, context, tuple(tensor.shape), tensor.stride()
        return self.entry(tensor)

    def literal(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that torch made, unseen, from Python data.

        It is a constant inside the open call.
        """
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

    def _operand(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return self.followed.get(id(leaf)) or (
                leaf.copy() if type(leaf) is np.ndarray else leaf
            )
        entry = self.tracker.entry(leaf) or self.entry(leaf)
        if entry.value is not entry.value.node.result:
            self._note_use(entry.value)
        if entry.memory.writer is not entry.writer:
            self._writers.append(entry.memory.writer)
        return entry.value

    def operands(self, tree: object) -> Any:
        """The tree with Values in place of what the graph knows."""
        return map_tree(self._operand, tree, not self.followed)

    # Nodes

    def begin_call(
        self, kind: Kind, target: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Open:
        """Begin a call as the function mode hands it over."""
        self.observer.arguments(args, kwargs)
        self.observer.calling(target)
        if type(target) is not types.MethodWrapperType:
            return self.begin(kind, target, args, kwargs)
        field: Any = target.__self__  # this is a property's __get__ or __set__
        name = getattr(field, "__name__", None) or field.fget.__name__
        if name == "data" and len(args) == 2:
            return self.begin(kind, set_data, args, kwargs)
        return self.begin(
            kind,
            getattr if target.__name__ == "__get__" else setattr,
            (args[0], name, *args[1:]),
            {},
            name,
        )

    def begin(
        self, kind: Kind, target: object, args: object, kwargs: object, name: str | None = None
    ) -> Open:
        writers = self._writers
        writers.clear()
        both = self.operands((args, kwargs))
        node = Node(name or self._name_of(target), kind, target, *both)
        if writers:
            top = self.open[0].node if self.open else None
            node.after = tuple(
                writer for writer in dict.fromkeys(writers) if writer and writer is not top
            )
        self._place(node)
        self.open.append(opened := Open(node, leaves(both, Value), [], []))
        return opened

    def _name_of(self, target: object) -> str:
        if id(target) not in self._names:
            self._names[id(target)] = short_name(target), target
        return self._names[id(target)][0]

    def note_op(
        self, target: object, name: str, args: object, kwargs: dict[str, object], result: object
    ) -> None:
        """An op has run inside the open call, and done nothing but compute.

        Most are like this, so it is kept short.
        """
        opened, top, define = self.open[-1], self.open[0].node, self.tracker.define
        outer = opened.node
        args, kwargs = map_tree(self._operand, (args, kwargs), True)
        if isinstance(result, Tensor):
            made: Any = define(result, top)
            outputs = (made,)
        else:
            made = map_tree(
                lambda leaf: define(leaf, top) if isinstance(leaf, Tensor) else leaf, result, True
            )
            outputs = tuple(leaves(made, Value))  # type: ignore[assignment]
            opened.reads_data |= not outputs and result is not None
        place = outer.scope, outer.source, outer.phase, outer.mode
        opened.inner.append(
            Node(name, "op", target, args, kwargs, made, outputs, (), (), (), *place)
        )

    def _place(self, node: Node) -> None:
        outer = self.open[-1].node if self.open else None
        if outer and outer.kind != "function":
            node.scope, node.source, node.phase, node.mode = (
                outer.scope,
                outer.source,
                outer.phase,
                outer.mode,
            )
            return
        scopes = self.scopes
        node.scope, node.source, node.phase, node.mode = (
            scopes.current,
            scopes.source(),
            scopes.phase,
            current_mode(),
        )
        if self.is_beneath_autograd and any(value.requires_grad for value in node.inputs):
            node.mode = node.mode._replace(grad=False)
        if node.phase == "backward" and (step := torch._C._current_autograd_node()):
            node.forward = self.forwards.get(step._sequence_nr())
            if node.forward:
                node.scope, node.source = node.forward.scope, node.forward.source

    def wrote(self, tensors: Iterable[Tensor]) -> None:
        """The innermost open call is about to write these."""
        for tensor in tensors:
            entry = self.entry(tensor)
            self.observer.writes(tensor)
            entry.memory.writer = self.open[0].node
            self.open[-1].rebound.append((entry, tensor))

    def finish(self, result: Any, marks: Iterable[Mark] = ()) -> Node:
        """Complete the innermost open call."""
        top, opened = self.open[0].node, self.open.pop()
        node = opened.node
        node.inner = inner = tuple(opened.inner)
        entry = self.tracker.entry(result) if inner else None
        if entry and entry.value is inner[-1].result:
            entry.value.requires_grad = result.requires_grad  # autograd has had its say only now
            node.result, node.outputs = entry.value, (entry.value,)
        else:
            self._bind(node, top, result)
        if marks or any(map(_marks_of, inner)):
            node.marks = node.marks.union(marks, *(op.marks for op in inner)) - {
                "unpacked",
                "failed",
            }
        if opened.rebound:
            self._settle_writes(opened)
        self._settle_variation(opened)
        self.attach(opened)
        self.observer.recorded(node, result)
        return node

    def _bind(self, node: Node, top: Node, result: object) -> None:
        """A tensor that an op inside made keeps that op's Value.

        One that is handed back gets a new one.
        """
        made = {value for op in node.inner for value in op.outputs}

        def output(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            entry = self.tracker.entry(leaf)
            value = entry.value if entry and entry.value in made else self.tracker.define(leaf, top)
            value.requires_grad = leaf.requires_grad
            made.add(value)
            return value

        node.result = map_tree(output, result, True)
        node.outputs = tuple(leaves(node.result, Value))
        if not node.outputs and (
            _is_literal(result) or (result is None and node.target is getattr)
        ):
            node.result = Value(top, sample=node.result)
            node.outputs = (node.result,)

    def _settle_writes(self, opened: Open) -> None:
        """Writes are told in terms of values that the caller can see, and those values keep their
        tensors.
        """
        node = opened.node
        made = {value for op in node.walk() for value in op.outputs}
        visible = {value.root: value for value in reversed(opened.inputs)}
        writes: dict[Value, None] = {}
        for before, _ in opened.rebound:
            memory = before.value.root
            if memory not in made:
                writes[visible.get(memory, memory) if before.value in made else before.value] = None
        node.writes = tuple(writes)
        outputs = set(node.outputs)
        for before, tensor in reversed(opened.rebound):
            now = self.tracker.entry(tensor)
            if now and now.value not in outputs and before.value not in made:
                now.value, now.writer = before.value, before.writer

    def _settle_variation(self, opened: Open) -> None:
        node = opened.node
        is_sized_by_data = opened.reads_data and not _only_updates_elements(node)
        varies = Varies.WITH_DATA if is_sized_by_data else Varies.NEVER
        for value in opened.inputs:
            if value.varies > varies and (value.is_tensor or _may_decide_sizes(value, node)):
                varies = value.varies
        if node.kind == "extension":
            varies = Varies.FREELY
        elif node.kind == "function":
            varies = max(
                [
                    varies,
                    *(
                        value.varies
                        for call in node.inner
                        for value in call.outputs
                        if value.is_tensor
                    ),
                ]
            )
        for value in node.outputs:
            is_odd = value.strides is None and value.is_tensor
            value.varies = max(varies, Varies.WITH_DATA) if is_odd else varies

    def attach(self, opened: Open) -> None:
        """Put a call that has ended in its place."""
        node = opened.node
        if self.open:
            outer = self.open[-1]
            outer.inner.append(node)
            outer.reads_data |= opened.reads_data
            outer.rebound += opened.rebound
            return
        stem = f"{node.forward.name}.{node.name}" if node.forward else node.name
        is_forward = node.phase == "forward"
        node.name = (
            self.scopes.name_node(stem)
            if is_forward
            else self.scopes.unique(f"{node.phase}.{stem}")
        )
        self.graph.nodes.append(node)
        if node.mode.grad or node.kind == "function":
            first, self._sequence = self._sequence, torch._C._autograd._get_sequence_nr()
            self.forwards.update(dict.fromkeys(range(first, self._sequence), node))
        if len(self.graph.nodes) >= MAX_NODES:
            self.stop()
            warn_of_fallback(f"graphtap stopped recording at its limit of {MAX_NODES:,} nodes")

    def abort(self, opened: Open) -> None:
        """The call raised."""
        if opened.is_cut_short:
            self._finish_early(opened)
            return
        del self.open[self.open.index(opened) :]
        opened.node.inner, opened.node.marks = tuple(opened.inner), frozenset(["failed"])
        for before, tensor in reversed(opened.rebound):
            if now := self.tracker.entry(tensor):
                now.value = before.value
        self.attach(opened)
        self.observer.recorded(opened.node, _C.MISSING)

    def _finish_early(self, opened: Open) -> None:
        """The call stands for the ops that it got as far as."""
        node = opened.node
        self.observer.answered(node.target)
        if not opened.inner:
            self.open.pop()
            return
        # Only a whole call shows whether it reads a tensor through its pointer.
        whole = (other for other in self.graph.nodes if other.target is node.target)
        is_opaque = node.kind == "op" and any("opaque" in other.marks for other in whole)
        self.finish(None, ["opaque"] if is_opaque else [])
        node.marks |= {"unpacked"}

    # Numbers

    def compute(
        self,
        target: Callable[..., object],
        args: tuple[object, ...],
        result: object,
        varies: Varies | None = None,
        kwargs: object = None,
    ) -> Any:
        """Record a call that gives plain values. A tuple of sizes has a Value for each."""
        opened = self.begin("op", target, args, kwargs or {})
        node, top = opened.node, self.open[0].node
        self.open.pop()
        if varies is None:
            varies = max([value.varies for value in node.inputs], default=Varies.NEVER)
        if type(result) is torch.Size:
            node.result = node.outputs = tuple(
                Value(top, sample=size, varies=varies) for size in result
            )
        else:
            node.result = Value(
                top, sample=list(result) if type(result) is list else result, varies=varies
            )
            node.outputs = (node.result,)
        self.attach(opened)
        self.observer.recorded(node, result)
        return node.result

    def check(self, value: Value) -> None:
        """The rest of the graph holds only if `value` comes out as it did."""
        opened = self.begin("check", expect, (value,), {}, name="check")
        # The sample is not mapped: it may be the very object that stands for another value.
        opened.node.args += (value.sample,)
        self.open.pop()
        self.attach(opened)
        self.observer.recorded(opened.node, None)

    def fix_layouts(self, tensors: Iterable[Tensor]) -> None:
        """The rest of the graph holds only for the sizes and strides that these have."""
        for tensor in tensors:
            if is_subclass(tensor):
                self.observer.fixes(self.observer.shape_of_subclass(tensor))
            elif self.entry(tensor).value.varies:
                for size in self.compute(Tensor.size, (tensor,), tensor.shape):
                    self.check(size)
                self.check(self.compute(Tensor.stride, (tensor,), tensor.stride()))


def _is_literal(result: object) -> bool:
    return type(result) in _LITERALS or (
        isinstance(result, (list, tuple)) and all(map(_is_literal, result))
    )


def _position(value: Value, tensor: Tensor) -> tuple[object, ...]:
    return value.root, tensor.storage_offset(), value.shape, value.strides, value.dtype


def _only_updates_elements(node: Node) -> bool:
    """As `x.add_(y, alpha=t)` does, which reads the tensor `t` but cannot resize `x`."""
    steps = [op for op in node.inner if op.target is not ops.aten._local_scalar_dense.default]
    return (
        len(steps) == 1
        and steps[0].name.endswith("_")
        and facts_of(steps[0].target).is_pointwise
        and node.outputs == steps[0].outputs
    )


def _may_decide_sizes(number: Value, node: Node) -> bool:
    # A generator; or the calls inside have said.
    if number.sample is None or node.kind == "function":
        return False
    if isinstance(number.sample, float):
        return any(word in node.name for word in ops.SIZED_BY_FLOATS)
    inner = [op.target for op in node.inner] or [node.target]
    return not all(facts_of(op).is_pointwise for op in inner)
