"""Rows for builtins that compute with values and go through iterables."""

from __future__ import annotations

import ast
import bisect
import builtins
import collections
import copy
import functools
import gc
import itertools
import math
import operator
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.graph.subclasses import is_subclass
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.arrays import compute
from graphtap.monitor.known.callbacks import allow_callback
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import DICTS, row, without_effects
from graphtap.monitor.state import kinds
from graphtap.monitor.state.builder import RecordingBuilder, TrackedObject
from graphtap.monitor.state.kinds import CONTAINERS
from graphtap.monitor.state.numbers import Pending


@row(
    type(None),
    slice,
    super,
    object,
    staticmethod,
    classmethod,
    property,
    functools.partial,
    types.MethodType,
)
@row(types.SimpleNamespace, operator.is_, operator.is_not, sys.exc_info, sys.exception)
@row(
    of=(object, type, BaseException),
    named="__init__ __init_subclass__ __subclasshook__ with_traceback mro",
)
@row(of=(types.FunctionType, property, classmethod, staticmethod), named="__get__")
@row(torch._C._FunctionBase)
@row(of=types.GenericAlias, named="__new__")
@row(of=property, named="__set__ __init__")
@row(of=(types.GeneratorType,), named="close")
@row(
    of=torch._C,
    named=(
        "_has_torch_function _has_torch_function_unary "
        "_has_torch_function_variadic _log_api_usage_once"
    ),
)
@row(
    of=torch._C,
    named="_get_tracing_state _is_tracing _are_functorch_transforms_active _get_dispatch_mode",
)
@row(
    of=torch._C,
    named="_len_torch_dispatch_stack _len_torch_function_stack _is_torch_function_mode_enabled",
)
@row(
    of=torch._C,
    named=(
        "_set_grad_enabled is_grad_enabled is_inference_mode_enabled "
        "_InferenceMode _is_fwd_grad_enabled"
    ),
)
@row(of=torch._C, named="_stash_obj_in_tls _remove_obj_from_tls")
@row(of=torch._C._ImperativeEngine, named="is_checkpoint_valid")
@row(
    of=torch._C,
    named="DisableTorchFunctionSubclass _is_torch_function_enabled _get_dispatch_stack_at",
)
@row(
    of=torch._C._functorch,
    named="unwrap_if_dead is_functorch_wrapped_tensor is_batchedtensor peek_interpreter_stack",
)
@row(
    of=torch._C._dynamo.eval_frame,
    named="set_eval_frame get_eval_frame_callback set_skip_guard_eval_unsafe",
)
@row(*(vars(torch._C._InferenceMode)[name].__func__ for name in ("__enter__", "__exit__")))
@row(of=torch._C.DisableTorchFunctionSubclass)
@without_effects
def _reads_nothing(context: Context, call: Call) -> None:
    """Its result depends on the identity of its arguments at most, and on settings that are always
    guarded.
    """


@row(
    of=math,
    named=" ".join(name for name in dir(math) if callable(getattr(math, name)) and name[0] != "_"),
)
@row(of=builtins, named="abs round pow sum int float bool")
@row(
    of=operator,
    named="add sub mul truediv floordiv mod pow neg abs lt le gt ge eq ne and_ or_ xor matmul",
)
@without_effects
def _arithmetic(context: Context, call: Call) -> Pending:
    if call.function in (int, float) and len(call.args) == 1 and isinstance(call.args[0], Tensor):
        return _converts_tensor(context, call.args[0])
    is_simple = call.is_direct and len(call.args) == 1 and not call.kwargs
    if (
        is_simple
        and call.function in _OF_A_FLOAT
        and type(call.args[0]) in (Tensor, torch.nn.Parameter)
    ):
        _C.replace_callee(lambda *_: watch.relay_converted(call.function, *call.args))
        return None
    if is_simple and call.function in _FOLDS and type(call.args[0]) is types.GeneratorType:
        _C.replace_callee(lambda *_: _FOLDS[call.function](*call.args))
        return context.containers.scan(call.args[0])
    if not call.kwargs and any(map(context.containers.arrays.is_followed, call.args)):
        return compute(context, call.function, call.args, keeps_shape=False)
    for argument in call.args:
        if type(argument) is list:
            context.containers.scan(argument)
    if not call.kwargs and context.numbers.among(call.args):
        return context.numbers.compute(
            call.function, call.args, call.function in (min, max, pow, operator.pow)
        )
    return pure(context, call)


_OF_A_FLOAT = {
    getattr(math, name)
    for name in (
        "isnan isinf isfinite sqrt exp log log2 log10 log1p fabs sin cos tan tanh acos"
    ).split()
}
_FOLDS: dict[object, Callable[..., object]] = {
    sum: watch.relay_summed,
    min: functools.partial(watch.relay_folded, min),
    max: functools.partial(watch.relay_folded, max),
}


def _converts_tensor(context: Context, tensor: Tensor) -> Pending:
    if is_subclass(tensor):  # its own Python gives the number
        return None
    tensors = context.tensors
    tensors.claimed, tensors.converted = tensor, None

    def deliver(_: object) -> object:
        tensors.claimed = None
        return tensors.converted

    return deliver


