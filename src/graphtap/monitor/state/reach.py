"""What some Python could change, judged from the names in its code and without running it."""

from __future__ import annotations

import dis
import functools
import gc
import logging
import sys
from collections.abc import Iterable, Iterator
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.monitor.state import kinds
from graphtap.monitor.state.attributes import field_of
from graphtap.monitor.state.containers import items_of

HANDLER_MEMBERS = (
    "handle",
    "emit",
    "format",
    "filter",
    "formatter",
    "stream",
    "write",
    "buffer",
    "queue",
    "target",
)
_MOST_OBJECTS = 50_000
_WRAPPERS = (MethodType, functools.partial, property, classmethod, staticmethod, CellType)
_CHANGING_METHODS = frozenset(
    "append appendleft add extend extendleft insert update setdefault pop "
    "popleft popitem remove discard clear sort "
    "reverse rotate move_to_end put put_nowait heappush heappop setitem delitem fill".split()
)


class _Names(NamedTuple):
    used: frozenset[str]
    stored: frozenset[str]
    changes_items: bool


class Reach:
    """The objects that calls of `members` of `root` can get to, by way of any name in the code that
    they get to.

    The code of torch and of the standard library is taken to change nothing but the root's own
    containers.
    """

    def __init__(self, root: object, members: Iterable[str]) -> None:
        self._used, self._stored = {"__call__", *members}, set[str]()
        self._changes_items = not isinstance(root, FunctionType)
        self._found: dict[int, object] = {id(root): root}
        size = None
        while size != (len(self._found), len(self._used)) and not self.is_too_large:
            size = len(self._found), len(self._used)
            parts = [part for thing in [*self._found.values()] for part in self._parts(thing)]
            self._found.update(
                {
                    id(part): part
                    for part in parts
                    if part is not MISSING and not kinds.is_plain(part)
                }
            )

    @property
    def is_too_large(self) -> bool:
        return len(self._found) > _MOST_OBJECTS

    def contents(self) -> Iterator[object]:
        """The objects whose contents it may change."""
        for thing in self._found.values():
            if issubclass(type(thing), Tensor) or (
                self._changes_items and issubclass(type(thing), (*kinds.CONTAINERS, np.ndarray))
            ):
                yield thing
            elif type(thing) is FunctionType and _is_users(thing):
                cells = zip(thing.__code__.co_freevars, thing.__closure__ or ())
                yield from (cell for name, cell in cells if name in self._stored)
            elif not self._used.isdisjoint(("vars", "__dict__")) and not issubclass(
                type(thing), (type, ModuleType)
            ):
                yield _C.instance_dict(thing)

    def attributes(self) -> Iterator[tuple[object, str]]:
        """The names that it may assign, each with the dict, class or object that would hold it."""
        for thing in self._found.values():
            if type(thing) is FunctionType:
                holders: list[object] = [thing.__globals__] if _is_users(thing) else []
            else:
                holders = [thing, type(thing), _C.instance_dict(thing)]
            for holder in holders:
                yield from ((holder, name) for name in self._stored if _has(holder, name))

    def _parts(self, thing: Any) -> Iterable[object]:
        kind = type(thing)
        if kind is FunctionType:
            return self._parts_of_function(thing) if _is_users(thing) else ()
        if issubclass(kind, _WRAPPERS):
            return [part for part in gc.get_referents(thing) if not isinstance(part, type)]
        if kind is BuiltinFunctionType:
            return [thing.__self__]
        # A stream may pass its text on to a logger.
        if thing is logging or issubclass(kind, logging.Logger):
            self._used.update(HANDLER_MEMBERS)
            return _all_handlers()
        if issubclass(kind, Tensor) or (
            issubclass(kind, ModuleType) and not _is_users_module(thing)
        ):
            return ()
        return [*_items(thing), *self._members(thing)]

    def _parts_of_function(self, function: FunctionType) -> list[object]:
        names = _names_in(function.__code__)
        self._used |= names.used
        self._stored |= names.stored
        self._changes_items |= names.changes_items
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return [
            *(_C.item(function.__globals__, name) for name in names.used),
            *(function.__closure__ or ()),
            *defaults,
        ]

    def _members(self, thing: Any) -> Iterator[object]:
        cls = thing if issubclass(type(thing), type) else type(thing)
        spaces = [vars(base) for base in cls.__mro__ if kinds.is_mutable_type(base)]
        for space in (_C.instance_dict(thing), *spaces):
            for name in () if space is MISSING else self._used.intersection(space):
                member = space[name]
                yield (
                    field_of(member, thing)
                    if type(member) is MemberDescriptorType and cls is not thing
                    else member
                )


def _all_handlers() -> list[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return [
        handler
        for logger in loggers
        if isinstance(logger, logging.Logger)
        for handler in logger.handlers
    ]


def _items(thing: Any) -> Iterable[object]:
    kind = type(thing)
    if issubclass(kind, dict):
        return [*dict.values(thing)]
    if issubclass(kind, tuple):
        return tuple.__iter__(thing)
    return items_of(thing) if issubclass(kind, kinds.CONTAINERS) else ()


def _has(holder: Any, name: str) -> bool:
    if issubclass(type(holder), dict):
        return dict.__contains__(holder, name)
    if issubclass(type(holder), type):
        return name in vars(holder)
    return type(_C.type_attribute(type(holder), name)) is MemberDescriptorType


def _is_users(function: FunctionType) -> bool:
    return watch.origin(function.__code__.co_filename) is watch.Origin.USER


def _is_users_module(module: ModuleType) -> bool:
    package = str(vars(module).get("__name__")).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("torch", "numpy")


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    instructions = list(dis.get_instructions(code))
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    used = set(code.co_names)
    stores = (
        "STORE_ATTR",
        "DELETE_ATTR",
        "STORE_GLOBAL",
        "DELETE_GLOBAL",
        "STORE_DEREF",
        "DELETE_DEREF",
    )
    stored = {instruction.argval for instruction in instructions if instruction.opname in stores}
    if not used.isdisjoint(("getattr", "setattr")):
        texts = {constant for constant in code.co_consts if type(constant) is str}
        used |= texts
        stored |= texts if "setattr" in used else set()
    changes_items = not _CHANGING_METHODS.isdisjoint(used) or any(
        map(_changes_an_item, instructions)
    )
    return _Names(
        frozenset(used).union(*(names.used for names in inner)),
        frozenset(stored).union(*(names.stored for names in inner)),
        changes_items or any(names.changes_items for names in inner),
    )


def _changes_an_item(instruction: dis.Instruction) -> bool:
    is_in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    return is_in_place or instruction.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
