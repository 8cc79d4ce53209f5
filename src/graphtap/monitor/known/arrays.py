"""numpy. An array is a constant, guarded by its bytes, unless it is followed like a number that
varies.

Followed arrays are those drawn at random, made from tensors, or seen to change. What numpy computes
from them becomes a node. A write is replayed on a copy, so it ends the life of the array's views.
Memory that an array and a tensor share is never written.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphtap import _C
from graphtap.graph import Varies
from graphtap.graph.trees import all_leaves, leaves
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.output import unobserved
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import row
from graphtap.monitor.state import kinds
from graphtap.monitor.state.numbers import Pending

_NOT_PURE = (
    "load save savez savez_compressed savetxt loadtxt genfromtxt fromfile tofile dump memmap"
).split()
_NOT_PURE += "seterr seterrcall setbufsize set_printoptions".split()
_REDUCTIONS = (
    np.mean,
    np.sum,
    np.std,
    np.median,
    np.max,
    np.min,
    np.argmax,
    np.argmin,
    np.argsort,
    np.stack,
)
_LARGEST_WRITTEN = 1 << 20  # bytes; each write copies them all


@row(of=(np.ndarray, np.generic, np.ufunc, type(np.sum)))
def numpy_call(context: Context, call: Call) -> Pending:
    callee = call.args[0] if call.function.__name__ == "__call__" else call.function
    context.containers.arrays.settings.guard()
    context.tensors.warned.numpy_begins()
    is_callback = any(map(_may_run_python, all_leaves(call.values)))
    if (
        is_callback
        or callee.__name__ in _NOT_PURE
        or "random" in str(getattr(callee, "__module__", ""))
    ):
        context.builder.refuse(f"the program calls numpy's {callee.__name__}")
    if "out" in call.kwargs or not all(map(kinds.is_plain, call.kwargs.values())):
        pure(context, call)
        return None
    context.use(*call.kwargs.values())
    args = call.args[1:] if callee is not call.function else call.args
    keeps_shape = isinstance(callee, np.ufunc) or callee.__name__ in ("astype", "copy")
    if leaves(args, Tensor) and context.builder.strict and call.is_direct and _are_data(args):
        function = partial(callee, **call.kwargs)
        # It gives a tensor.
        if isinstance(callee, np.ufunc) and len(args) == callee.nin and Tensor in map(type, args):
            context.replace(call, context.calls.call_sealed, callee, args, call.kwargs)
            return None
        if callee in (np.array, np.asarray) or (
            callee in _REDUCTIONS and not isinstance(args[0], Tensor)
        ):
            context.replace(call, unobserved, function, *args)
            context.must_not_raise = callee.__name__
            return partial(_result_of_tensors, context, function, args)
    return compute(
        context, partial(callee, **call.kwargs) if call.kwargs else callee, args, keeps_shape
    )


def _may_run_python(thing: object) -> bool:
    """Beneath numpy's own Python, nothing is watched."""
    kind = type(thing)
    if kinds.is_mutable_type(kind) and not issubclass(kind, Tensor | type | int | float | str):
        return not (kinds.is_plain(thing) or kind.__module__.startswith("numpy"))
    return kind in (FunctionType, MethodType, partial)


def tensor_with_array(
    context: Context, function: Callable[..., object], tensor: Tensor, array: object
) -> Pending:
    """Torch leaves such an operator to numpy, which wraps its result.

    It is done here, and the program's is idle.
    """
    result = context.calls.call_sealed(function, (tensor, array), {})
    for depth in (0, 1):
        _C.replace_operand(depth, np.ones(1, int))
    return lambda _: result


def _are_data(
    args: tuple[object, ...], kinds_of_data: tuple[type, ...] = (Tensor, np.ndarray)
) -> bool:
    """Whether numpy runs none of the user's Python on these."""
    return all(
        kinds.is_plain(leaf)
        or (type(leaf) in kinds_of_data and leaf.dtype != object)
        or type(leaf) is type
        for leaf in all_leaves(args)
    )


def _result_of_tensors(
    context: Context, function: Callable[..., object], args: tuple[object, ...], result: object
) -> object:
    if not _are_data((result,), (np.ndarray,)) or any(result is leaf for leaf in all_leaves(args)):
        context.builder.refuse("the program keeps tensors in a numpy array")
    context.tensors.arguments(args, {})
    with torch._C.DisableTorchFunction():
        return _follow(context, function, args, result, Varies.WITH_DATA)


