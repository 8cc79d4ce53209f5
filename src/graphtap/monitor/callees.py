"""Works out what a call really runs: Python that we will see, a row of the table, torch, or something unknown."""

from __future__ import annotations

import functools
import os
import types
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.frames.watch import Origin
from graphtap.graph.signatures import full_name
from graphtap.graph.trees import all_leaves
from graphtap.monitor import kinds, lifetimes
from graphtap.monitor.declared import Declared
from graphtap.monitor.known import arrays, libraries, state, torch_calls, values
from graphtap.monitor.known.table import ROWS, WITHOUT_EFFECTS, Call, Row
from graphtap.monitor.numbers import Pending
from graphtap.recorder.extensions import is_extension, methods_of

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor

_NUMPY = os.path.dirname(np.__file__) + os.sep
# Python that is not watched, because it only fills caches of its own or leads straight to the recorder.
_SEALED = {
    Origin.TORCH: (
        "/torch/overrides.py",
        "/torch/_ops.py",
        "/torch/autograd/profiler.py",
        "/torch/_library/simple_registry.py",
    ),
    Origin.PYTHON: (
        "abc>",
        "/abc.py",
        "/typing.py",
        "/copyreg.py",
        "._bootstrap>",
        "._bootstrap_external>",
        "/re/__init__.py",
    ),
}
_SEALED_FUNCTIONS = {
    # Dynamo's bookkeeping, and a search of the mode stack, which is guarded to be empty but for ours.
    Origin.TORCH: ("GenerationTracker.", "ExactWeakKeyDictionary.", "is_dynamo_compiling", "get_default_device"),
    Origin.PYTHON: ("_showwarnmsg",),  # of a warning that C code gives
}
_PLACEHOLDER = getattr(functools, "Placeholder", object())
_NOT_SEALED = ("cast", "wrapped", "sub", "subn")
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_GETTERS = ("_get_", "get_", "is_", "_is_", "_has_", "_cuda_get", "_cuda_is", "_accelerator_", "_jit_is", "_mps_is")


class Wrapper:
    """A callable of ours. While a program is being watched, it only calls `__wrapped__`."""

    __slots__ = ()
    __wrapped__: Any


def is_sealed(code: CodeType) -> bool:
    if _is_sealed_file(code.co_filename):
        return code.co_name not in _NOT_SEALED
    return code.co_qualname.startswith(_SEALED_FUNCTIONS.get(watch.origin(code.co_filename), ()))


@functools.cache
def _is_sealed_file(file: str) -> bool:
    is_listed = file.replace(os.sep, "/").endswith(_SEALED.get(watch.origin(file), ()))
    return (is_listed and "collections" not in file) or file.startswith(_NUMPY)


def is_watched(method: Any) -> bool:
    return kinds.is_python(method) and not method.__code__.co_filename.startswith(_NUMPY)


def dispatch(monitor: Monitor, call: Call) -> Pending:
    function = call.function
    kind = type(function)
    if kind is types.FunctionType:
        return _python(monitor, call)
    if kind is types.MethodType:
        return dispatch(monitor, call._replace(function=function.__func__, args=(function.__self__, *call.args)))
    if kind is types.BuiltinFunctionType and (found := ROWS.get(function)):
        return found(monitor, call)
    if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
        return _native(monitor, _unbound(call))
    if kind in _DESCRIPTORS:
        return _native(monitor, call)
    if type(function) is Declared:
        return function.row(monitor, call)
    if issubclass(kind, Wrapper):
        monitor.attributes.load_natively(function, "__wrapped__")
        return dispatch(monitor, call._replace(function=function.__wrapped__, is_direct=False))
    method = _C.type_attribute(monitor.world.know_type(function), "__call__")
    if is_watched(method) or method is MISSING:
        return None
    if kinds.is_python(method):  # numpy's, such as vectorize, which calls back
        return _unknown(monitor, call)
    if issubclass(kind, type):
        return _constructor(monitor, call)
    return _callable_object(monitor, call, method)