@row(of=torch.Size, named="numel")
@without_effects
def _product(context: Context, call: Call) -> Pending:
    return _arithmetic(context, Call(math.prod, call.args, {}))


@row(min, max, bisect.bisect_left, bisect.bisect_right)
@without_effects
def _extreme(context: Context, call: Call) -> Pending:
    return calls_back(context, call) if call.kwargs else _arithmetic(context, call)


@row(sorted, map, filter, functools.reduce, of=re.Pattern, named="sub subn")
@row(of=itertools, named="accumulate starmap takewhile dropwhile filterfalse groupby compress")
def calls_back(context: Context, call: Call) -> None:
    callbacks = [
        value for value in call.values if callable(value) and not isinstance(value, torch.nn.Module)
    ]
    # It only hands items on.
    if call.function is map and call.args and kinds.is_python(call.args[0]):
        goes_through(context, call._replace(args=call.args[1:]))
        return
    for callback in callbacks:
        allow_callback(context, callback)
    pure(context, call)


@row(reversed, collections.deque, torch.Size, types.MappingProxyType)
@row(
    of=itertools,
    named="chain islice repeat cycle product permutations combinations zip_longest pairwise tee",
)
@row(of=itertools, named="combinations_with_replacement batched")
@row(of=(tuple, torch.Size), named="__new__ __iter__ __len__ __getitem__ __add__")
@row(of=(*CONTAINERS, *DICTS), named="__new__ __iter__ __reversed__ keys values items copy")
@row(of=types.GeneratorType, named="send throw __next__")
@without_effects
def goes_through(context: Context, call: Call) -> None:
    for argument in call.values:
        context.containers.scan(argument)


@row(enumerate, zip, list, tuple)
@without_effects
def _goes_through_arrays_too(context: Context, call: Call) -> None:
    is_array = [
        call.is_direct and context.containers.arrays.is_followed(part) and part.ndim > 0
        for part in call.args
    ]
    parts = tuple(
        watch.relay_indexed(part) if flag else part for part, flag in zip(call.args, is_array)
    )
    goes_through(context, call._replace(args=parts))
    if any(is_array):
        _C.replace_callee(lambda *_, **__: watch.relay(call.function, *parts, **call.kwargs))


@row(iter, next)
def _iterates(context: Context, call: Call) -> Pending:
    if call.function is iter and len(call.args) > 1:
        allow_callback(context, call.args[0])
    if (
        call.function is next
        and type(call.args[0]) in _PEEKABLE
        and (tracked := context.builder.tracked.get(id(call.args[0])))
    ):
        return _advances(context, tracked)
    return goes_through(context, Call(None, call.args[:1], {}))


_PEEKABLE: tuple[type, ...] = (
    itertools.count,
    type(iter(())),
    type(iter(range(0))),
    type(iter([])),
)


def _peek(iterator: Any, ahead: int) -> object:
    if type(iterator) is itertools.count:  # which 3.14 cannot copy
        twin = itertools.count(*ast.literal_eval(f"[{repr(iterator)[len('count(') : -1]}]"))
    else:
        twin = copy.copy(iterator)
    return next(itertools.islice(twin, ahead, None), MISSING)


def _advances(context: Context, tracked: TrackedObject) -> Pending:
    """`next` of an iterator from before the call: a guard looks ahead in a copy, and an effect
    moves the real one.
    """
    builder, ahead, found = context.builder, len(tracked.known), _peek(tracked.thing, 0)
    tracked.known.add(ahead)
    builder.effect(next, tracked.thing, None)
    for source in gc.get_referents(tracked.thing):
        builder.at_end.append(functools.partial(_must_be_unwritten, builder, source))
    tagged = builder.load_number(_peek, (tracked.operand, ahead), found, f"next({tracked.path})")
    if tagged is None:
        builder.load(_peek, (tracked.operand, ahead), found, f"next({tracked.path})", False)
    return None if tagged is None else lambda _: tagged


def _must_be_unwritten(builder: RecordingBuilder, source: object) -> None:
    if (tracked := builder.tracked.get(id(source))) and tracked.before is not None:
        builder.refuse(
            f"the program changes {tracked.path} while it takes items from an iterator over it"
        )


@row(*DICTS)
@without_effects
def makes_dict(context: Context, call: Call) -> Pending:
    for argument in call.args:
        if callable(argument) and call.function is collections.defaultdict:
            allow_callback(context, argument)
        elif isinstance(argument, dict):
            context.containers.scan(argument)
        else:
            context.reads_pairs(argument)
    return context.uses_keys


@row(len)
@row(of=(*CONTAINERS, *DICTS), named="__len__")
@without_effects
def _length(context: Context, call: Call) -> Pending:
    (thing,) = call.args
    if isinstance(thing, Tensor):
        return _converts_tensor(context, thing)
    if context.containers.arrays.is_followed(thing):
        return compute(context, len, (thing,), keeps_shape=False)
    is_python = call.function is len and kinds.is_python(
        _C.type_attribute(context.builder.guard_type(thing), "__len__")
    )
    if isinstance(thing, CONTAINERS) and not is_python:
        return context.containers.size(thing)
    return None if is_python else context.containers.scan(thing)
