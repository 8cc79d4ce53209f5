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
import os
import re
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.monitor import kinds
from graphtap.monitor.kinds import CONTAINERS
from graphtap.monitor.known.table import DICTS, SEQUENCES, VIEWS, Call, row, without_effects
from graphtap.monitor.numbers import Pending
from graphtap.monitor.world import Old, World

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor


@row(type(None), slice, super, object, staticmethod, classmethod, property, functools.partial, types.MethodType)
@row(types.SimpleNamespace, operator.is_, operator.is_not, sys.exc_info, sys.exception)
@row(of=(object, type, BaseException), named="__init__ __init_subclass__ __subclasshook__ with_traceback mro")
@row(of=(types.FunctionType, property, classmethod, staticmethod), named="__get__")
@row(torch._C._FunctionBase)
@row(of=property, named="__set__ __init__")
@row(of=(types.GeneratorType,), named="close")
@row(
    of=torch._C, named="_has_torch_function _has_torch_function_unary _has_torch_function_variadic _log_api_usage_once"
)
@row(of=torch._C, named="_get_tracing_state _is_tracing _are_functorch_transforms_active _get_dispatch_mode")
@row(of=torch._C, named="_len_torch_dispatch_stack _len_torch_function_stack _is_torch_function_mode_enabled")
@row(
    of=torch._C, named="_set_grad_enabled is_grad_enabled is_inference_mode_enabled _InferenceMode _is_fwd_grad_enabled"
)
@row(of=torch._C, named="_stash_obj_in_tls _remove_obj_from_tls")
@row(of=torch._C._ImperativeEngine, named="is_checkpoint_valid")
@row(of=torch._C, named="DisableTorchFunctionSubclass _is_torch_function_enabled _get_dispatch_stack_at")
@row(of=torch._C._functorch, named="unwrap_if_dead is_functorch_wrapped_tensor is_batchedtensor peek_interpreter_stack")
@row(of=torch._C._dynamo.eval_frame, named="set_eval_frame get_eval_frame_callback set_skip_guard_eval_unsafe")
@row(*(vars(torch._C._InferenceMode)[name].__func__ for name in ("__enter__", "__exit__")))
@row(of=torch._C.DisableTorchFunctionSubclass)
@without_effects
def _reads_nothing(monitor: Monitor, call: Call) -> None:
    """Its result depends on the identity of its arguments at most, and on settings that are always guarded."""


@row(of=builtins, named="ascii ord chr bin hex oct all any range complex bytes frozenset set divmod")
@row(of=operator, named="index not_ truth contains concat countOf indexOf invert inv pos")
@row(of=(int, float, complex, str, bytes, range, frozenset, slice, np.dtype, re.Pattern, re.Match))
@row(of=(torch.dtype, torch.device, operator.itemgetter, *VIEWS))
@row(of=(tuple, torch.Size, *SEQUENCES), named="index count __contains__")
@row(of=(object, tuple, list, *DICTS), named="__eq__ __ne__ __hash__ __repr__ __str__ __format__")
@row(of=set, named="copy union intersection difference symmetric_difference issubset issuperset isdisjoint")
@row(
    torch.device,
    torch.finfo,
    torch.iinfo,
    torch.promote_types,
    torch.can_cast,
    sys.intern,
    os.fspath,
    np.dtype,
    operator.attrgetter,
)
@row(operator.itemgetter, itertools.count, torch._C._has_storage)
@row(of=(itertools.chain, *DICTS), named="from_iterable fromkeys")
@row(of=torch._C._nn, named="_parse_to")
@without_effects
def pure(monitor: Monitor, call: Call) -> None:
    for argument in call.values:
        monitor.containers.use(argument)


@row(of=math, named=" ".join(name for name in dir(math) if callable(getattr(math, name)) and name[0] != "_"))
@row(of=builtins, named="abs round pow sum int float bool")
@row(of=operator, named="add sub mul truediv floordiv mod pow neg abs lt le gt ge eq ne and_ or_ xor matmul")
@without_effects
def _arithmetic(monitor: Monitor, call: Call) -> Pending:
    if call.function in (int, float) and len(call.args) == 1 and isinstance(call.args[0], Tensor):
        return _converts_tensor(monitor, call.args[0])
    is_simple = call.is_direct and len(call.args) == 1 and not call.kwargs
    if is_simple and call.function in _OF_A_FLOAT and type(call.args[0]) in (Tensor, torch.nn.Parameter):
        _C.replace_callee(lambda *_: watch.relay_converted(call.function, *call.args))
        return None
    if is_simple and call.function in _FOLDS and type(call.args[0]) is types.GeneratorType:
        _C.replace_callee(lambda *_: _FOLDS[call.function](*call.args))
        return monitor.containers.scan(call.args[0])
    if not call.kwargs and any(map(monitor.containers.is_followed, call.args)):
        return monitor.on_array(call.function, *call.args)
    for argument in call.args:
        if type(argument) is list:
            monitor.containers.scan(argument)
    if not call.kwargs and monitor.numbers.among(call.args):
        return monitor.numbers.compute(call.function, call.args, call.function in (min, max, pow, operator.pow))
    return pure(monitor, call)


_OF_A_FLOAT = {
    getattr(math, name)
    for name in "isnan isinf isfinite sqrt exp log log2 log10 log1p fabs sin cos tan tanh acos".split()
}
_FOLDS: dict[Any, Any] = {
    sum: watch.relay_summed,
    min: functools.partial(watch.relay_folded, min),
    max: functools.partial(watch.relay_folded, max),
}


