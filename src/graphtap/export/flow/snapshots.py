"""All that a program can still read, at the moment when it branches.

Two snapshots that are equal but for the tensors and followed numbers in them have the same future.
That is where two arms are joined, and how a loop is closed.
"""

from __future__ import annotations

import enum
import inspect
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import Token
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphtap import _C
from graphtap._C import MISSING
from graphtap.export.flow.paths import Variable
from graphtap.export.flow.undoing import Place
from graphtap.frames import cpython
from graphtap.graph import Value
from graphtap.graph.subclasses import is_subclass
from graphtap.graph.trees import attributes_of
from graphtap.monitor.state import kinds
from graphtap.monitor.state.builder import RecordingBuilder

Name = tuple[Hashable, ...]
Setter = Callable[[object], object]

_DEEPEST, _LARGEST_ARRAY = 100, 1 << 16
_SHARED = (type, types.ModuleType, enum.Enum, torch.Generator, inspect.Signature)
_OPEN_BASES = (object, dict, OrderedDict, defaultdict, list, deque, tuple, types.SimpleNamespace)
_PARTS = kinds.PARTS | {
    partial: ("func", "args", "keywords"),
    types.FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__"),
    Token: ("var",),
}
_RANGE_ITERATOR = type(iter(range(0)))


@dataclass
class Snapshot:
    form: list[Hashable] = field(default_factory=list)
    # What a loop may change on each pass: plain numbers, fixed shapes, and places in ranges.
    details: dict[Name, Hashable] = field(default_factory=dict)
    tensors: dict[Variable, Tensor] = field(default_factory=dict)
    numbers: dict[Variable, Value] = field(default_factory=dict)
    is_whole: bool = True  # False if C code holds some of the state

    @property
    def place(self) -> Any:
        """The code and the offset of each frame."""
        return self.form[0]

    @property
    def site(self) -> Hashable:
        """The place, whatever the depth of a recursion."""
        return frozenset(self.place)

    @property
    def key(self) -> Hashable:
        return tuple(self.form), tuple(self.details.items())


