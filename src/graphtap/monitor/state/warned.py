"""Warnings, as effects: those that the program gives, and those from inside torch, numpy and other
C code.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from graphtap import _C
from graphtap.frames import watch
from graphtap.graph import Node
from graphtap.monitor.state.builder import RecordingBuilder, WarmingUpError
from graphtap.recorder.dispatch import Ops
from graphtap.runtime.warning_filter import WarningTrap

_REGISTRY = "__warningregistry__"  # where a module notes the warnings that it has shown
_ANY_WARNING = (None, Warning, None, 0)  # a filter's text, category, module and line
_ATTEND = "Attend to the warning."

Filters = tuple[object, ...]


class Message(NamedTuple):
    text: str
    category: type[Warning]
    file: str
    line: int
    space: dict[str, Any]
    filters: Filters  # that the program had put in front of its caller's


@dataclass
class _Batch:
    """The warnings of one call, or of one instruction outside any."""

    key: tuple[int, int]  # the same in traces that agree so far
    messages: list[Message]
    call: Node | None
    is_from_op: bool = False


class _PerThread(threading.local):
    def __init__(self) -> None:
        # By batch, from a call that a replay has made again.
        self.held: dict[tuple[int, int], list[Message]] = {}


_thread = _PerThread()
_warned_in: dict[int, dict[str, Any]] = {}  # modules that a recording has warned in


class Warned:
    """Notes the warnings of a recording, and gives them where eager would.

    A replay gives them again with its effects. If it makes the call again, it gives what that call
    warned of instead.
    """

    def __init__(self, builder: RecordingBuilder) -> None:
        self._builder, self._recorder = builder, builder.recorder
        self._trap = WarningTrap(self._heard)
        self._hidden: dict[int, tuple[dict[str, Any], dict[object, object]]] = {}
        self._batch: _Batch | None = None
        self._outside_calls: list[_Batch] = []  # since numpy's latest computation began
        self._write: tuple[Node, object] | None = None
        self._count = 0
        self.filters: Filters = ()  # that the program has added for the time being

    @property
    def has_effects(self) -> bool:
        return self._count > 0

    def start(self) -> None:
        if self._builder.strict:
            self._trap.__enter__()
            for space in [*_warned_in.values()]:
                self.listen_in(space)

    def stop(self) -> None:
        self._trap.__exit__()
        while self._hidden:
            space, registry = self._hidden.popitem()[1]
            space[_REGISTRY] = registry

    def listen_in(self, space: dict[str, Any]) -> None:
        """A warning that a module has shown reaches no filter again, so its registry is put aside
        meanwhile.
        """
        if _REGISTRY in space and self._trap.is_set and id(space) not in self._hidden:
            self._hidden[id(space)] = space, space[_REGISTRY]
            space[_REGISTRY] = {}

    def guard_filters(self) -> None:
        """A filter can make a warning raise, and then what follows must not happen."""
        if self._builder.first_time(warnings):
            self._builder.guard(_raising_filters, (), _raising_filters(), "warnings.filters")

    def filter_added(self) -> None:
        self.filters = (warnings.filters[0], *self.filters)
        self._trap.come_first()

    def message(self, text: str, category: type[Warning], frame: FrameType) -> Message:
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
        return Message(text, category, *place, self.filters)

    def give_now(self, message: Message) -> None:
        was_set, self._trap.is_set = self._trap.is_set, False
        hidden = self._hidden.pop(id(message.space), None)
        try:
            if hidden:
                message.space[_REGISTRY] = hidden[1]
            give(message)
        finally:
            self._trap.is_set = was_set
            self.listen_in(message.space)

    def _heard(self, text: str, category: type[Warning], module: str) -> None:
        stack = _stack_from(sys._getframe(2))
        frame = _frame_in_eager(stack, module)
        message = self.message(text, category, frame)
        is_from_op = any(outer.f_code is Ops.__torch_dispatch__.__code__ for outer in stack)
        del stack, frame
        _warned_in[id(message.space)] = message.space
        self._note(message, is_from_op)
        try:
            self.give_now(message)
        except Warning:
            self._builder.at_end.append(
                partial(self._builder.refuse, f"a filter turns a {category.__name__} into an error")
            )
            raise

    def _note(self, message: Message, is_from_op: bool) -> None:
        builder = self._builder
        if not builder.hints.has_warned:  # torch gives many of its warnings once in a process
            builder.hints.has_warned = True
            self._recorder.stop(WarmingUpError())
            return
        call = next(
            (opened.node for opened in self._recorder.open if opened.node.kind != "function"), None
        )
        batch, position = self._batch, len(self._recorder.graph.nodes)
        if batch is None or batch.call is not call or batch.key[0] != position:
            self._count += 1
            batch = self._batch = _Batch((position, self._count), [], call)
            if call is None:
                self._outside_calls.append(batch)
            self.guard_filters()
            builder.effect(partial(_give_batch, batch.key, batch.messages))
        batch.messages.append(message)
        batch.is_from_op |= is_from_op
        if call is None and self._write and self._write[1] == _C.user_position():
            node, self._write = self._write[0], None
            node.target = partial(_holding_warnings, [batch.key], message, node.target)

    def numpy_begins(self) -> None:
        self._batch, self._outside_calls = None, []

    def numpy_will_run(self, node: Node) -> None:
        """A write to an array is recorded before it runs."""
        self.numpy_begins()
        self._write = node, _C.user_position()

    def numpy_recorded(self, node: Node) -> None:
        """What numpy has warned of since it began is this node's, which a replay computes again."""
        if batches := self._outside_calls:
            keys = [batch.key for batch in batches]
            node.target = partial(_holding_warnings, keys, batches[0].messages[0], node.target)
        self.numpy_begins()

    def recorded(self, node: Node) -> None:
        """If the call warned, making it again must not warn a second time, nor before it is sure to
        count.
        """
        batch = self._batch
        if batch is None or batch.call is not node:
            if self.filters and self._builder.strict and _may_warn_later(node):
                self._filter_later_warnings(node)
            return
        if (
            "failed" in node.marks
            or "irreversible" in node.marks
            or isinstance(node.target, torch._ops.OpOverload)
        ):
            self._builder.refuse(
                f"{node.name} gives a {batch.messages[0].category.__name__}", _ATTEND
            )
        node.target = partial(_holding_warnings, [batch.key], batch.messages[0], node.target)
        if batch.is_from_op or any(value.varies or not value.is_tensor for value in node.inputs):
            node.marks |= {"opaque"}  # whether it warns may depend on its data or its sizes

    def _filter_later_warnings(self, node: Node) -> None:
        self._count += 1
        key, like = (-1, self._count), self.message("", Warning, watch.running_frame())
        self._builder.effect(partial(_give_batch, key, []))
        node.target = partial(_holding_warnings, [key], like, node.target)
        node.marks |= {"opaque"}