def _python(monitor: Monitor, call: Call) -> Pending:
    function = call.function
    if found := ROWS.get(function):
        return found(monitor, call)
    code = function.__code__
    if _is_sealed_file(code.co_filename) and code.co_name not in _NOT_SEALED:
        if code.co_filename.startswith(_NUMPY):
            return arrays.numpy_call(monitor, call)
        if watch.origin(code.co_filename) is Origin.PYTHON:
            values.pure(monitor, call)
            return monitor.born if code.co_name.startswith("__newobj") else None
    elif watch.origin(code.co_filename) is Origin.GRAPHTAP:
        monitor.world.refuse(f"the program calls graphtap's {function.__name__}")
    return None


def _unbound(call: Call) -> Call:
    """A call of a bound C method, as a call of its descriptor."""
    function = call.function
    owner = function.__self__
    if owner is None or (isinstance(owner, types.ModuleType) and type(function) is types.BuiltinFunctionType):
        return call
    for cls in (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__):
        found = vars(cls).get(function.__name__)
        if found is function:  # __new__, which takes the class as an argument
            return call
        is_for_instances = isinstance(owner, type) and cls in owner.__mro__ and not isinstance(owner, cls)
        if type(found) is types.ClassMethodDescriptorType or (type(found) in _DESCRIPTORS and not is_for_instances):
            return call._replace(function=found, args=(owner, *call.args))
    return call


def _row_of(function: Any) -> Row | None:
    if type(function) in _DESCRIPTORS:
        owner = function.__objclass__
    elif function.__name__ == "__new__":
        owner = function.__self__
    else:
        return ROWS.get(function)
    return ROWS.get((owner, function.__name__)) or ROWS.get((owner, None)) or _inherited_row(owner, function.__name__)


def _inherited_row(owner: type, name: str) -> Row | None:
    if issubclass(owner, BaseException):
        return ROWS.get((BaseException, name))
    return arrays.numpy_call if issubclass(owner, np.generic) else values.pure if issubclass(owner, np.dtype) else None


def _native(monitor: Monitor, call: Call) -> Pending:
    function = call.function
    if found := _row_of(function):
        return found(monitor, call)
    owner = getattr(function, "__objclass__", None) or function.__self__
    home = str(getattr(function, "__module__", None) or getattr(owner, "__module__", None) or "")
    if is_extension(function):
        return _extension(monitor, call)
    if home.startswith("numpy.random") and isinstance(owner, type):
        return libraries.draws(monitor, call)
    if home.startswith("numpy"):
        return arrays.numpy_call(monitor, call)
    if home.startswith("torch"):
        if function.__name__.startswith(_GETTERS) and not call.kwargs and kinds.is_plain(call.args):
            return state.getter(monitor, call)
        if getter := torch_calls.getter_for(function):
            return torch_calls.sets_flag(monitor, call, getter)
        return _torch(monitor, call)
    return _unknown(monitor, call)


def _torch(monitor: Monitor, call: Call) -> Pending:
    """Right, if the recorder hears of it."""
    if getattr(call.function, "__name__", None) == "run_backward":
        return None
    answers = monitor.tensors.answers

    def verify(_: Any = None) -> None:
        if monitor.tensors.answers == answers:
            _unknown(monitor, call)

    return monitor.either(verify, verify)


def _extension(monitor: Monitor, call: Call) -> Pending:
    calls, function = monitor.calls, call.function
    if not monitor.world.strict:  # a capture has tapped it
        return None
    owner = call.args[0] if call.args else None
    is_method = function in methods_of(owner) and monitor.world.hold_fast(owner)
    if not (is_method or monitor.world.hold_fast(function) or isinstance(function, torch._C.ScriptMethod)):
        return _unknown(monitor, call)
    monitor.replace(call, calls.call, "extension", function, function, call.args, call.kwargs)
    verify, given = _torch(monitor, call), all_leaves(call.values)

    def verify_arguments(result: Any) -> None:
        """Replay passes it lists and dicts of its own."""
        if not _C.same(tuple(given), tuple(all_leaves(call.values))):
            monitor.world.refuse(f"{full_name(function)} changes a list or a dict that it is given")
        if verify:
            verify(result)

    return verify_arguments


def _unknown(monitor: Monitor, call: Call) -> Pending:
    name = call.function.__qualname__ if type(call.function) in _DESCRIPTORS else full_name(call.function)
    monitor.world.refuse(
        f"the program calls {name}, and graphtap cannot see what that reads or changes",
        "If its result depends only on its arguments, say so with graphtap.pure.",
    )
    # Only the graph is wanted. Whatever numbers that code gets hold of must stay what they are.
    values.pure(monitor, call)
    monitor.tensors.follows = False
    return lambda _: setattr(monitor.tensors, "follows", True)


