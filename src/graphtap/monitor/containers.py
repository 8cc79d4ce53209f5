"""Reads and writes of dicts, lists, sets and cells, and what C code may read when it is handed an object."""

from __future__ import annotations

import collections
import functools
import gc
import operator
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.graph import Value, Varies
from graphtap.monitor import kinds
from graphtap.monitor.addresses import Addresses
from graphtap.monitor.kinds import CONTAINERS, PLAIN
from graphtap.monitor.numbers import Pending
from graphtap.monitor.numpy_settings import NumpySettings
from graphtap.monitor.world import Old, World

_BASES = (collections.OrderedDict, *CONTAINERS)
_FIELDS = ((collections.deque, "maxlen"), (collections.defaultdict, "default_factory"))  # copies take these too
_SIZE, _TRUTH, _CONTENTS = object(), object(), object()
LARGEST_ARRAY = 1 << 24  # bytes; a guard compares them all


def base_of(container: Any) -> Any:
    """The builtin type whose methods reach the container's contents without running the user's."""
    kind = type(container)
    return kind if kind in _BASES else next(base for base in _BASES if issubclass(kind, base))


def contents(container: Any) -> tuple[Any, ...]:
    return tuple(base_of(container).__iter__(container))


def refill(container: Any, items: list[Any]) -> None:
    base = base_of(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def items_of(container: Any) -> list[Any]:
    base = base_of(container)
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def _element(sequence: list[Any], index: int) -> Any:
    return sequence[index] if index < len(sequence) else MISSING


def _owner(array: np.ndarray[Any, Any]) -> Any:
    return array if array.base is None else array.base


def is_on(array: np.ndarray[Any, Any], tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            return False
        storage, (low, high) = tensor.untyped_storage(), np.lib.array_utils.byte_bounds(array)
    return storage.data_ptr() < high and low < storage.data_ptr() + storage.nbytes()


def array_type(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.strides


def array_state(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return *array_type(array), array.tobytes()


class Containers:
    def __init__(self, world: World) -> None:
        self._world, self._numbers = world, world.numbers
        self.inspected: set[int] = set()  # ids of code objects whose results C code looks into
        self.arrays: list[np.ndarray[Any, Any]] = []  # the old ones that were read
        self.shared: dict[int, Any] = {}
        self.lent: set[int] = set()  # arrays whose memory can be reached by a way that we do not follow
        self._superseded: set[int] = set()
        self._written: set[int] = set()  # arrays whose memory torch wrote
        self.addresses = Addresses(world)
        self.numpy = NumpySettings(world)

    # Reads

    def item(self, mapping: dict[Any, Any], key: Any, path: str | None = None) -> Any:
        """Read `mapping[key]`, giving MISSING if it is absent."""
        found = _C.item(mapping, key)
        old = self._world.find(mapping)
        if old is None or old.whole or key in old.known:
            return found
        operand = key if type(key) is str else self._key(key)
        if operand is MISSING:
            self.whole(mapping)
            return found
        old.known.add(key)
        return self._load_entry(old, key, operand, found, path)

    def use_key(self, key: Any) -> None:
        """C code is about to hash `key`, and compare it with the keys of a dict or a set."""
        if not self.addresses.use_as_key(key):
            self.use(key)

    def _key(self, key: Any) -> Any:
        if type(key) is int and key in self.addresses.varying:
            self._world.refuse("the program keys lasting state on id()")
        return self._world.operand(key)

    def _load_entry(self, old: Old, key: Any, operand: Any, found: Any, path: str | None = None) -> Any:
        world = self._world
        if path is None:
            known = world.old.get(id(key))
            path = f"{old.path}[{known.path if known else repr(key)}]"
        if world.hints.varying and _C.item(old.thing, key) is found:
            tagged = world.load_number(_C.item, (old.operand, operand), found, path)
            if tagged is not None:
                dict.__setitem__(old.thing, key, tagged)  # an equal number, so that every route finds the tag
                world.updates.read(old.thing, key, _C.item, (old.thing, key), path, old.is_pinned)
                return tagged
        world.updates.read(old.thing, key, _C.item, (old.thing, key), path, old.is_pinned)
        watch = old.thing if old.operand is old.thing and operand is key else None
        world.load(_C.item, (old.operand, operand), found, path, old.pins, watch)
        return found

    def element(self, sequence: Any, index: Any) -> None:
        old = self._world.find(sequence)
        if old is None or old.whole:
            return
        is_simple = type(sequence) is list and type(index) is int and -len(sequence) <= index < len(sequence)
        if not is_simple or old.before is not None:
            self.whole(sequence)
        elif index not in old.known:
            old.known.add(index)
            self._load_element(old, index)

    def _load_element(self, old: Old, index: int) -> None:
        args, path, found = (old.operand, index), f"{old.path}[{index}]", old.thing[index]
        if id(found) in self._numbers.followed:  # read already, by an index from the other end
            self._numbers.pin(found)
        tagged = self._world.load_number(list.__getitem__, args, found, path)
        if tagged is None:
            self._world.load(list.__getitem__, args, found, path, old.pins)
        else:
            old.thing[index] = tagged
        if old.before is None:
            self._world.updates.read(old.thing, index, _element, (old.thing, index % len(old.thing)), path, False)

    def size(self, container: Any, only_truth: bool = False) -> Pending:
        old = self._world.find(container)
        if old is None or old.whole:
            return None
        old.is_asked = True
        if old.before is not None:
            self.whole(container)
            return None
        measure, path = base_of(container).__len__, f"len({old.path})"
        size = measure(container)
        watch = container if old.is_pinned and isinstance(container, dict) else None
        if only_truth and size and type(container) in _BASES:
            if _TRUTH not in old.known:
                old.known.add(_TRUTH)
                self._world.guard(bool, (old.operand,), True, f"bool({old.path})", watch)
        elif not only_truth and (tagged := self._world.load_number(measure, (old.operand,), size, path)) is not None:
            return lambda _: tagged
        elif _SIZE not in old.known:
            old.known.add(_SIZE)
            self._world.guard(measure, (old.operand,), size, path, watch)
        return None

    def member(self, container: Any, key: Any) -> None:
        """`key in container`, for a dict or a set. A dict's value is not read."""
        old = self._world.find(container)
        if old is None or old.whole or key in old.known:
            return
        old.is_asked = True
        operand = self._key(key)
        if operand is MISSING or (old.before is not None and not isinstance(container, dict)):
            self.whole(container)
        elif self._world.first_time((id(container), key)):
            test = base_of(container).__contains__
            watch = container if old.is_pinned and operand is key and isinstance(container, dict) else None
            self._world.guard(test, (old.operand, operand), test(container, key), f"{key!r} in {old.path}", watch)

    def whole(self, container: Any) -> None:
        """Everything that the container held before the call may matter."""
        world = self._world
        old = world.find(container)
        if old is None or old.whole:
            return
        old.whole = True
        for kind, name in _FIELDS:
            if isinstance(container, kind) and name not in old.known:
                world.load(getattr, (old.operand, name), getattr(container, name), f"{old.path}.{name}", old.pins)
        items = items_of(container) if old.before is None else old.before
        is_dict = isinstance(container, dict)
        keys = tuple([key for key, _ in items] if is_dict else items)
        read = tuple if type(container) in _BASES else contents
        path = f"list({old.path})" if is_dict else old.path
        if type(container) is list and old.before is None and (old.known or old.path in world.hints.varying):
            world.guard(len, (old.operand,), len(keys), f"len({path})")
            for index in range(len(keys)):
                if index not in old.known and index - len(keys) not in old.known:
                    self._load_element(old, index)
        elif kinds.is_plain(keys):
            for key in keys:
                self._numbers.pin(key)
            # No version changes when an OrderedDict's order does.
            can_watch = old.is_pinned and is_dict and not (keys and isinstance(container, collections.OrderedDict))
            world.guard(read, (old.operand,), keys, path, container if can_watch else None)
        else:
            world.load_items(world.guard(read, (old.operand,), path=path), keys, path, old.pins)
        for key, found in items if is_dict else ():
            if key not in old.known:
                self._load_entry(old, key, world.operand(key), found)

    def cell(self, cell: types.CellType) -> bool:
        old = self._world.find(cell)
        if old and not old.whole:
            old.whole, found = True, _C.cell_contents(cell)
            tagged = self._world.load_number(_C.cell_contents, (old.operand,), found, old.path)
            if tagged is None:
                self._world.load(_C.cell_contents, (old.operand,), found, old.path, old.pins)
            else:
                cell.cell_contents = tagged
            self._world.updates.read(cell, None, _C.cell_contents, (cell,), old.path, old.is_pinned)
        return old is not None

    # What C code reads

    def scan(self, thing: Any) -> None:
        """C code is about to go through `thing`, without looking into its items."""
        kind = type(thing)
        if kind in PLAIN:
            self._numbers.pin(thing)
        elif issubclass(kind, CONTAINERS):
            self._world.know_type(thing)
            self.whole(thing)
        elif kind is types.MappingProxyType:
            self.scan(self.behind(thing))
        elif kind is np.ndarray:
            self.array(thing)
        elif not issubclass(kind, tuple | Tensor):
            self.opaque(thing)

    def use(self, thing: Any, seen: set[int] | None = None) -> None:
        """C code is about to compare, hash, print or compute with `thing`, to any depth."""
        kind = type(thing)
        if kind in PLAIN:
            self._numbers.pin(thing)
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
        elif not kinds.is_mutable_type(kind) and not callable(thing) and id(thing) not in self._world.old:
            parts = gc.get_referents(thing)  # of an iterator, a view, a namespace, an exception
            for part in filter(callable, parts):
                self.inspect_results(part)
            return [part for part in parts if not callable(part) and type(part) is not types.TracebackType]
        elif kind is slice or kind is types.MappingProxyType:
            return gc.get_referents(thing)
        return ()

    def inspect_results(self, function: Any) -> bool:
        """C code will look into what `function` returns. False if it is not written in Python."""
        while isinstance(function, types.MethodType | functools.partial):
            function = function.func if isinstance(function, functools.partial) else function.__func__
        method = function if kinds.is_python(function) else _C.type_attribute(type(function), "__call__")
        if kinds.is_python(method):
            self.inspected.add(id(method.__code__))
        return kinds.is_python(method)

    def opaque(self, thing: Any) -> None:
        """An object that is no container. If its state is in C, it has to be one that this call made."""
        kind = self._world.know_type(thing)
        if kinds.is_plain(thing) or issubclass(kind, kinds.GLOBAL):
            return
        old = self._world.find(thing) if not callable(thing) else self._world.old.get(id(thing))
        base = kinds.native_base(kind)
        if old and kind.__module__.split(".")[0] == "numpy" and hasattr(kind, "__next__"):  # its Python is not watched
            base = kind
        if old and base not in (object, str, int, float, Exception) and not callable(thing):
            if base is types.SimpleNamespace:
                self.use(self.namespace(thing))
            elif not issubclass(base, kinds.TRANSPARENT):
                self._world.refuse(f"{old.path} is a {kind.__name__}, whose state graphtap cannot see")
        if old and base in (str, int, float, operator.itemgetter):
            self._world.hold_fast(thing)

    def behind(self, proxy: Any) -> Any:
        """The mapping that a mappingproxy shows."""
        (mapping,) = gc.get_referents(proxy)
        if id(proxy) in self._world.old:
            self._world.hold_fast(proxy)
            self._world.pin(mapping, self._world.old[id(proxy)].path)
        return mapping

    def namespace(self, thing: Any) -> Any:
        """The thing's `__dict__`, or MISSING."""
        world = self._world
        space = _C.instance_dict(thing)
        old = world.old.get(id(thing))
        if old and space is not MISSING and _CONTENTS not in old.known:
            old.known.add(_CONTENTS)
            if old.is_pinned and isinstance(thing, types.ModuleType):
                world.pin(space, old.path)
            else:
                world.load(_C.instance_dict, (old.operand,), space, f"vars({old.path})", old.pins)
        return space

    def is_followed(self, array: Any) -> bool:
        """Whether it is an array whose contents vary. An old one that was seen to change becomes an input here."""
        world, old = self._world, self._world.old.get(id(array))
        if type(array) is np.ndarray and old and not old.whole and world.hints.follows(old.path, False):
            old.whole = True
            world.guard(array_type, (old.operand,), array_type(array), f"the shape of {old.path}")
            value = world.recorder.declare(array, "input", old.path)
            value.varies, world.sources[value] = Varies.NEVER, old.operand
            self._numbers.tag(value)
            self.arrays.append(array)
            self.numpy.guard()
        return type(array) is np.ndarray and id(array) in self._numbers.followed

    def is_data(self, thing: Any) -> bool:
        """Whether it would be of no use to pin it."""
        return isinstance(thing, Tensor) or self.is_followed(thing) or self._numbers.is_data(thing)

    def array(self, array: np.ndarray[Any, Any]) -> None:
        if self.is_followed(array) or self.is_stale(array):
            self._world.refuse("the program writes or goes through a numpy array whose contents vary", "Use a tensor.")
        self.numpy.guard()
        self.lend(array)  # an iterator or a view may come of this
        if shared := self.shared.pop(id(_owner(array)), None):
            self._must_stay(*shared)
        old = self._world.find(array)
        if old and not old.whole:
            old.whole = True
            if array.nbytes > LARGEST_ARRAY or array.dtype.hasobject:
                self._world.refuse(f"{old.path} is a numpy array that is too large to guard", "Make it a tensor.")
            self._world.guard(array_state, (old.operand,), array_state(array), old.path)
            self._must_stay(array, array_state(array))
            self.arrays.append(array)

    def supersede(self, array: np.ndarray[Any, Any], value: Value) -> None:
        """After a write the array stands for `value`, and its views for nothing."""
        followed = self._numbers.followed
        for key, earlier in list(followed.items()):
            if type(earlier.sample) is np.ndarray and _owner(earlier.sample) is array:
                del followed[key]
                earlier.sample = np.empty(0, array.dtype)
        self._superseded.add(id(array))
        self._numbers.tag(value)

    def is_own(self, array: np.ndarray[Any, Any]) -> bool:
        """Whether the call made it, and all that is on its memory is followed."""
        is_new = id(array) not in self._world.old and (id(array) in self._world.born or self.is_followed(array))
        return is_new and array.base is None and id(array) not in self.lent

    def is_stale(self, array: np.ndarray[Any, Any]) -> bool:
        return id(array.base) in self._superseded and id(array) not in self._numbers.followed

    def lend(self, array: np.ndarray[Any, Any]) -> None:
        self.lent.add(id(_owner(array)))

    def share(self, array: np.ndarray[Any, Any]) -> None:
        """A tensor is made on the array's memory. Torch may write to it, if numpy never comes back to it."""
        self.lend(array)
        self.shared.setdefault(id(_owner(array)), (array, array_state(array)))

    def written_through(self, tensor: Tensor) -> None:
        """The write may happen to leave the bytes as they are this time, so comparing them is not enough."""
        for array in (*self.arrays, *(array for array, _ in self.shared.values())):
            if is_on(array, tensor):
                self._written.add(id(_owner(array)))

    def _must_stay(self, array: np.ndarray[Any, Any], state: tuple[Any, ...]) -> None:
        def verify() -> None:
            if id(_owner(array)) in self._written or array_state(array) != state:
                old = self._world.old.get(id(array))
                name = f"the numpy array {old.path}" if old else "a numpy array whose memory a tensor shares"
                self._world.refuse(f"the program writes to {name}", "Use a tensor alone.")

        self._world.at_end.append(verify)

    # Writes

    def writing(self, container: Any) -> Old | None:
        old = self._world.find(container)
        if old and old.before is None:
            old.before = items_of(container)
        return old

    def dropping(self, thing: Any) -> None:
        """Lasting state is about to lose `thing`. A replay would run its finaliser only with the effects."""
        if _C.type_attribute(type(thing), "__del__") is not MISSING and kinds.is_mutable_type(type(thing)):
            self._world.refuse(f"the program lets go of a {type(thing).__name__}, which has a __del__")

    def store(self, mapping: dict[Any, Any], key: Any, item: Any) -> None:
        if old := self.writing(mapping):
            self.dropping(_C.item(mapping, key))
            if type(key) is not str and self._key(key) is MISSING:
                self.whole(mapping)
            old.known.add(key)
            self._world.updates.wrote(mapping, key)
            self._world.effect(base_of(mapping).__setitem__, mapping, key, item)

    def delete(self, mapping: dict[Any, Any], key: Any) -> None:
        self.member(mapping, key)
        if dict.__contains__(mapping, key) and (old := self.writing(mapping)):
            self.dropping(_C.item(mapping, key))
            old.known.add(key)
            self._world.updates.wrote(mapping, key)
            self._world.effect(base_of(mapping).__delitem__, mapping, key)

    def append(self, method: Any, container: Any, *args: Any) -> None:
        """A change that does not depend on what the container holds."""
        if self.writing(container):
            self._world.updates.wrote(container)
            self._world.effect(method, container, *args)

    def rewrite(self, container: Any) -> Pending:
        """Any other change: all is read before it, and all is written after."""
        old = self._world.find(container)
        if old is None:
            return None
        self._world.updates.wrote(container)
        self._world.updates.rewrites_shared |= old.is_pinned
        self.whole(container)
        self.writing(container)
        return lambda _: self._world.effect(refill, container, items_of(container))

    def store_cell(self, cell: types.CellType, item: Any) -> None:
        if old := self._world.find(cell):
            self.dropping(_C.cell_contents(cell))
            old.whole, old.before = True, ()
            self._world.updates.wrote(cell)
            if item is MISSING:
                self._world.effect(delattr, cell, "cell_contents")
            else:
                self._world.effect(setattr, cell, "cell_contents", item)
