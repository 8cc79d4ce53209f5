"""The table of known builtins: for each callable whose inside we cannot watch, what it reads and writes.

A row is a function of the monitor and the call. A callable with no row is not replayed, unless it
is torch's and the recorder hears of it.
"""

from __future__ import annotations

import abc
import bisect
import builtins
import collections
import contextlib
import contextvars
import copy
import functools
import gc
import itertools
import math
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.monitor import kinds, settings
from graphtap.monitor.containers import base_of
from graphtap.monitor.kinds import CONTAINERS
from graphtap.monitor.numbers import Pending
from graphtap.monitor.world import Old, World

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor


class Call(NamedTuple):
    function: Any  # a method is unbound, with its object first in `args`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    depth: int | None = None  # where the callable is on the value stack, if it may be replaced there

    @property
    def values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())


Row = Callable[["Monitor", Call], Pending]
ROWS: dict[Any, Row] = {}  # by the callable; or by (type, name) for a method; or by (type, None) for the rest of them


def row(*callables: Any, of: Any = (), named: str = "") -> Callable[[Row], Row]:
    """Register a row for callables, and for the names that it finds in the modules or types `of`."""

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


_DICTS: tuple[Any, ...] = (dict, collections.OrderedDict, collections.defaultdict)
_SEQUENCES = (list, collections.deque)
_VIEWS = tuple(type(view) for kind in _DICTS[:2] for view in (kind().keys(), kind().values(), kind().items()))


@row(type(None), slice, super, object, staticmethod, classmethod, property, functools.partial, types.MethodType)
@row(
    types.SimpleNamespace,
    operator.is_,
    operator.is_not,
    sys.exc_info,
)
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
@row(of=torch._C, named="DisableTorchFunctionSubclass _is_torch_function_enabled _get_dispatch_stack_at")
@row(of=torch._C._functorch, named="unwrap_if_dead is_functorch_wrapped_tensor is_batchedtensor peek_interpreter_stack")
@row(of=torch._C._dynamo.eval_frame, named="set_eval_frame get_eval_frame_callback set_skip_guard_eval_unsafe")
@row(*(vars(torch._C._InferenceMode)[name].__func__ for name in ("__enter__", "__exit__")))
@row(of=torch._C.DisableTorchFunctionSubclass)
def _reads_nothing(monitor: Monitor, call: Call) -> None:
    """Its result depends on the identity of its arguments at most, and on settings that are always guarded."""


@row(of=builtins, named="repr ascii format hash ord chr bin hex oct all any range complex bytes frozenset set divmod")
@row(of=operator, named="index not_ truth contains concat countOf indexOf invert inv pos")
@row(of=(int, float, complex, str, bytes, range, frozenset, slice, np.generic, np.dtype, re.Pattern, re.Match))
@row(of=(torch.dtype, torch.device, operator.itemgetter, *_VIEWS))
@row(of=(tuple, torch.Size, *_SEQUENCES), named="index count __contains__")
@row(of=(object, tuple, list, *_DICTS), named="__eq__ __ne__ __hash__ __repr__ __str__ __format__")
@row(of=set, named="copy union intersection difference symmetric_difference issubset issuperset isdisjoint")
@row(
    torch.device,
    torch.finfo,
    torch.iinfo,
    torch.promote_types,
    torch.can_cast,
    sys.intern,
    np.dtype,
    operator.attrgetter,
)
@row(operator.itemgetter, itertools.count, torch._C._has_storage)
@row(of=(itertools.chain, *_DICTS), named="from_iterable fromkeys")
@row(of=torch._C._nn, named="_parse_to")
def pure(monitor: Monitor, call: Call) -> None:
    for argument in call.values:
        monitor.containers.use(argument)


@row(of=math, named=" ".join(name for name in dir(math) if callable(getattr(math, name)) and name[0] != "_"))
@row(of=builtins, named="abs round pow sum int float str bool")
@row(of=operator, named="add sub mul truediv floordiv mod pow neg abs lt le gt ge eq ne and_ or_ xor matmul")
def _arithmetic(monitor: Monitor, call: Call) -> Pending:
    if call.function in (int, float) and len(call.args) == 1 and isinstance(call.args[0], Tensor):
        return _converts_tensor(monitor, call.args[0])
    if (
        call.function in (sum, min, max)
        and type(call.args[0]) is types.GeneratorType
        and call.depth == len(call.args)
        and not call.kwargs
    ):
        _C.replace_operand(call.depth, functools.partial(watch.relay_listed, call.function))
        return monitor.containers.scan(call.args[0])
    if not call.kwargs and any(map(monitor.containers.is_followed, call.args)):
        return monitor.on_array(call.function, *call.args)
    for argument in call.args:
        if type(argument) is list:
            monitor.containers.scan(argument)
    if not call.kwargs and monitor.numbers.among(call.args):
        return monitor.numbers.compute(call.function, call.args, call.function in (min, max, pow, operator.pow))
    return pure(monitor, call)


