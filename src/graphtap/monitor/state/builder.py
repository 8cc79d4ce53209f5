"""The objects that existed before the call, how replay finds each again, and the guards that make
it the same.

An object is tracked if it is the program or an argument, or was read from a tracked one. It is
tracked by identity if it has to be the very same object at each replay, and by source if a replay
reads it again by the same path. Anything else is presumed to be new, and audited when the call
ends.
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
from graphtap.graph import Node, Value
from graphtap.graph.subclasses import is_subclass
from graphtap.monitor.state import kinds
from graphtap.monitor.state.hints import Hints
from graphtap.monitor.state.keywords import KeywordOrder
from graphtap.monitor.state.kinds import PLAIN
from graphtap.monitor.state.length import Length
from graphtap.monitor.state.numbers import Numbers
from graphtap.monitor.state.steps import ANYTHING, Effect, Step, source_at
from graphtap.monitor.state.updates import Updates
from graphtap.recorder import Recorder

KEEP_OUT = "Move it out of the compiled function; what can be replayed inside still is."


class WarmingUpError(Exception):
    """This call filled a cache, or showed how the next has to be recorded."""


@dataclass(slots=True, eq=False)
class TrackedObject:
    thing: Any
    operand: Any  # the Step that loads it; or the thing itself, if it is tracked by identity
    path: str
    parts_by_identity: bool  # whether what is read from it is tracked by identity too
    # Keys and attributes that are guarded, or that the call wrote.
    known: set[object] = field(default_factory=set)
    is_asked: bool = False  # the call has asked for its size, or whether it holds something
    whole: bool = False  # all that it holds is known
    before: Any = None  # what it held, once the call has written to it

    @property
    def is_read(self) -> bool:
        """Whether its contents matter to the call."""
        return self.whole or self.is_asked or bool(self.known)

    @property
    def is_by_identity(self) -> bool:
        return self.operand is self.thing


class RecordingBuilder:
    """`root` is the frame of ours that the program runs beneath."""

    def __init__(
        self, recorder: Recorder, hints: Hints, strict: bool, root: types.FrameType
    ) -> None:
        self.recorder, self.hints, self.strict, self.root = recorder, hints, strict, root
        self.stopped_at: watch.Stack = ()  # the lines to blame for a refusal
        self.numbers = Numbers(recorder)
        self.updates = Updates(self.numbers)
        self.keyword_order = KeywordOrder()
        self.length = Length(recorder.graph)
        self.tracked: dict[int, TrackedObject] = {}
        self.presumed_new: dict[int, object] = {}  # taken for new
        self.generators: dict[
            int, weakref.ref[types.GeneratorType[object, object, object]]
        ] = {}  # so are these
        self.created: dict[int, object] = {}  # seen to be new
        self.guards: list[Step] = []
        self.effects: list[Effect] = []  # their arguments are still the program's objects
        self.sources: dict[Value, Any] = {}
        self.clock_reads: set[Node] = set()
        # Values that must not outlive the call, and why.
        self.unwanted: dict[Value, Callable[[], Exception]] = {}
        self.at_end: list[Callable[[], None]] = []
        self._guarded: set[object] = set()
        self._has_versions = probe.versions_follow_changes()
        self._sweep_at = 0

    def refuse(self, cause: str, remedy: str = KEEP_OUT) -> None:
        """The call cannot be replayed. A capture that wants only the graph goes on."""
        if self.strict:
            # Inside a library, the remedy would be for code that is not the user's.
            if _C.is_watching() and (name := watch.library_call()):
                cause, remedy = f"inside {name}(), {cause}", KEEP_OUT
            raise NotReplayableError(cause, place=source_at(_C.user_position()), remedy=remedy)

    def refuse_at_end_unless(
        self, is_fine: Callable[[], object], cause: str, remedy: str = KEEP_OUT
    ) -> None:
        """The running line is to blame, but only the rest of the call will tell."""
        place, stack = source_at(_C.user_position()), watch.users_lines(self.root)

        def decide() -> None:
            if self.strict and not is_fine():
                self.stopped_at = stack
                raise NotReplayableError(cause, place=place, remedy=remedy)

        self.at_end.append(decide)

    def guard(
        self,
        function: Any,
        args: tuple[object, ...],
        expected: Any = ANYTHING,
        path: str = "",
        watch: Any = None,
    ) -> Step:
        step = Step(
            function,
            args,
            expected,
            path,
            watch if self._has_versions else None,
            _C.user_position(),
        )
        self.guards.append(step)
        return step

    def first_time(self, key: object) -> bool:
        return key not in self._guarded and not self._guarded.add(key)  # type: ignore[func-returns-value]

    def effect(self, function: Callable[..., object], *args: object, **kwargs: object) -> None:
        step = Step(
            function, (*args, *kwargs.values()), position=_C.user_position(), keywords=tuple(kwargs)
        )
        self.effects.append(Effect(len(self.recorder.graph.nodes), step))

    def find(self, thing: object) -> TrackedObject | None:
        """The thing's record, if it is tracked.

        If not, the audit will see that it is really new.
        """
        tracked = self.tracked.get(id(thing))
        # Freeing a generator runs the rest of its blocks, so it must not be held.
        if tracked is None and type(thing) is types.GeneratorType:
            self.generators[id(thing)] = weakref.ref(thing)
        elif tracked is None and type(thing) is not types.TracebackType:  # which holds variables
            self.presumed_new[id(thing)] = thing
            if len(self.presumed_new) > self._sweep_at:
                self._sweep()
        return tracked

    def live_generators(self) -> dict[int, types.GeneratorType[object, object, object]]:
        return {
            key: generator
            for key, reference in self.generators.items()
            if (generator := reference())
        }

    def _sweep(self) -> None:
        """Lets go of what the program has, and with it of tensors that eager would have freed by
        now.
        """
        presumed_new, created = self.presumed_new, self.created
        for key in reversed(
            [key for key, thing in (created | presumed_new).items() if type(thing) in _SWEPT]
        ):
            if sys.getrefcount(presumed_new.get(key, created.get(key))) == 1 + (
                key in presumed_new
            ) + (key in created):
                presumed_new.pop(key, None), created.pop(key, None)
        self._sweep_at = len(presumed_new) + (len(presumed_new) + len(created)) // 8 + 8

    def load(
        self,
        function: object,
        args: tuple[object, ...],
        found: object,
        path: str,
        by_identity: bool,
        watch: object = None,
    ) -> None:
        """`function(*args)` gave the program `found`.

        See to it that at replay it gives something as good.
        """
        kind = type(found)
        if kind in PLAIN:
            self.guard(function, args, found, path, watch)
        elif tracked := self.tracked.get(id(found)):
            if tracked.is_by_identity:
                self.guard(function, args, found, path, watch)
            else:
                self.guard(
                    operator.is_,
                    (self.guard(function, args, path=path), tracked.operand),
                    True,
                    f"{path} is {tracked.path}",
                )
        elif kinds.is_plain(found):
            self.guard(function, args, found, path, watch)
        elif (
            issubclass(kind, kinds.GLOBAL)
            or kinds.is_free_function(found)
            or self._may_track_by_identity(found, path, by_identity)
        ):
            self.guard(function, args, found, path, watch)
            self.track_by_identity(found, path)
        else:
            self.track_by_source(
                found,
                self.guard(function, args, path=path),
                path,
                by_identity and path not in self.hints.varying,
            )

    def _may_track_by_identity(self, thing: object, path: str, by_identity: bool) -> bool:
        return (
            by_identity
            and not isinstance(thing, (Tensor, tuple, types.MethodType))
            and path not in self.hints.varying
        )

    def track_by_identity(self, thing: object, path: str) -> None:
        """`thing` is this very object at every replay."""
        if id(thing) in self.tracked or kinds.is_plain(thing):
            return
        if isinstance(thing, Tensor | tuple):  # these need a Step to be checked or taken apart by
            self.track_by_source(
                thing, self.guard(operator.getitem, ((thing,), 0), path=path), path, True
            )
            return
        self.tracked[id(thing)] = TrackedObject(thing, thing, path, True)
        for part in kinds.parts(type(thing)):
            self.track_by_identity(getattr(thing, part), path)

    def track_by_source(self, thing: Any, step: Step, path: str, by_identity: bool) -> None:
        """`thing` is whatever `step` loads, provided that it is of the same type."""
        kind = type(thing)
        tracked = self.tracked[id(thing)] = TrackedObject(thing, step, path, by_identity)
        self.guard_class(kind)
        if issubclass(kind, Tensor):  # its type is guarded at the end, with its metadata
            # A subclass's attributes are many, and seldom change.
            tracked.parts_by_identity = by_identity and is_subclass(thing)
            if (
                entry := self.recorder.tracker.entry(thing)
            ) and entry.value.node.target is not None:
                self.refuse(f"{path} was set where graphtap could not see")
            return
        self.guard(type, (step,), kind, f"type({path})")
        if issubclass(kind, tuple):
            self.load_items(step, tuple(tuple.__iter__(thing)), path, by_identity)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self.guard(getattr, (step, "__qualname__"), thing.__qualname__, path)
        for part in kinds.parts(kind):
            self.load(getattr, (step, part), getattr(thing, part), f"{path}.{part}", by_identity)

    def load_items(
        self, step: Step, items: tuple[object, ...], path: str, by_identity: bool
    ) -> None:
        self.guard(tuple.__len__, (step,), len(items), f"len({path})")
        for index, item in enumerate(items):
            self.load(tuple.__getitem__, (step, index), item, f"{path}[{index}]", by_identity)

    def load_number(
        self,
        function: object,
        args: tuple[object, ...],
        number: Any,
        path: str,
        is_argument: bool = False,
    ) -> object:
        """A tagged copy of a number or tuple of numbers that varies, for the caller to put in its
        place. Or None.
        """
        items = number if type(number) in (tuple, torch.Size) else (number,)
        if (
            not items
            or not all(type(item) in FOLLOWED for item in items)
            or not self.hints.follows(path, is_argument)
        ):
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

    def follow_input(self, number: object, step: object, path: str) -> Any:
        """A tagged copy of a number that replay gets from `step`."""
        value = self.recorder.declare(number, "input", path)
        self.sources[value] = step
        return self.numbers.tag(value)

    def operand(self, thing: object) -> object:
        """How a guard refers to a key or an argument: MISSING if it cannot, because the thing is
        new.
        """
        if tracked := self.tracked.get(id(thing)):
            return tracked.operand
        if kinds.is_plain(thing) or isinstance(thing, type):
            return thing
        parts = tuple(map(self.operand, thing)) if type(thing) is tuple else (MISSING,)
        return (
            MISSING if any(part is MISSING for part in parts) else self.guard(_C.make_tuple, parts)
        )

    def guard_identity(self, thing: object) -> bool:
        """Insist on this very object, so that a constant may refer to it. False if it is new."""
        if type(thing) is tuple:
            return all(map(self.guard_identity, thing))
        tracked = self.tracked.get(id(thing))
        if tracked and not tracked.is_by_identity and self.first_time(("fast", id(thing))):
            self.guard(operator.is_, (tracked.operand, thing), True, f"id({tracked.path})")
        return tracked is not None or kinds.is_plain(thing) or isinstance(thing, type)

    def guard_type(self, thing: object) -> type:
        """The thing's type, with guards on it and on what CPython looks up there by itself."""
        kind = type(thing)
        if kinds.is_mutable_type(kind):
            tracked = self.tracked.get(id(thing))
            if tracked and tracked.operand is thing and _TYPE not in tracked.known:
                tracked.known.add(_TYPE)
                self.guard(type, (thing,), kind, f"type({tracked.path})")
            self.guard_class(kind)
        return kind

    def guard_class(self, cls: type) -> None:
        if cls in self._guarded:
            return
        self._guarded.add(cls)
        self.track_by_identity(cls, cls.__name__)
        if kinds.is_mutable_type(cls):
            found = _C.type_attributes(cls, kinds.SLOTS)
            self.guard(
                _C.type_attributes,
                (cls, kinds.SLOTS),
                found,
                f"the special methods of {cls.__name__}",
                cls,
            )
            self.guard(getattr, (cls, "__mro__"), cls.__mro__, f"{cls.__name__}.__mro__", cls)
            for name, method in zip(kinds.SLOTS, found):
                if method is not MISSING and kinds.is_misleading(name, method):
                    self.refuse(
                        f"{cls.__name__}.{name} is a {type(method).__name__}, "
                        "which graphtap cannot follow"
                    )
                if type(method) not in PLAIN and id(method) not in self.tracked:
                    self.track_by_identity(method, f"{cls.__name__}.{name}")


_TYPE = object()
# Nothing is known by the id of one of these, and their end runs none of the program's code.
_SWEPT = (tuple, list, dict, types.CellType, types.FunctionType, types.MethodType)
FOLLOWED = (int, float, np.float64, np.float32, np.int64)