def _converts_tensor(monitor: Monitor, tensor: Tensor) -> Pending:
    tensors = monitor.tensors
    tensors.claimed, tensors.converted = tensor, None

    def deliver(_: Any) -> Any:
        tensors.claimed = None
        return tensors.converted

    return deliver


@row(of=torch.Size, named="numel")
@without_effects
def _product(monitor: Monitor, call: Call) -> Pending:
    return _arithmetic(monitor, Call(math.prod, call.args, {}))


@row(min, max, bisect.bisect_left, bisect.bisect_right)
@without_effects
def _extreme(monitor: Monitor, call: Call) -> Pending:
    return calls_back(monitor, call) if call.kwargs else _arithmetic(monitor, call)


@row(sorted, map, filter, functools.reduce, of=re.Pattern, named="sub subn")
@row(of=itertools, named="accumulate starmap takewhile dropwhile filterfalse groupby compress")
def calls_back(monitor: Monitor, call: Call) -> None:
    callbacks = [value for value in call.values if callable(value) and not isinstance(value, torch.nn.Module)]
    if call.function is map and call.args and kinds.is_python(call.args[0]):  # it only hands items on
        goes_through(monitor, call._replace(args=call.args[1:]))
        return
    for callback in callbacks:
        monitor.will_call_back(callback)
    pure(monitor, call)


@row(reversed, collections.deque, torch.Size, types.MappingProxyType)
@row(of=itertools, named="chain islice repeat cycle product permutations combinations zip_longest pairwise tee")
@row(of=itertools, named="combinations_with_replacement batched")
@row(of=(tuple, torch.Size), named="__new__ __iter__ __len__ __getitem__ __add__")
@row(of=(*CONTAINERS, *DICTS), named="__new__ __iter__ __reversed__ keys values items copy")
@row(of=types.GeneratorType, named="send throw __next__")
@without_effects
def goes_through(monitor: Monitor, call: Call) -> None:
    for argument in call.values:
        monitor.containers.scan(argument)


@row(enumerate, zip, list, tuple)
@without_effects
def _goes_through_arrays_too(monitor: Monitor, call: Call) -> None:
    is_array = [call.is_direct and monitor.containers.is_followed(part) and part.ndim > 0 for part in call.args]
    parts = tuple(watch.relay_indexed(part) if flag else part for part, flag in zip(call.args, is_array))
    goes_through(monitor, call._replace(args=parts))
    if any(is_array):
        _C.replace_callee(lambda *_, **__: watch.relay(call.function, *parts, **call.kwargs))


@row(iter, next)
def _iterates(monitor: Monitor, call: Call) -> Pending:
    if call.function is iter and len(call.args) > 1:
        monitor.will_call_back(call.args[0])
    if call.function is next and type(call.args[0]) in _PEEKABLE and (old := monitor.world.old.get(id(call.args[0]))):
        return _advances(monitor, old)
    return goes_through(monitor, Call(None, call.args[:1], {}))


_PEEKABLE: tuple[type, ...] = (itertools.count, type(iter(())), type(iter(range(0))), type(iter([])))


def _peek(iterator: Any, ahead: int) -> Any:
    if type(iterator) is itertools.count:  # which 3.14 cannot copy
        twin = itertools.count(*ast.literal_eval(f"[{repr(iterator)[len('count(') : -1]}]"))
    else:
        twin = copy.copy(iterator)
    return next(itertools.islice(twin, ahead, None), MISSING)


def _advances(monitor: Monitor, old: Old) -> Pending:
    """`next` of an iterator from before the call: a guard looks ahead in a copy, and an effect moves the real one."""
    world, ahead, found = monitor.world, len(old.known), _peek(old.thing, 0)
    old.known.add(ahead)
    world.effect(next, old.thing, None)
    for source in gc.get_referents(old.thing):
        world.at_end.append(functools.partial(_must_be_unwritten, world, source))
    tagged = world.load_number(_peek, (old.operand, ahead), found, f"next({old.path})")
    if tagged is None:
        world.load(_peek, (old.operand, ahead), found, f"next({old.path})", False)
    return None if tagged is None else lambda _: tagged


def _must_be_unwritten(world: World, source: Any) -> None:
    if (old := world.old.get(id(source))) and old.before is not None:
        world.refuse(f"the program changes {old.path} while it takes items from an iterator over it")


@row(*DICTS)
@without_effects
def makes_dict(monitor: Monitor, call: Call) -> Pending:
    for argument in call.args:
        if callable(argument) and call.function is collections.defaultdict:
            monitor.will_call_back(argument)
        elif isinstance(argument, dict):
            monitor.containers.scan(argument)
        else:
            monitor.reads_pairs(argument)
    return monitor.uses_keys


@row(len)
@row(of=(*CONTAINERS, *DICTS), named="__len__")
@without_effects
def _length(monitor: Monitor, call: Call) -> Pending:
    (thing,) = call.args
    if isinstance(thing, Tensor):
        return _converts_tensor(monitor, thing)
    if monitor.containers.is_followed(thing):
        return monitor.on_array(len, thing)
    is_python = call.function is len and kinds.is_python(_C.type_attribute(monitor.world.know_type(thing), "__len__"))
    if isinstance(thing, CONTAINERS) and not is_python:
        return monitor.containers.size(thing)
    return None if is_python else monitor.containers.scan(thing)