def _with_tensors(
    context: Context,
    function: Callable[..., object],
    args: tuple[object, ...],
    earlier: Any,
    result: object,
) -> object:
    """numpy has either called the tensors' own methods, which are recorded, or read
    their memory.
    """
    is_argument = type(result) is np.ndarray and any(
        np.may_share_memory(result, a) for a in leaves(args, np.ndarray)
    )
    if (
        result is None
        or is_argument
        or isinstance(result, tuple | list)
        or not _are_data((result,), (np.ndarray,))
    ):
        return context.use(*args)
    context.tensors.shared_arrays.unseen_read = earlier
    return _result_of_tensors(context, function, args, result)


def _follow(
    context: Context,
    function: Callable[..., object],
    args: tuple[object, ...],
    result: object,
    varies: Varies | None,
) -> object:
    value = context.builder.recorder.compute(function, args, result, varies)
    value.node.marks |= {"opaque"}
    context.tensors.warned.numpy_recorded(value.node)
    return context.numbers.result(value)


def follows_write(
    context: Context, write: Callable[..., object], array: object, *operands: object
) -> bool:
    """numpy is about to run `write(array, *operands)`.

    True if that is seen to; if it varies, the array is followed.
    """
    if type(array) is not np.ndarray or not context.builder.strict:
        return False
    containers, followed, args = context.containers, context.numbers.followed, (array, *operands)
    if not (
        containers.arrays.is_own(array)
        and array.nbytes <= _LARGEST_WRITTEN
        and _are_data(args, (np.ndarray,))
    ):
        return False
    if not any(
        containers.arrays.is_followed(leaf) or context.numbers.is_data(leaf)
        for leaf in all_leaves(args)
    ):
        context.use(*operands)
        return True
    context.tensors.arguments(operands, {})
    shape_varies = followed[id(array)].varies if id(array) in followed else Varies.NEVER
    value = context.builder.recorder.compute(partial(_on_copy, write), args, array, shape_varies)
    value.node.marks |= {"opaque"}
    context.tensors.warned.numpy_will_run(value.node)
    containers.arrays.supersede(array, value)
    context.must_not_raise = "a write to a numpy array"
    return True


def _on_copy(
    write: Callable[..., object], array: NDArray[np.generic], *operands: object
) -> NDArray[np.generic]:
    write(copy := array.copy("K"), *operands)
    return copy


def _is_new(context: Context, result: object) -> None:
    if type(result) is np.ndarray and id(result) not in context.builder.tracked:
        context.note_created(result)


def compute(
    context: Context, function: Callable[..., object], args: tuple[object, ...], keeps_shape: bool
) -> Pending:
    """numpy is about to compute `function(*args)`."""
    context.containers.arrays.settings.guard()
    context.tensors.warned.numpy_begins()
    numbers, found, use_arguments = context.numbers, all_leaves(args), partial(context.use, *args)
    if context.builder.strict and leaves(args, Tensor) and _are_data(args):
        return context.either(
            partial(
                _with_tensors, context, function, args, context.tensors.shared_arrays.unseen_read
            ),
            use_arguments,
        )
    followed = [
        leaf
        for leaf in found
        if context.containers.arrays.is_followed(leaf) or id(leaf) in numbers.followed
    ]
    if not followed or not all(
        kinds.is_plain(leaf) or isinstance(leaf, np.ndarray | type) for leaf in found
    ):
        context.use(*args)
        return partial(_is_new, context)
    context.tensors.arguments(args, {})
    has_data = any(map(numbers.is_data, followed))
    arrays = [numbers.followed[id(leaf)] for leaf in followed if type(leaf) is np.ndarray]

    def record(result: Any) -> object:
        is_several = isinstance(result, tuple) and {type(part) for part in result} == {np.ndarray}
        if is_several and arrays and not any(part is leaf for part in result for leaf in found):
            recorder = context.builder.recorder
            whole = recorder.compute(function, args, (), Varies.WITH_DATA)
            whole.node.marks |= {"opaque"}
            context.tensors.warned.numpy_recorded(whole.node)
            recorder.check(recorder.compute(len, (whole,), len(result)))
            for index, part in enumerate(result):
                _follow(context, operator.getitem, (whole, index), part, Varies.WITH_DATA)
            return None
        if result is found[0] and getattr(
            getattr(function, "func", function), "__name__", ""
        ).startswith("as"):
            return None  # asarray() and its like had nothing to convert
        is_array = type(result) is np.ndarray and not any(result is leaf for leaf in found)
        is_array = is_array and (bool(arrays) or (has_data and result.base is None))
        if not is_array and (
            result is None
            or not kinds.is_plain(tuple(all_leaves(result)) if type(result) is list else result)
        ):
            context.use(*args)  # it wrote to an argument, or gave what we do not follow
            return _is_new(context, result)
        varies = (
            max(array.varies for array in arrays)
            if is_array and arrays and keeps_shape
            else Varies.WITH_DATA
        )
        return _follow(context, function, args, result, varies if arrays else None)

    return context.either(record, use_arguments)