def _converts_tensor(monitor: Monitor, tensor: Tensor) -> Pending:
    tensors = monitor.tensors
    tensors.claimed, tensors.converted = tensor, None

    def deliver(_: Any) -> Any:
        tensors.claimed = None
        return tensors.converted

    return deliver


@row(of=torch.Size, named="numel")
def _product(monitor: Monitor, call: Call) -> Pending:
    return _arithmetic(monitor, Call(math.prod, call.args, {}))


@row(min, max, bisect.bisect_left, bisect.bisect_right)
def _extreme(monitor: Monitor, call: Call) -> Pending:
    return _calls_back(monitor, call) if call.kwargs else _arithmetic(monitor, call)


@row(sorted, map, filter, functools.reduce)
@row(of=itertools, named="accumulate starmap takewhile dropwhile filterfalse groupby compress")
def _calls_back(monitor: Monitor, call: Call) -> None:
    callbacks = [value for value in call.values if callable(value) and not isinstance(value, torch.nn.Module)]
    if call.function is map and call.args and kinds.is_python(call.args[0]):  # it only hands items on
        _goes_through(monitor, call._replace(args=call.args[1:]))
        return
    for callback in callbacks:
        monitor.will_call_back(callback)
    pure(monitor, call)


@row(list, tuple, enumerate, zip, reversed, collections.deque, torch.Size, types.MappingProxyType)
@row(of=itertools, named="chain islice repeat cycle product permutations combinations zip_longest pairwise tee")
@row(of=(tuple, torch.Size), named="__new__ __iter__ __len__ __getitem__ __add__")
@row(of=(*CONTAINERS, *_DICTS), named="__new__ __iter__ __reversed__ keys values items copy")
@row(of=types.GeneratorType, named="send throw __next__")
def _goes_through(monitor: Monitor, call: Call) -> None:
    for argument in call.values:
        monitor.containers.scan(argument)


@row(iter, next)
def _iterates(monitor: Monitor, call: Call) -> Pending:
    if call.function is iter and len(call.args) > 1:
        monitor.will_call_back(call.args[0])
    if call.function is next and type(call.args[0]) in _PEEKABLE and (old := monitor.world.old.get(id(call.args[0]))):
        return _advances(monitor, old)
    return _goes_through(monitor, Call(None, call.args[:1], {}))


_PEEKABLE: tuple[type, ...] = (itertools.count, type(iter(())), type(iter(range(0))), type(iter([])))


def _peek(iterator: Any, ahead: int) -> Any:
    return next(itertools.islice(copy.copy(iterator), ahead, None), MISSING)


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


@row(*_DICTS)
def _makes_dict(monitor: Monitor, call: Call) -> Pending:
    for argument in call.args:
        if callable(argument) and call.function is collections.defaultdict:
            monitor.will_call_back(argument)
        elif isinstance(argument, dict):
            monitor.containers.scan(argument)
        else:
            monitor.reads_pairs(argument)
    return monitor.uses_keys


@row(len)
@row(of=(*CONTAINERS, *_DICTS), named="__len__")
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


# Types and attributes


@row(type, callable)
def _type_of(monitor: Monitor, call: Call) -> None:
    if len(call.args) != 1:
        monitor.world.refuse("the program makes a class on each call", "Define it outside.")
    monitor.world.know_class(monitor.world.know_type(call.args[0]))


@row(isinstance, issubclass)
@row(of=type, named="__instancecheck__ __subclasscheck__")
def _is_instance(monitor: Monitor, call: Call) -> None:
    world = monitor.world
    thing, classes = call.args if call.function in (isinstance, issubclass) else call.args[::-1]
    cls = world.know_type(thing)
    if call.function is issubclass and isinstance(thing, type):
        world.know_class(cls := thing)
    for wanted in classes if type(classes) is tuple else getattr(classes, "__args__", None) or (classes,):
        if isinstance(thing, Tensor) and wanted in torch._tensor_classes:  # such as LongTensor, which asks its dtype
            monitor.tensors.reads_type(thing)
        elif type(wanted) is not type and isinstance(wanted, type):
            world.know_class(type(wanted))
            if type(wanted) is abc.ABCMeta and world.first_time((cls, wanted)):  # register() may change the answer
                world.guard(
                    issubclass, (cls, wanted), issubclass(cls, wanted), f"issubclass({cls.__name__}, {wanted.__name__})"
                )