class Walker:
    """Takes one snapshot.

    `widen(name, thing)` may give a followed number to put in place of a plain one, or make a
    tensor's sizes vary. `held` keeps alive whatever is known by its id.
    """

    def __init__(
        self,
        builder: RecordingBuilder,
        widen: Callable[[Name, Any], object],
        held: dict[int, object],
    ) -> None:
        self.snapshot = Snapshot()
        self._builder, self._widen, self._held = builder, widen, held
        self._note = self.snapshot.form.append
        self._seen: dict[int, tuple[Name, object]] = {}

    def frame(self, frame: types.FrameType, name: Name) -> None:
        code, variables = frame.f_code, frame.f_locals
        name = (*name, code)
        self._note((code, frame.f_lasti))
        cells = dict(zip(code.co_freevars, _C.function_of(frame).__closure__ or ()))
        for variable in sorted(cpython.live_variables(frame)):
            if variable in cells:
                self.visit(cells[variable], (*name, variable))
            else:
                setter = partial(cpython.set_variable, frame, variable)
                self.visit(variables.get(variable, MISSING), (*name, variable), setter)
        if cpython.keeps_state_in_c(frame):
            self.snapshot.is_whole = False
        self._items(enumerate(cpython.pending_operands(frame)), name)

    def written(self, key: Name, place: Place, is_ignored: Callable[[object], bool]) -> None:
        """Of the state from before the call, what differs from then."""
        now, before = place.read(), place.before
        pairs: list[tuple[object, object]]
        if len(key) > 1:
            pairs = [] if now is before else [(None, now)]
        elif all(type(item) is tuple and len(item) == 2 for item in (*now, *before)):
            old = {(id(name), id(item)) for name, item in before}
            is_kept = [name for name, _ in now[: len(before)]] == [name for name, _ in before]
            pairs = [(name, item) for name, item in now if (id(name), id(item)) not in old]
            pairs = pairs if is_kept else [*now, (None, len(now))]
        else:
            pairs = [*enumerate(now), (None, len(now))]
        if pairs := [pair for pair in pairs if not is_ignored(pair[1])]:
            self._note(key)
            self._items(pairs, key)

    def visit(self, thing: Any, name: Name, setter: Setter | None = None) -> None:
        kind: Any = type(thing)
        if kind in (int, float) and setter and id(thing) not in self._builder.numbers.followed:
            if (followed := self._widen(name, thing)) is None:
                self._note(kind)
                self.snapshot.details[name] = repr(thing)
                return
            setter(thing := followed)
        if id(thing) in self._seen:
            self._note(self._seen[id(thing)][0])
        elif value := self._builder.numbers.followed.get(id(thing)):
            self._seen[id(thing)] = name, thing
            self._note(variable := Variable(name, kind))
            self.snapshot.numbers[variable] = value
        elif kind in kinds.PLAIN or isinstance(thing, np.dtype):
            self._note((kind, repr(thing)))
        elif kind in (tuple, torch.Size):  # whether two of these are one object does not matter
            self._note((kind, len(thing)))
            self._items(enumerate(thing), name)
        elif isinstance(thing, Tensor) and not is_subclass(thing):
            self._tensor(thing, name)
        elif self._is_from_before(thing):
            self._note_identity(thing)
        elif len(name) > _DEEPEST:
            self.snapshot.is_whole = False
        else:
            self._seen[id(thing)] = name, thing
            self._note(kind)
            self._object(thing, name)

    def _items(self, pairs: Iterable[tuple[Any, object]], name: Name, store: Any = None) -> None:
        for index, (key, item) in enumerate(list(pairs)):
            if type(key) in (str, int) and id(key) not in self._builder.numbers.followed:
                self._note(part := key)
            else:
                self.visit(key, (*name, "key", part := index))
            self.visit(item, (*name, part), store and partial(store, key))

    def _is_from_before(self, thing: object) -> bool:
        """The journal has all that the call changed in such an object."""
        if type(thing) is not types.FunctionType and type(thing) in _PARTS:
            return False  # a bound method, for one, is made anew whenever it is read
        if isinstance(thing, nn.Module):
            return id(thing) in self._builder.tracked or id(thing) not in self._builder.created
        is_constant = isinstance(thing, _SHARED) or kinds.is_plain(thing)
        return is_constant or id(thing) in self._builder.tracked

    def _note_identity(self, thing: object) -> None:
        if isinstance(thing, inspect.Signature):
            self._note(str(thing))
        else:
            self._held[id(thing)] = thing
            self._note(id(thing))

    def _tensor(self, tensor: Tensor, name: Name) -> None:
        entry = self._builder.recorder.tracker.entry(tensor)
        if entry is None or entry.value.first.node.kind in ("parameter", "constant"):
            self._note_identity(tensor)
            return
        self._seen[id(tensor)] = name, tensor
        self._widen(name, tensor)
        value = entry.value
        kind = value.dtype, value.device, len(value.shape)
        self._note((type(tensor), kind, bool(value.varies), tensor.layout))
        if not value.varies:  # otherwise the graph checks what the program asks of its layout
            self._note(value.strides is not None and tensor.is_contiguous())
            self.snapshot.details[name] = value.shape
        self.snapshot.tensors[Variable(name, (*kind, bool(value.varies) or value.shape))] = tensor
        self._items(vars(tensor).items(), name)

    def _object(self, thing: Any, name: Name) -> None:
        kind = type(thing)
        base = kinds.native_base(kind)
        if kind in _PARTS:
            self._items(((part, getattr(thing, part)) for part in _PARTS[kind]), name)
        elif kind is types.CellType:
            self.visit(_C.cell_contents(thing), name, partial(setattr, thing, "cell_contents"))
        elif kind is types.GeneratorType:
            self._generator(thing, name)
        elif kind in (set, frozenset) and all(type(item) in (str, int) for item in thing):
            self._note(tuple(thing))
        elif kind is np.ndarray and thing.nbytes <= _LARGEST_ARRAY and not thing.dtype.hasobject:
            self._note((thing.dtype, thing.shape, thing.tobytes()))
        elif base in _OPEN_BASES or issubclass(base, tuple | BaseException):
            self._contents(thing, base, name)
            self._items(attributes_of(thing).items(), name, partial(object.__setattr__, thing))
        elif isinstance(thing, Iterator) and kind.__module__ in ("builtins", "itertools"):
            self._iterator(thing, name)
        # torch's own are guards of the modes that a `with` has switched, and the mode is noted.
        elif not (kind.__module__ == "torch._C" and hasattr(kind, "__exit__")):
            self.snapshot.is_whole = False

    def _contents(self, thing: Any, base: Any, name: Name) -> None:
        store = partial(base.__setitem__, thing) if hasattr(base, "__setitem__") else None
        if issubclass(base, dict):
            self._items(base.items(thing), (*name, "[]"), store)
        elif issubclass(base, list | deque | tuple):
            self._items(enumerate(base.__iter__(thing)), (*name, "[]"), store)
        elif issubclass(base, BaseException):
            self.visit(thing.args, name)

    def _generator(self, generator: Any, name: Name) -> None:
        """One that is running is among the program's frames."""
        self._note(inspect.getgeneratorstate(generator))
        if generator.gi_frame and not generator.gi_running:
            self.frame(generator.gi_frame, name)

    def _iterator(self, iterator: Any, name: Name) -> None:
        try:
            _, arguments, *position = iterator.__reduce__()
        except TypeError:
            self.snapshot.is_whole = False
            return
        if type(iterator) is _RANGE_ITERATOR:
            rest = arguments[0][(position[0] or 0) if position else 0 :]
            code = next((part for part in reversed(name) if type(part) is types.CodeType), None)
            self._note(key := range_name(code, arguments[0]))
            self.snapshot.details[(*key, name)] = len(rest)
        else:
            self.visit((arguments, repr(position)), name)


def range_name(code: object, numbers: range) -> Name:
    return range, code, numbers.stop, numbers.step
