"""Reads and writes of dicts, lists, sets and cells, and what C code may read when it is handed an
object.
"""

from __future__ import annotations

import collections
import functools
import gc
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.monitor.state import kinds, lifetimes
from graphtap.monitor.state.addresses import Addresses
from graphtap.monitor.state.arrays import Arrays
from graphtap.monitor.state.builder import RecordingBuilder, TrackedObject
from graphtap.monitor.state.kinds import CONTAINERS, PLAIN
from graphtap.monitor.state.numbers import Pending

_BASES = (collections.OrderedDict, *CONTAINERS)
# Copies take these too.
_FIELDS = ((collections.deque, "maxlen"), (collections.defaultdict, "default_factory"))
_SIZE, _TRUTH, _CONTENTS = object(), object(), object()


def base_of(container: object) -> Any:
    """The builtin type whose methods reach the container's contents without running the user's."""
    kind = type(container)
    return kind if kind in _BASES else next(base for base in _BASES if issubclass(kind, base))


def contents(container: object) -> tuple[object, ...]:
    return tuple(base_of(container).__iter__(container))


def refill(container: Any, items: list[Any]) -> None:
    base = base_of(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def items_of(container: object) -> list[Any]:
    base = base_of(container)
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def _identities(container: object) -> list[int]:
    values = dict.values(container) if isinstance(container, dict) else ()
    return list(map(id, (*contents(container), *values)))


def _element(sequence: list[object], index: int) -> Any:
    return sequence[index] if index < len(sequence) else MISSING


class Containers:
    def __init__(self, builder: RecordingBuilder) -> None:
        self._builder, self._numbers = builder, builder.numbers
        self.inspected: set[int] = set()  # ids of code objects whose results C code looks into
        self.addresses = Addresses(builder)
        self.arrays = Arrays(builder)

    # Reads

    def item(self, mapping: dict[Any, Any], key: object, path: str | None = None) -> object:
        """Read `mapping[key]`, giving MISSING if it is absent."""
        found = _C.item(mapping, key)
        tracked = self._builder.find(mapping)
        if tracked is None or tracked.whole or key in tracked.known:
            return found
        operand = key if type(key) is str else self._key(key)
        if operand is MISSING:
            self.whole(mapping)
            return found
        tracked.known.add(key)
        return self._load_entry(tracked, key, operand, found, path)

    def use_key(self, key: object) -> None:
        """C code is about to hash `key`, and compare it with the keys of a dict or a set."""
        if not self.addresses.use_as_key(key):
            self.use(key)

    def _key(self, key: object) -> object:
        if type(key) is int and key in self.addresses.varying:
            self._builder.refuse("the program keys lasting state on id()")
        return self._builder.operand(key)

    def _load_entry(
        self,
        tracked: TrackedObject,
        key: object,
        operand: object,
        found: object,
        path: str | None = None,
    ) -> object:
        builder = self._builder
        if path is None:
            known = builder.tracked.get(id(key))
            path = f"{tracked.path}[{known.path if known else repr(key)}]"
        if builder.hints.varying and _C.item(tracked.thing, key) is found:
            tagged = builder.load_number(_C.item, (tracked.operand, operand), found, path)
            if tagged is not None:
                # An equal number, so that every route finds the tag.
                dict.__setitem__(tracked.thing, key, tagged)
                builder.updates.read(
                    tracked.thing, key, _C.item, (tracked.thing, key), path, tracked.is_by_identity
                )
                return tagged
        builder.updates.read(
            tracked.thing, key, _C.item, (tracked.thing, key), path, tracked.is_by_identity
        )
        watch = tracked.thing if tracked.operand is tracked.thing and operand is key else None
        builder.load(
            _C.item, (tracked.operand, operand), found, path, tracked.parts_by_identity, watch
        )
        return found

    def element(self, sequence: object, index: Any) -> None:
        tracked = self._builder.find(sequence)
        if tracked is None or tracked.whole:
            return
        is_simple = (
            type(sequence) is list
            and type(index) is int
            and -len(sequence) <= index < len(sequence)
        )
        if not is_simple or tracked.before is not None:
            self.whole(sequence)
        elif index not in tracked.known:
            tracked.known.add(index)
            self._load_element(tracked, index)

    def _load_element(self, tracked: TrackedObject, index: int) -> None:
        args, path, found = (
            (tracked.operand, index),
            f"{tracked.path}[{index}]",
            tracked.thing[index],
        )
        if id(found) in self._numbers.followed:  # read already, by an index from the other end
            self._numbers.specialise(found)
        tagged = self._builder.load_number(list.__getitem__, args, found, path)
        if tagged is None:
            self._builder.load(list.__getitem__, args, found, path, tracked.parts_by_identity)
        else:
            tracked.thing[index] = tagged
        if tracked.before is None:
            self._builder.updates.read(
                tracked.thing,
                index,
                _element,
                (tracked.thing, index % len(tracked.thing)),
                path,
                False,
            )

    def size(self, container: object, only_truth: bool = False) -> Pending:
        tracked = self._builder.find(container)
        if tracked is None or tracked.whole:
            return None
        tracked.is_asked = True
        if tracked.before is not None:
            self.whole(container)
            return None
        measure, path = base_of(container).__len__, f"len({tracked.path})"
        size = measure(container)
        watch = container if tracked.is_by_identity and isinstance(container, dict) else None
        if only_truth and size and type(container) in _BASES:
            if _TRUTH not in tracked.known:
                tracked.known.add(_TRUTH)
                self._builder.guard(bool, (tracked.operand,), True, f"bool({tracked.path})", watch)
        elif (
            not only_truth
            and (tagged := self._builder.load_number(measure, (tracked.operand,), size, path))
            is not None
        ):
            return lambda _: tagged
        elif _SIZE not in tracked.known:
            tracked.known.add(_SIZE)
            self._builder.guard(measure, (tracked.operand,), size, path, watch)
        return None

    def member(self, container: object, key: object) -> None:
        """`key in container`, for a dict or a set. A dict's value is not read."""
        tracked = self._builder.find(container)
        if tracked is None or tracked.whole or key in tracked.known:
            return
        tracked.is_asked = True
        operand = self._key(key)
        if operand is MISSING or (tracked.before is not None and not isinstance(container, dict)):
            self.whole(container)
        elif self._builder.first_time((id(container), key)):
            test = base_of(container).__contains__
            watch = (
                container
                if tracked.is_by_identity and operand is key and isinstance(container, dict)
                else None
            )
            self._builder.guard(
                test,
                (tracked.operand, operand),
                test(container, key),
                f"{key!r} in {tracked.path}",
                watch,
            )

    def whole(self, container: object) -> None:
        """Everything that the container held before the call may matter."""
        builder = self._builder
        builder.keyword_order.read(container)
        tracked = builder.find(container)
        if tracked is None or tracked.whole:
            return
        tracked.whole = True
        for kind, name in _FIELDS:
            if isinstance(container, kind) and name not in tracked.known:
                builder.load(
                    getattr,
                    (tracked.operand, name),
                    getattr(container, name),
                    f"{tracked.path}.{name}",
                    tracked.parts_by_identity,
                )
        items = items_of(container) if tracked.before is None else tracked.before
        is_dict = isinstance(container, dict)
        keys = tuple([key for key, _ in items] if is_dict else items)
        read = tuple if type(container) in _BASES else contents
        path = f"list({tracked.path})" if is_dict else tracked.path
        if (
            type(container) is list
            and tracked.before is None
            and (tracked.known or tracked.path in builder.hints.varying)
        ):
            builder.guard(len, (tracked.operand,), len(keys), f"len({path})")
            for index in range(len(keys)):
                if index not in tracked.known and index - len(keys) not in tracked.known:
                    self._load_element(tracked, index)
        elif kinds.is_plain(keys):
            for key in keys:
                self._numbers.specialise(key)
            # No version changes when an OrderedDict's order does.
            can_watch = (
                tracked.is_by_identity
                and is_dict
                and not (keys and isinstance(container, collections.OrderedDict))
            )
            builder.guard(read, (tracked.operand,), keys, path, container if can_watch else None)
        else:
            builder.load_items(
                builder.guard(read, (tracked.operand,), path=path),
                keys,
                path,
                tracked.parts_by_identity,
            )
        for key, found in items if is_dict else ():
            if key not in tracked.known:
                self._load_entry(tracked, key, builder.operand(key), found)

    def cell(self, cell: types.CellType) -> bool:
        tracked = self._builder.find(cell)
        if tracked and not tracked.whole:
            tracked.whole, found = True, _C.cell_contents(cell)
            tagged = self._builder.load_number(
                _C.cell_contents, (tracked.operand,), found, tracked.path
            )
            if tagged is None:
                self._builder.load(
                    _C.cell_contents,
                    (tracked.operand,),
                    found,
                    tracked.path,
                    tracked.parts_by_identity,
                )
            else:
                cell.cell_contents = tagged
            self._builder.updates.read(
                cell, None, _C.cell_contents, (cell,), tracked.path, tracked.is_by_identity
            )
        return tracked is not None

    # What C code reads

    def scan(self, thing: Any) -> None:
        """C code is about to go through `thing`, without looking into its items."""
        kind = type(thing)
        if kind in PLAIN:
            self._numbers.specialise(thing)
        elif issubclass(kind, CONTAINERS):
            self._builder.guard_type(thing)
            self.whole(thing)
        elif kind is types.MappingProxyType:
            self.scan(self.behind(thing))
        elif kind is np.ndarray:
            self.arrays.read(thing)
        elif not issubclass(kind, tuple | Tensor):
            self.opaque(thing)

    def use(self, thing: object, seen: set[int] | None = None) -> None:
        """C code is about to compare, hash, print or compute with `thing`, to any depth."""
        kind = type(thing)
        if kind in PLAIN:
            self._numbers.specialise(thing)
            return
        if issubclass(kind, Tensor):  # the recorder hears of it
            return
        seen = seen or set()
        if id(thing) in seen:
            return
        seen.add(id(thing))
        self.scan(thing)
        for part in self._parts(thing):
            self.use(part, seen)

    def _parts(self, thing: Any) -> Any:
        kind = type(thing)
        if kinds.is_mutable_type(kind):
            for method in _C.type_attributes(kind, ("__iter__", "__next__", "__getitem__")):
                if kinds.is_python(method):
                    self.inspected.add(id(method.__code__))
        if issubclass(kind, dict):
            return [part for pair in items_of(thing) for part in pair]
        if issubclass(kind, CONTAINERS):
            return items_of(thing)
        if issubclass(kind, tuple):
            return tuple.__iter__(thing)
        if kind is types.GeneratorType:
            self.inspected.add(id(thing.gi_code))
        elif (
            not kinds.is_mutable_type(kind)
            and not callable(thing)
            and id(thing) not in self._builder.tracked
        ):
            parts = gc.get_referents(thing)  # of an iterator, a view, a namespace, an exception
            for part in filter(callable, parts):
                self.inspect_results(part)
            return [
                part
                for part in parts
                if not callable(part) and type(part) is not types.TracebackType
            ]
        elif kind is slice or kind is types.MappingProxyType:
            return gc.get_referents(thing)
        return ()

    def inspect_results(self, function: Any) -> bool:
        """C code will look into what `function` returns. False if it is not written in Python."""
        while isinstance(function, types.MethodType | functools.partial):
            function = (
                function.func if isinstance(function, functools.partial) else function.__func__
            )
        method = (
            function if kinds.is_python(function) else _C.type_attribute(type(function), "__call__")
        )
        if kinds.is_python(method):
            self.inspected.add(id(method.__code__))
        return kinds.is_python(method)

    def opaque(self, thing: object) -> None:
        """An object that is no container.

        If its state is in C, it has to be one that this call made.
        """
        kind = self._builder.guard_type(thing)
        if kinds.is_plain(thing) or issubclass(kind, kinds.GLOBAL):
            return
        tracked = (
            self._builder.find(thing)
            if not callable(thing)
            else self._builder.tracked.get(id(thing))
        )
        base = kinds.native_base(kind)
        if (
            tracked and kind.__module__.split(".")[0] == "numpy" and hasattr(kind, "__next__")
        ):  # its Python is not watched
            base = kind
        if tracked and base not in (object, str, int, float, Exception) and not callable(thing):
            if base is types.SimpleNamespace:
                self.use(self.namespace(thing))
            elif not issubclass(base, kinds.TRANSPARENT):
                self._builder.refuse(
                    f"{tracked.path} is a {kind.__name__}, whose state graphtap cannot see"
                )
        if tracked and base in (str, int, float, operator.itemgetter):
            self._builder.guard_identity(thing)

    def behind(self, proxy: object) -> object:
        """The mapping that a mappingproxy shows."""
        (mapping,) = gc.get_referents(proxy)
        if id(proxy) in self._builder.tracked:
            self._builder.guard_identity(proxy)
            self._builder.track_by_identity(mapping, self._builder.tracked[id(proxy)].path)
        return mapping

    def has_namespace(self, tracked: TrackedObject) -> bool:
        """Whether its `__dict__` is tracked too."""
        return _CONTENTS in tracked.known

    def namespace(self, thing: object) -> object:
        """The thing's `__dict__`, or MISSING."""
        builder = self._builder
        space = _C.instance_dict(thing)
        tracked = builder.tracked.get(id(thing))
        if tracked and space is not MISSING and _CONTENTS not in tracked.known:
            tracked.known.add(_CONTENTS)
            if tracked.is_by_identity and isinstance(thing, types.ModuleType):
                builder.track_by_identity(space, tracked.path)
            else:
                builder.load(
                    _C.instance_dict,
                    (tracked.operand,),
                    space,
                    f"vars({tracked.path})",
                    tracked.parts_by_identity,
                )
        return space

    # Writes

    def writing(self, container: object) -> TrackedObject | None:
        tracked = self._builder.find(container)
        if tracked and tracked.before is None:
            tracked.before = items_of(container)
        return tracked

    def store(self, mapping: dict[Any, Any], key: object, item: object) -> None:
        if tracked := self.writing(mapping):
            lifetimes.guard_dropped_entry(self._builder, tracked, key)
            if type(key) is not str and self._key(key) is MISSING:
                self.whole(mapping)
            tracked.known.add(key)
            self._builder.updates.wrote(mapping, key)
            self._builder.effect(base_of(mapping).__setitem__, mapping, key, item)

    def delete(self, mapping: dict[Any, object], key: object) -> None:
        self.member(mapping, key)
        if dict.__contains__(mapping, key) and (tracked := self.writing(mapping)):
            lifetimes.guard_dropped_entry(self._builder, tracked, key)
            tracked.known.add(key)
            self._builder.updates.wrote(mapping, key)
            self._builder.effect(base_of(mapping).__delitem__, mapping, key)

    def append(self, method: Callable[..., object], container: object, *args: object) -> None:
        """A change that does not depend on what the container holds."""
        if self.writing(container):
            if method.__name__ == "clear":
                lifetimes.refuse_to_drop(self._builder, container)
            self._builder.updates.wrote(container)
            self._builder.effect(method, container, *args)

    def rewrite(self, container: object) -> Pending:
        """Any other change: all is read before it, and all is written after."""
        if not self._read_to_write(container):
            return None
        before = _identities(container)
        has_returned = False

        def returned(_: object) -> None:
            nonlocal has_returned
            has_returned = True
            self._builder.effect(refill, container, items_of(container))

        def require_no_half_change() -> None:
            """A sort that raises leaves the list half sorted, and the program may go on."""
            if not has_returned and _identities(container) != before:
                path = self._builder.tracked[id(container)].path
                self._builder.refuse(f"the program catches an error from changing {path}")

        self._builder.at_end.append(require_no_half_change)
        return returned

    def _read_to_write(self, container: object) -> bool:
        """False if the call made the container."""
        tracked = self._builder.find(container)
        if tracked is None:
            return False
        self._builder.updates.wrote(container)
        self._builder.updates.rewrites_shared |= tracked.is_by_identity
        self.whole(container)
        self.writing(container)
        return True

    def store_element(self, sequence: list[object], index: int, item: object) -> None:
        if self._read_to_write(sequence):
            lifetimes.refuse_to_drop(self._builder, sequence[index])
            self._builder.effect(list.__setitem__, sequence, index, item)

    def store_cell(self, cell: types.CellType, item: object) -> None:
        if tracked := self._builder.find(cell):
            lifetimes.refuse_to_drop(self._builder, _C.cell_contents(cell))
            tracked.whole, tracked.before = True, ()
            self._builder.updates.wrote(cell)
            if item is MISSING:
                self._builder.effect(delattr, cell, "cell_contents")
            else:
                self._builder.effect(setattr, cell, "cell_contents", item)