@row(getattr, hasattr)
def _get_attribute(monitor: Monitor, call: Call) -> None:
    monitor.numbers.pin(call.args[1])
    monitor.attributes.load(*call.args[:2])


@row(of=(object, type, types.ModuleType, tuple, *_DICTS), named="__getattribute__")
def _get_attribute_natively(monitor: Monitor, call: Call) -> None:
    monitor.attributes.load_natively(*call.args)


@row(setattr, delattr)
def _set_attribute(monitor: Monitor, call: Call) -> None:
    monitor.numbers.pin(call.args[1])
    monitor.attributes.store(*(*call.args, MISSING)[:3])


@row(of=(object, type, types.ModuleType, *_DICTS), named="__setattr__ __delattr__")
def _set_attribute_natively(monitor: Monitor, call: Call) -> None:
    monitor.attributes.store_natively(*(*call.args, MISSING)[:3])


@row(vars)
def _vars(monitor: Monitor, call: Call) -> None:
    if not call.args:
        monitor.world.refuse("the program reads its own variables with vars()")
    monitor.attributes.load(call.args[0], "__dict__")


@row(globals, locals, eval)
def _own_variables(monitor: Monitor, call: Call) -> None:
    """The globals are pinned already, and locals() shows what the frame holds, its cells too."""
    pure(monitor, call)
    if call.function is eval and len(call.args) > 1:
        monitor.world.refuse("the program calls eval() with namespaces of its own")
    if call.function is not globals:
        for name in watch.running_frame().f_code.co_freevars:
            for old in [old for old in monitor.world.old.values() if old.path == name]:
                if type(old.thing) is types.CellType:
                    monitor.containers.cell(old.thing)


@row(of=operator.attrgetter, named="__call__")
def _attribute_getter(monitor: Monitor, call: Call) -> None:
    monitor.world.hold_fast(call.args[0])
    for name in call.args[0].__reduce__()[1]:
        if "." in name:
            monitor.world.refuse("the program reads a dotted path with attrgetter")
        monitor.attributes.load(call.args[1], name)


@row(weakref.ref, of=(object, BaseException), named="__new__")
def _new(monitor: Monitor, call: Call) -> Pending:
    return monitor.born


@row(of=(object, collections.OrderedDict, collections.defaultdict, set), named="__reduce_ex__ __reduce__ __getstate__")
def _reduce(monitor: Monitor, call: Call) -> None:
    """How `copy` takes an object apart."""
    thing = call.args[0]
    monitor.containers.scan(thing)
    for name in ("__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__dict__"):
        monitor.attributes.load_natively(thing, name)
    for cls in type(thing).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType:
                monitor.attributes.load_natively(thing, name)
    if (space := _C.instance_dict(thing)) is not MISSING:
        monitor.containers.scan(space)


@row(id)
def _address(monitor: Monitor, call: Call) -> None:
    old = monitor.world.old.get(id(call.args[0]))
    if not (old and old.is_pinned):
        monitor.containers.addresses.add(id(call.args[0]))


@row(of=weakref.ref, named="__call__")
def _dereference(monitor: Monitor, call: Call) -> None:
    if old := monitor.world.find(call.args[0]):
        monitor.world.load(operator.call, (old.operand,), old.thing(), f"{old.path}()", old.pins)


# Containers


@row(operator.getitem)
def _get_item(monitor: Monitor, call: Call) -> Pending:
    return monitor.on_load_item(0, *call.args)


@row(of=(*_DICTS, *_SEQUENCES), named="__getitem__")
def _get_item_natively(monitor: Monitor, call: Call) -> Pending:
    return monitor.load_item_natively(*call.args)


@row(of=_DICTS, named="get")
def _get(monitor: Monitor, call: Call) -> None:
    monitor.containers.use(call.args[1])
    monitor.containers.item(*call.args[:2])


@row(of=(*_DICTS, set), named="__contains__")
def _contains(monitor: Monitor, call: Call) -> None:
    monitor.containers.use(call.args[1])
    monitor.containers.member(*call.args)


@row(of=types.MappingProxyType)
def _through_proxy(monitor: Monitor, call: Call) -> Pending:
    mapping = monitor.containers.behind(call.args[0])
    return monitor.call(Call(getattr(type(mapping), call.function.__name__), (mapping, *call.args[1:]), call.kwargs))


@row(of=(*_DICTS, *_SEQUENCES), named="__setitem__ __delitem__")
def _set_item_natively(monitor: Monitor, call: Call) -> Pending:
    return monitor.store_item_natively(*(*call.args, MISSING)[:3])


@row(of=_DICTS, named="pop")
def _pop(monitor: Monitor, call: Call) -> None:
    _get(monitor, call)
    monitor.containers.delete(*call.args[:2])


