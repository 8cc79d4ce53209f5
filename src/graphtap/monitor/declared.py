"""What users can tell us about their functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from graphtap.graph.trees import all_leaves, leaves, map_tree
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.table import Row
from graphtap.monitor.state import kinds
from graphtap.monitor.state.numbers import Pending

P = ParamSpec("P")
R = TypeVar("R")


class Declared:
    """Calls its function. The monitor treats the call as `row` says."""

    __wrapped__: Callable[..., object]

    def __init__(self, function: Callable[..., object], row: Row) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.row = row

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self, instance)


def pure(function: Callable[P, R]) -> Callable[P, R]:
    """Promise that the function's result depends only on its arguments, and that it changes
    nothing.

    Given plain values, its result becomes a constant of the trace. Given tensors, replay calls it
    again.
    """
    return Declared(function, _pure)


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Keep a function out of replay: it, and the functions that are running when it is called,
    always run.
    """
    return Declared(function, _eager)


def _pure(context: Context, call: Call) -> Pending:
    builder, function, calls = context.builder, call.function.__wrapped__, context.calls
    builder.guard_identity(call.function)
    if leaves(call.values, Tensor):
        if builder.recorder.interventions:  # which would not see the calls inside
            builder.refuse(
                f"{function.__name__} is marked graphtap.pure, under patch or extract", ""
            )
        # In a graph these would be plain tuples.
        context.containers.use(leaves(call.values, torch.Size))
        context.replace(call, calls.call_sealed, function, call.args, call.kwargs)
        return None
    context.use(*call.values)
    map_tree(builder.guard_identity, call.values)
    context.replace(call, function, *call.args, **call.kwargs)

    def keep(result: object) -> object:
        for leaf in all_leaves(result):
            if not kinds.is_plain(leaf):
                builder.track_by_identity(leaf, f"{function.__name__}()")
        return map_tree(lambda leaf: leaf, result)  # a copy

    return keep


def _eager(context: Context, call: Call) -> None:
    context.builder.refuse(f"{call.function.__name__} is marked graphtap.eager", "")