def _may_warn_later(node: Node) -> bool:
    """On other data, or at other sizes."""
    values = (*node.inputs, *node.outputs)
    if node.kind != "op":
        return False
    if not node.inner:
        return any(isinstance(value.sample, np.ndarray | np.generic) for value in values)
    return "opaque" in node.marks or any(value.varies for value in values if value.is_tensor)


def give(message: Message) -> None:
    text, category, file, line, space, added = message
    registry, module = space.setdefault(_REGISTRY, {}), space.get("__name__", "<string>")
    with _in_front(added) if added else nullcontext():
        warnings.warn_explicit(text, category, file, line, module, registry)


@contextmanager
def _in_front(added: Filters) -> Iterator[None]:
    """Unlike `catch_warnings`, it does not make Python forget which warnings it has shown."""
    callers = warnings.filters
    try:
        vars(warnings)["filters"] = [*added, *callers]
        yield
    finally:
        warnings.filters = callers


def _give_batch(key: tuple[int, int], recorded: list[Message]) -> None:
    for message in _thread.held.pop(key, recorded):
        give(message)


def _holding_warnings(
    keys: list[tuple[int, int]],
    like: Message,
    function: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    _thread.held |= {key: [] for key in keys}
    held = _thread.held[keys[0]]
    with WarningTrap(
        lambda text, category, _: held.append(like._replace(text=text, category=category))
    ):
        return function(*args, **kwargs)


def _raising_filters() -> tuple[object, ...]:
    """The filters up to the last that can raise."""
    filters, count = [], 0
    for entry in warnings.filters:
        if not isinstance(entry[1], WarningTrap):
            filters.append(entry)
        if entry[0] == "error":
            count = len(filters)
        if entry[1:] == _ANY_WARNING:
            break
    return tuple(filters[:count])


def _stack_from(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame:
        stack.append(frame)
        frame = frame.f_back
    return stack


def _frame_in_eager(stack: list[FrameType], module: str) -> FrameType:
    """The frame that `stacklevel` would lead to without ours, and without those that lead to our
    function mode.
    """
    level = next(
        (i for i, frame in enumerate(stack) if frame.f_globals.get("__name__") == module), 0
    )
    dispatching = {
        frame for frame in stack if frame.f_code is torch.overrides.handle_torch_function.__code__
    }
    dispatching |= {frame.f_back for frame in dispatching if frame.f_back}
    others = [
        frame
        for frame in stack
        if watch.origin(frame.f_code.co_filename) is not watch.Origin.GRAPHTAP
    ]
    in_eager = [frame for frame in others if frame not in dispatching]
    return in_eager[min(level, len(in_eager) - 1)]
