"""numpy. An array is a constant, guarded by its bytes, unless it is followed like a number that varies.

Followed arrays are those drawn at random, made from tensors, or seen to change. What numpy computes
from them becomes a node. They are never written, nor are tensors on their memory.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from graphtap.graph import Varies
from graphtap.graph.trees import all_leaves
from graphtap.monitor import kinds
from graphtap.monitor.known.table import Call, row
from graphtap.monitor.known.values import pure
from graphtap.monitor.numbers import Pending

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor

_NOT_PURE = "load save savez savez_compressed savetxt loadtxt genfromtxt fromfile tofile dump memmap seterr".split()


@row(of=(np.ndarray, np.ufunc, type(np.sum)))
def numpy_call(monitor: Monitor, call: Call) -> Pending:
    callee = call.args[0] if call.function.__name__ == "__call__" else call.function
    is_callback = any(kinds.is_python(value) for value in call.values)
    if is_callback or callee.__name__ in _NOT_PURE or "random" in str(getattr(callee, "__module__", "")):
        monitor.world.refuse(f"the program calls numpy's {callee.__name__}")
    if "out" in call.kwargs or not all(map(kinds.is_plain, call.kwargs.values())):
        pure(monitor, call)
        return None
    monitor.on_use(0, *call.kwargs.values())
    args = call.args[1:] if callee is not call.function else call.args
    keeps_shape = isinstance(callee, np.ufunc) or callee.__name__ in ("astype", "copy")
    return compute(monitor, partial(callee, **call.kwargs) if call.kwargs else callee, args, keeps_shape)


def compute(monitor: Monitor, function: Callable[..., Any], args: tuple[Any, ...], keeps_shape: bool) -> Pending:
    """numpy is about to compute `function(*args)`."""
    numbers, found = monitor.numbers, all_leaves(args)
    followed = [leaf for leaf in found if monitor.containers.is_followed(leaf) or id(leaf) in numbers.followed]
    if not followed or not all(kinds.is_plain(leaf) or isinstance(leaf, np.ndarray | type) for leaf in found):
        monitor.on_use(0, *args)
        return lambda result: (
            monitor.born(result) if type(result) is np.ndarray and id(result) not in monitor.world.old else None
        )
    monitor.tensors.arguments(args, {})
    arrays = [numbers.followed[id(leaf)] for leaf in followed if type(leaf) is np.ndarray]

    def record(result: Any) -> Any:
        is_array = type(result) is np.ndarray and bool(arrays) and not any(result is leaf for leaf in found)
        if not is_array and (result is None or not kinds.is_plain(tuple(result) if type(result) is list else result)):
            return monitor.on_use(0, *args)  # it wrote to an argument, or gave what we do not follow
        varies = max(array.varies for array in arrays) if is_array and keeps_shape else Varies.WITH_DATA
        value = monitor.world.recorder.compute(function, args, result, varies if arrays else None)
        value.node.marks |= {"opaque"}
        return numbers.result(value)

    return record