def _constructor(monitor: Monitor, call: Call) -> Pending:
    cls = call.function
    monitor.world.know_class(cls)
    lifetimes.refuse_finaliser(monitor.world, cls)
    if found := ROWS.get(cls):
        return found(monitor, call)
    new, init = _C.type_attributes(cls, ("__new__", "__init__"))
    base = kinds.native_base(cls)
    if any(kinds.is_python(part) and not is_watched(part) for part in (getattr(new, "__func__", None), init)):
        values.pure(monitor, call)
    if base is object or issubclass(base, BaseException) or type(new) is staticmethod:
        if issubclass(base, BaseException) and not kinds.is_python(init):
            monitor.on_use(0, *(value for value in call.values if kinds.is_plain(value)))
        return None
    if base in ROWS and base is not torch.Tensor:
        is_filled_by_python = kinds.is_python(init) and not issubclass(base, tuple | frozenset | int | float | str)
        found = values.pure if base in (int, float, str) else ROWS[base]
        return None if is_filled_by_python else found(monitor, Call(base, call.args, call.kwargs))
    if issubclass(base, tuple):
        return values.goes_through(monitor, call)
    return (arrays.numpy_call if issubclass(base, np.generic) else _unknown)(monitor, call)


def _callable_object(monitor: Monitor, call: Call, method: Any) -> Pending:
    function = call.function
    if isinstance(function, functools.partial):
        for name in ("func", "args", "keywords"):
            monitor.attributes.load_natively(function, name)
        monitor.containers.scan(function.keywords)
        given = iter(call.args)
        bound = [next(given, None) if argument is _PLACEHOLDER else argument for argument in function.args]
        return dispatch(monitor, Call(function.func, (*bound, *given), function.keywords | call.kwargs))
    if type(function).__name__ in ("staticmethod", "instancemethod"):
        return dispatch(monitor, call._replace(function=function.__func__))
    if is_extension(function):
        return _extension(monitor, call)
    owner = getattr(function, "__self__", None)
    if str(getattr(function, "__module__", "")).startswith("numpy.random"):
        is_method = call.args and isinstance(call.args[0], np.random.Generator | np.random.RandomState)
        return (libraries.draws if is_method else ROWS.get(function, _unknown))(monitor, call)
    if type(method) is staticmethod:  # a `__call__` that does not get the object
        return dispatch(monitor, call._replace(function=method.__func__))
    if type(method) in _DESCRIPTORS and owner is None and (found := _row_of(method)):
        return found(monitor, call._replace(function=method, args=(function, *call.args)))
    return _unknown(monitor, call)


def allow_callback(monitor: Monitor, function: Any) -> None:
    """C code is about to call `function` with arguments that we will not see, though `use` has been through them."""
    while isinstance(function, types.MethodType | functools.partial):
        if isinstance(function, functools.partial):
            for name in ("func", "args", "keywords"):
                monitor.attributes.load_natively(function, name)
            monitor.on_use(0, function.args, function.keywords)
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if function is None:
        return
    monitor.world.know_type(function)
    if monitor.containers.inspect_results(function) and not (kinds.is_python(function) and function in ROWS):
        return
    method = _C.type_attribute(type(function), "__call__")
    if isinstance(function, type):
        monitor.world.know_class(function)
        found = ROWS.get(function) or (values.pure if kinds.native_base(function) is object else None)
    elif isinstance(function, (types.BuiltinFunctionType, types.MethodWrapperType, *_DESCRIPTORS)):
        call = Call(function, (), {}) if type(function) in _DESCRIPTORS else _unbound(Call(function, (), {}))
        monitor.on_use(0, *call.args)
        if call.args and type(call.args[0]) in (dict, list, set) and monitor.world.find(call.args[0]) is None:
            return  # a method of a container that the call made
        is_op = getattr(call.function, "__objclass__", None) is torch._C.TensorBase or hasattr(
            torch._C._VariableFunctions, function.__name__
        )
        found = _row_of(call.function) or (values.pure if is_op else None)
    else:
        found = _row_of(method) if type(method) in _DESCRIPTORS else None
    if found not in WITHOUT_EFFECTS:
        monitor.world.refuse(f"C code calls {full_name(function)} on the program's behalf")
