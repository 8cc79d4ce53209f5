"""The objects that existed before the call, how replay finds each again, and the guards that make it the same.

An object is old if it is a root or was read from an old one. Anything else is taken for new,
and audited when the call ends.
"""

from __future__ import annotations

import operator
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.errors import NotReplayableError
from graphtap.frames import probe, watch
from graphtap.monitor import kinds
from graphtap.monitor.hints import Hints
from graphtap.monitor.kinds import PLAIN
from graphtap.monitor.numbers import Numbers
from graphtap.monitor.steps import ANYTHING, Effect, Step, source_at
from graphtap.monitor.updates import Updates
from graphtap.recorder import Recorder

KEEP_OUT = "Move it out of the compiled function; what can be replayed inside still is."


class WarmingUpError(Exception):
    """This call filled a cache, or showed how the next has to be recorded."""


@dataclass(slots=True, eq=False)
class Old:
    thing: Any
    operand: Any  # the Step that loads it; or the thing itself, if it is pinned: guarded by identity
    path: str
    pins: bool  # whether what is read from it gets pinned
    known: set[Any] = field(default_factory=set)  # keys and attributes that are guarded, or that the call wrote
    is_asked: bool = False  # the call has asked for its size, or whether it holds something
    whole: bool = False  # all that it holds is known
    before: Any = None  # what it held, once the call has written to it

    @property
    def is_read(self) -> bool:
        """Whether its contents matter to the call."""
        return self.whole or self.is_asked or bool(self.known)

    @property
    def is_pinned(self) -> bool:
        return self.operand is self.thing


