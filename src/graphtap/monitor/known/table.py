"""The table itself, and how the row of a callable is found."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphtap.monitor.context import Call, Context
from graphtap.monitor.state.numbers import Pending

Row = Callable[[Context, Call], Pending]
ROWS: dict[
    object, Row
] = {}  # by the callable; or by (type, name) for a method; or by (type, None) for the rest of them


def row(*callables: object, of: object = (), named: str = "") -> Callable[[Row], Row]:
    """Register a row for callables, and for the names that it finds in the modules or
    types `of`.
    """

    def register(function: Row) -> Row:
        ROWS.update(dict.fromkeys(callables, function))
        for owner in of if isinstance(of, tuple) else (of,):
            for name in named.split() or [None]:  # type: ignore[list-item]
                if isinstance(owner, type):
                    ROWS[owner, name] = function
                elif hasattr(owner, name):
                    ROWS[getattr(owner, name)] = function
        return function

    return register


WITHOUT_EFFECTS: set[Row] = set()


def without_effects(function: Row) -> Row:
    """Marks a row that asks no more than `use` of every argument, so that C code may call it out of
    our sight.
    """
    WITHOUT_EFFECTS.add(function)
    return function


DICTS: tuple[Any, ...] = (dict, collections.OrderedDict, collections.defaultdict)
SEQUENCES = (list, collections.deque)
VIEWS = tuple(
    type(view) for kind in DICTS[:2] for view in (kind().keys(), kind().values(), kind().items())
)
DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


def unbound(call: Call) -> Call:
    """A call of a bound C method, as a call of its descriptor."""
    function = call.function
    owner = function.__self__
    if owner is None or (
        isinstance(owner, types.ModuleType) and type(function) is types.BuiltinFunctionType
    ):
        return call
    for cls in (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__):
        found = vars(cls).get(function.__name__)
        if found is function:  # __new__, which takes the class as an argument
            return call
        is_for_instances = (
            isinstance(owner, type) and cls in owner.__mro__ and not isinstance(owner, cls)
        )
        if type(found) is types.ClassMethodDescriptorType or (
            type(found) in DESCRIPTORS and not is_for_instances
        ):
            return call._replace(function=found, args=(owner, *call.args))
    return call


def row_of(function: Any) -> Row | None:
    if type(function) in DESCRIPTORS:
        owner = function.__objclass__
    elif function.__name__ == "__new__":
        owner = function.__self__
    else:
        return ROWS.get(function)
    return (
        ROWS.get((owner, function.__name__))
        or ROWS.get((owner, None))
        or _inherited_row(owner, function.__name__)
    )


def _inherited_row(owner: type, name: str) -> Row | None:
    if issubclass(owner, BaseException):
        return ROWS.get((BaseException, name))
    if issubclass(owner, torch.autograd.graph.Node):
        return ROWS.get((torch.autograd.graph.Node, name))
    base = next((base for base in (np.generic, np.dtype) if issubclass(owner, base)), None)
    return ROWS.get((base, None))
