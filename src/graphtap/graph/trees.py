"""Nested containers, and objects taken apart so that their tensors can be named and replaced."""

from __future__ import annotations

import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from graphtap import _C

T = TypeVar("T")

MAX_DEPTH = 64
_CLOSED = (type, types.ModuleType, types.FunctionType, enum.Enum, torch.nn.Module, torch.Tensor)


@dataclass(eq=False)
class Record:
    """An instance of `cls`: its attributes and, if it is a dict too, its entries."""

    cls: Any
    attributes: dict[str, object]
    entries: dict[object, object]


def _map_rare(function: Callable[[object], object], tree: Any) -> object:
    kind = type(tree)
    if kind is slice:
        return slice(*map_tree(function, (tree.start, tree.stop, tree.step)))
    if kind is Record:
        return Record(
            tree.cls, map_tree(function, tree.attributes), map_tree(function, tree.entries)
        )
    items = map_tree(function, tuple(tree))
    return (
        items
        if kind is torch.Size and any(type(item) is not int for item in items)
        else make_tuple(kind, *items)
    )


class _Leaves(Protocol):
    def __call__(self, tree: object, cls: type[T], /) -> list[T]: ...


# map_tree(function, tree) is a copy with `function` applied to each leaf; a third argument of True
# leaves None, numbers and strings as they are. A torch.Size becomes a tuple if it has to.
map_tree: Callable[..., Any] = partial(_C.map_tree, Record, _map_rare)
# leaves(tree, cls) lists the leaves of that class.
leaves: _Leaves = partial(_C.leaves, Record)


def all_leaves(tree: object) -> list[Any]:
    found: list[object] = []
    map_tree(found.append, tree)
    return found


def make_tuple(cls: Any, *items: Any) -> object:
    """A tuple subclass's instance, without running a constructor written in Python."""
    return (
        cls(items)
        if cls is torch.Size or hasattr(cls, "n_sequence_fields")
        else tuple.__new__(cls, items)
    )


def named_leaves(tree: object, cls: type[T], path: str = "") -> Iterator[tuple[str, T]]:
    """Each leaf of type `cls` with its path, such as `cache.layers.0.keys`."""
    if isinstance(tree, cls):
        yield path, tree
        return
    children: Iterable[tuple[object, object]] = ()
    if isinstance(tree, Record):
        children = (tree.attributes | tree.entries).items()
    elif isinstance(tree, dict):
        children = tree.items()
    elif isinstance(tree, (tuple, list)):
        children = zip(getattr(tree, "_fields", range(len(tree))), tree)
    for key, child in children:
        yield from named_leaves(child, cls, f"{path}.{key}" if path else str(key))


def take_apart(thing: Any, within: tuple[int, ...] = ()) -> object:
    """A tree in which each object that holds tensors, such as a KV cache, is a `Record`."""
    kind = type(thing)
    if issubclass(kind, _CLOSED) or id(thing) in within or len(within) > MAX_DEPTH:
        return thing
    within += (id(thing),)
    if issubclass(kind, (tuple, list)) or kind is dict:
        return (
            map_tree(lambda leaf: take_apart(leaf, within), thing)
            if _is_finite(thing, ())
            else _Whole(thing)
        )
    attributes = attributes_of(thing)
    entries = (
        dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(thing))
        if issubclass(kind, dict)
        else {}
    )
    record = Record(
        kind,
        *({k: take_apart(v, within) for k, v in part.items()} for part in (attributes, entries)),
    )
    return record if leaves(record, torch.Tensor) else thing


@dataclass(eq=False)
class _Whole:
    """Stands for a container that holds itself or nests too deep, so that walks end here."""

    container: object

    def __repr__(self) -> str:
        return "..."


def _is_finite(tree: object, within: tuple[int, ...]) -> bool:
    if not (isinstance(tree, (tuple, list)) or type(tree) is dict):
        return True
    if id(tree) in within or len(within) > MAX_DEPTH:
        return False
    return all(
        _is_finite(item, (*within, id(tree)))
        for item in (tree.values() if type(tree) is dict else tree)
    )


def attributes_of(thing: object) -> dict[str, object]:
    try:
        found = dict(object.__getattribute__(thing, "__dict__"))
    except AttributeError:
        found = {}
    for cls in type(thing).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(thing, name):
                found[name] = slot.__get__(thing)
    return found


def put_together(tree: object) -> Any:
    """The inverse of `take_apart`. It runs none of the classes' Python."""
    if isinstance(tree, _Whole):
        return tree.container
    if isinstance(tree, Record):
        base: Any = next(
            c for c in tree.cls.__mro__ if c in (OrderedDict, dict, types.SimpleNamespace, object)
        )
        thing = base.__new__(tree.cls)
        for key, item in tree.entries.items():
            base.__setitem__(thing, key, put_together(item))
        for name, item in tree.attributes.items():
            object.__setattr__(thing, name, put_together(item))
        return thing
    if type(tree) is dict:
        return {key: put_together(item) for key, item in tree.items()}
    if isinstance(tree, (tuple, list)):
        items = [put_together(item) for item in tree]
        return make_tuple(type(tree), *items) if isinstance(tree, tuple) else items
    return tree