class World:
    def __init__(self, recorder: Recorder, hints: Hints, strict: bool) -> None:
        self.recorder, self.hints, self.strict = recorder, hints, strict
        self.numbers = Numbers(recorder)
        self.updates = Updates(self.numbers)
        self.old: dict[int, Old] = {}
        self.touched: dict[int, Any] = {}  # taken for new
        self.generators: dict[int, weakref.ref[Any]] = {}  # so are these
        self.born: dict[int, Any] = {}  # seen to be new
        self.guards: list[Step] = []
        self.effects: list[Effect] = []  # their arguments are still the program's objects
        self.sources: dict[Any, Any] = {}
        self.unwanted: dict[Any, Callable[[], Exception]] = {}  # Values that must not outlive the call, and why
        self.at_end: list[Callable[[], None]] = []
        self._guarded: set[Any] = set()
        self._has_versions = probe.versions_follow_changes()
        self._sweep_at = 0

    def refuse(self, cause: str, remedy: str = KEEP_OUT) -> None:
        """The call cannot be replayed. A capture that wants only the graph goes on."""
        if self.strict:
            if _C.is_watching() and (name := watch.library_call()):  # then the remedy is for code that is not theirs
                cause, remedy = f"inside {name}(), {cause}", KEEP_OUT
            raise NotReplayableError(cause, place=source_at(_C.user_position()), remedy=remedy)

    def guard(
        self, function: Any, args: tuple[Any, ...], expected: Any = ANYTHING, path: str = "", watch: Any = None
    ) -> Step:
        step = Step(function, args, expected, path, watch if self._has_versions else None, _C.user_position())
        self.guards.append(step)
        return step

    def first_time(self, key: Any) -> bool:
        return key not in self._guarded and not self._guarded.add(key)  # type: ignore[func-returns-value]

    def effect(self, function: Any, *args: Any, **kwargs: Any) -> None:
        step = Step(function, (*args, *kwargs.values()), position=_C.user_position(), keywords=tuple(kwargs))
        self.effects.append(Effect(len(self.recorder.graph.nodes), step))

    def find(self, thing: Any) -> Old | None:
        """The thing's record, if it is old. If not, the audit will see that it is really new."""
        old = self.old.get(id(thing))
        if old is None and type(thing) is types.GeneratorType:  # whose end runs the rest of its blocks
            self.generators[id(thing)] = weakref.ref(thing)
        elif old is None:
            self.touched[id(thing)] = thing
            if len(self.touched) > self._sweep_at:
                self._sweep()
        return old

    def live_generators(self) -> dict[int, Any]:
        return {key: generator for key, reference in self.generators.items() if (generator := reference())}

    def _sweep(self) -> None:
        """Lets go of what the program has, and with it of tensors that eager would have freed by now."""
        touched, born = self.touched, self.born
        for key in reversed([key for key, thing in (born | touched).items() if type(thing) in _SWEPT]):
            if sys.getrefcount(touched.get(key, born.get(key))) == 1 + (key in touched) + (key in born):
                touched.pop(key, None), born.pop(key, None)
        self._sweep_at = len(touched) + (len(touched) + len(born)) // 8 + 8

    def load(self, function: Any, args: tuple[Any, ...], found: Any, path: str, pins: bool, watch: Any = None) -> None:
        """`function(*args)` gave the program `found`. See to it that at replay it gives something as good."""
        kind = type(found)
        if kind in PLAIN:
            self.guard(function, args, found, path, watch)
        elif old := self.old.get(id(found)):
            if old.is_pinned:
                self.guard(function, args, found, path, watch)
            else:
                self.guard(
                    operator.is_, (self.guard(function, args, path=path), old.operand), True, f"{path} is {old.path}"
                )
        elif kinds.is_plain(found):
            self.guard(function, args, found, path, watch)
        elif issubclass(kind, kinds.GLOBAL) or kinds.is_free_function(found) or self._may_pin(found, path, pins):
            self.guard(function, args, found, path, watch)
            self.pin(found, path)
        else:
            self.adopt(found, self.guard(function, args, path=path), path, pins and path not in self.hints.varying)

    def _may_pin(self, thing: Any, path: str, pins: bool) -> bool:
        return pins and not isinstance(thing, (Tensor, tuple, types.MethodType)) and path not in self.hints.varying

    def pin(self, thing: Any, path: str) -> None:
        """`thing` is this very object at every replay."""
        if id(thing) in self.old or kinds.is_plain(thing):
            return
        if isinstance(thing, Tensor | tuple):  # these need a Step to be checked or taken apart by
            self.adopt(thing, self.guard(operator.getitem, ((thing,), 0), path=path), path, True)
            return
        self.old[id(thing)] = Old(thing, thing, path, True)
        for part in kinds.parts(type(thing)):
            self.pin(getattr(thing, part), path)

    def adopt(self, thing: Any, step: Step, path: str, pins: bool) -> None:
        """`thing` is whatever `step` loads, provided that it is of the same type."""
        kind = type(thing)
        old = self.old[id(thing)] = Old(thing, step, path, pins)
        self.know_class(kind)
        if issubclass(kind, Tensor):  # its type is guarded at the end, with its metadata
            old.pins = False
            if (entry := self.recorder.tracker.entry(thing)) and entry.value.node.target is not None:
                self.refuse(f"{path} was set where graphtap could not see")
            return
        self.guard(type, (step,), kind, f"type({path})")
        if issubclass(kind, tuple):
            self.load_items(step, tuple(tuple.__iter__(thing)), path, pins)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self.guard(getattr, (step, "__qualname__"), thing.__qualname__, path)
        for part in kinds.parts(kind):
            self.load(getattr, (step, part), getattr(thing, part), f"{path}.{part}", pins)

    def load_items(self, step: Step, items: tuple[Any, ...], path: str, pins: bool) -> None:
        self.guard(tuple.__len__, (step,), len(items), f"len({path})")
        for index, item in enumerate(items):
            self.load(tuple.__getitem__, (step, index), item, f"{path}[{index}]", pins)

    def load_number(
        self, function: Any, args: tuple[Any, ...], number: Any, path: str, is_argument: bool = False
    ) -> Any:
        """A tagged copy of a number or tuple of numbers that varies, for the caller to put in its place. Or None."""
        items = number if type(number) in (tuple, torch.Size) else (number,)
        if not items or not all(type(item) in FOLLOWED for item in items) or not self.hints.follows(path, is_argument):
            return None
        step = self.guard(function, args, path=path)
        self.guard(type, (step,), type(number), f"type({path})")
        if items is not number:
            return self.follow_input(number, step, path)
        self.guard(len, (step,), len(items), f"len({path})")
        tagged = []
        for index, item in enumerate(items):
            part = self.guard(operator.getitem, (step, index), path=f"{path}[{index}]")
            self.guard(type, (part,), type(item), f"type({part.path})")
            tagged.append(self.follow_input(item, part, part.path))
        return torch.Size(tagged) if type(number) is torch.Size else tuple(tagged)

    def follow_input(self, number: Any, step: Any, path: str) -> Any:
        """A tagged copy of a number that replay gets from `step`."""
        value = self.recorder.declare(number, "input", path)
        self.sources[value] = step
        return self.numbers.tag(value)

    def operand(self, thing: Any) -> Any:
        """How a guard refers to a key or an argument: MISSING if it cannot, because the thing is new."""
        if old := self.old.get(id(thing)):
            return old.operand
        if kinds.is_plain(thing) or isinstance(thing, type):
            return thing
        parts = tuple(map(self.operand, thing)) if type(thing) is tuple else (MISSING,)
        return MISSING if any(part is MISSING for part in parts) else self.guard(_C.make_tuple, parts)

    def hold_fast(self, thing: Any) -> bool:
        """Insist on this very object, so that a constant may refer to it. False if it is new."""
        if type(thing) is tuple:
            return all(map(self.hold_fast, thing))
        old = self.old.get(id(thing))
        if old and not old.is_pinned and self.first_time(("fast", id(thing))):
            self.guard(operator.is_, (old.operand, thing), True, f"id({old.path})")
        return old is not None or kinds.is_plain(thing) or isinstance(thing, type)

    def know_type(self, thing: Any) -> type:
        """The thing's type, with guards on it and on what CPython looks up there by itself."""
        kind = type(thing)
        if kinds.is_mutable_type(kind):
            old = self.old.get(id(thing))
            if old and old.operand is thing and _TYPE not in old.known:
                old.known.add(_TYPE)
                self.guard(type, (thing,), kind, f"type({old.path})")
            self.know_class(kind)
        return kind

    def know_class(self, cls: type) -> None:
        if cls in self._guarded:
            return
        self._guarded.add(cls)
        self.pin(cls, cls.__name__)
        if kinds.is_mutable_type(cls):
            found = _C.type_attributes(cls, kinds.SLOTS)
            self.guard(_C.type_attributes, (cls, kinds.SLOTS), found, f"the special methods of {cls.__name__}", cls)
            self.guard(getattr, (cls, "__mro__"), cls.__mro__, f"{cls.__name__}.__mro__", cls)
            for name, method in zip(kinds.SLOTS, found):
                if method is not MISSING and kinds.is_misleading(name, method):
                    self.refuse(f"{cls.__name__}.{name} is a {type(method).__name__}, which graphtap cannot follow")
                if type(method) not in PLAIN and id(method) not in self.old:
                    self.pin(method, f"{cls.__name__}.{name}")


_TYPE = object()
# Nothing is known by the id of one of these, and their end runs none of the program's code.
_SWEPT = (tuple, list, dict, types.CellType, types.FunctionType, types.MethodType)
FOLLOWED = (int, float, np.float64, np.float32, np.int64)
