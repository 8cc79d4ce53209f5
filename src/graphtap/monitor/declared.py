"""What users can tell us about their functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from graphtap.graph.trees import all_leaves, leaves, map_tree
from graphtap.monitor import kinds
from graphtap.monitor.known import values
from graphtap.monitor.known.table import Call, Row
from graphtap.monitor.numbers import Pending

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor

P = ParamSpec("P")
R = TypeVar("R")


class Declared:
    """Calls its function. The monitor treats the call as `row` says."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], row: Row) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.row = row

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def pure(function: Callable[P, R]) -> Callable[P, R]:
    """Promise that the function's result depends only on its arguments, and that it changes nothing.

    Given plain values, its result becomes a constant of the trace. Given tensors, replay calls it again.
    """
    return Declared(function, _pure)


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Keep a function out of replay: it, and the functions that are running when it is called, always run."""
    return Declared(function, _eager)


def _pure(monitor: Monitor, call: Call) -> Pending:
    world, function, calls = monitor.world, call.function.__wrapped__, monitor.calls
    world.hold_fast(call.function)
    if leaves(call.values, Tensor):
        monitor.containers.use(leaves(call.values, torch.Size))  # in a graph these would be plain tuples
        monitor.replace(call, calls.call_sealed, function, call.args, call.kwargs)
        return None
    values.pure(monitor, call)
    map_tree(world.hold_fast, call.values)
    monitor.replace(call, function, *call.args, **call.kwargs)

    def keep(result: Any) -> Any:
        for leaf in all_leaves(result):
            if not kinds.is_plain(leaf):
                world.pin(leaf, f"{function.__name__}()")
        return map_tree(lambda leaf: leaf, result)  # a copy

    return keep


def _eager(monitor: Monitor, call: Call) -> None:
    monitor.world.refuse(f"{call.function.__name__} is marked graphtap.eager", "")