@row(of=_DICTS, named="setdefault")
def _set_default(monitor: Monitor, call: Call) -> None:
    _get(monitor, call)
    if not dict.__contains__(*call.args[:2]):
        monitor.containers.store(call.args[0], call.args[1], (*call.args, None)[2])


@row(of=_DICTS, named="update __init__")
def _update(monitor: Monitor, call: Call) -> Pending:
    mapping, *sources = call.args
    if all(type(source) is dict for source in sources):
        for source in (*sources, call.kwargs):
            if source is not call.kwargs:
                monitor.containers.scan(source)
            for key, item in source.items():
                monitor.containers.store(mapping, key, item)
        return None
    _makes_dict(monitor, Call(base_of(mapping), tuple(sources), {}))
    rewritten = monitor.containers.rewrite(mapping)
    return lambda result: monitor.uses_keys(mapping) or (rewritten and rewritten(result))


@row(of=_SEQUENCES, named="append appendleft")
@row(of=(*_SEQUENCES, set), named="clear")
def _append(monitor: Monitor, call: Call) -> None:
    monitor.containers.append(call.function, *call.args)


@row(of=set, named="add discard")
def _add(monitor: Monitor, call: Call) -> None:
    monitor.containers.use(call.args[1])
    _append(monitor, call)


@row(of=_SEQUENCES, named="extend extendleft")
def _extend(monitor: Monitor, call: Call) -> Pending:
    sequence, items = call.args
    monitor.containers.scan(items)
    if type(items) not in (list, tuple):
        return monitor.containers.rewrite(sequence)
    return monitor.containers.append(call.function, sequence, list(items))


@row(of=_SEQUENCES, named="__init__ pop popleft insert reverse rotate")
@row(of=_DICTS, named="popitem clear move_to_end")
def _rearrange(monitor: Monitor, call: Call) -> Pending:
    _goes_through(monitor, call._replace(args=call.args[:2] if call.function.__name__ == "insert" else call.args))
    return monitor.containers.rewrite(call.args[0])


@row(collections._count_elements)  # type: ignore[attr-defined]
@row(of=_SEQUENCES, named="remove sort")
@row(of=set, named="__init__ update remove pop difference_update intersection_update")
def _rearrange_by_value(monitor: Monitor, call: Call) -> Pending:
    _calls_back(monitor, call)
    return monitor.containers.rewrite(call.args[0])


# State outside any container


@row(of=sys, named="getrecursionlimit getdefaultencoding getfilesystemencoding")
def getter(monitor: Monitor, call: Call) -> None:
    """It reads state that no known builtin writes, so a guard can ask it again."""
    pure(monitor, call)
    if call.kwargs or not monitor.world.hold_fast(call.args):
        monitor.world.refuse(f"the program calls {call.function.__name__}(), which graphtap cannot guard")
    elif monitor.world.first_time((call.function, call.args)):
        path = f"{call.function.__name__}({', '.join(map(repr, call.args))})"
        monitor.world.load(call.function, call.args, call.function(*call.args), path, True)


@row(of=torch._C, named="is_autocast_enabled get_autocast_dtype is_autocast_cache_enabled _is_any_autocast_enabled")
@row(of=torch._C, named="set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled clear_autocast_cache")
@row(of=torch._C, named="autocast_increment_nesting autocast_decrement_nesting is_autocast_cpu_enabled")
@row(of=torch._C, named="get_autocast_cpu_dtype get_autocast_gpu_dtype")
def _autocast(monitor: Monitor, call: Call) -> None:
    settings.guard_autocast(monitor.world)


@row(of=contextvars.ContextVar, named="get set reset")
def _context_variable(monitor: Monitor, call: Call) -> None:
    world, variable = monitor.world, call.args[0]
    if not world.hold_fast(variable) or not world.first_time(variable):
        return
    get, before = contextvars.ContextVar.get, variable.get(MISSING)
    world.load(get, (variable, MISSING), before, f"{variable.name}.get()", True)
    with contextlib.suppress(LookupError):
        world.pin(contextvars.Context().run(variable.get), variable.name)  # its default

    def leave_as_set() -> None:
        if (now := variable.get(MISSING)) is MISSING and before is not MISSING:
            world.refuse(f"the program resets {variable.name} with a token from before the call")
        elif now is not before:
            world.effect(variable.set, now)

    world.at_end.append(leave_as_set)


# Rows that ask no more than `use` of every argument, and so may be called where we cannot see the arguments.
WITHOUT_EFFECTS = {_reads_nothing, pure, _arithmetic, _extreme, _goes_through, _makes_dict, _length, _type_of, _get}
WITHOUT_EFFECTS |= {_get_item, _get_item_natively, _contains, _is_instance, _product}
