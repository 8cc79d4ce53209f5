"""Functions that C code calls for the program, as `sorted` calls its key."""

from __future__ import annotations

import functools
import types

import torch

from graphtap import _C
from graphtap.graph.signatures import full_name
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.table import DESCRIPTORS, ROWS, WITHOUT_EFFECTS, row_of, unbound
from graphtap.monitor.state import kinds


def allow_callback(context: Context, function: object) -> None:
    """C code is about to call `function` with arguments that we will not see, though `use` has been
    through them.
    """
    while isinstance(function, types.MethodType | functools.partial):
        if isinstance(function, functools.partial):
            context.attributes.load_partial(function)
            context.use(function.args, function.keywords)
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if function is None:
        return
    context.builder.guard_type(function)
    if context.containers.inspect_results(function) and not (
        kinds.is_python(function) and function in ROWS
    ):
        return
    if not _has_no_effects(context, function):
        context.builder.refuse(f"C code calls {full_name(function)} on the program's behalf")


def _has_no_effects(context: Context, function: object) -> bool:
    if isinstance(function, type):
        context.builder.guard_class(function)
        found = ROWS.get(function)
        return found in WITHOUT_EFFECTS if found else kinds.native_base(function) is object
    if not isinstance(function, (types.BuiltinFunctionType, types.MethodWrapperType, *DESCRIPTORS)):
        method = _C.type_attribute(type(function), "__call__")
        return type(method) in DESCRIPTORS and row_of(method) in WITHOUT_EFFECTS
    call = (
        Call(function, (), {}) if type(function) in DESCRIPTORS else unbound(Call(function, (), {}))
    )
    context.use(*call.args)
    if (
        call.args
        and type(call.args[0]) in (dict, list, set)
        and context.builder.find(call.args[0]) is None
    ):
        return True  # a method of a container that the call made
    if found := row_of(call.function):
        return found in WITHOUT_EFFECTS
    is_tensor_method = getattr(call.function, "__objclass__", None) is torch._C.TensorBase
    return is_tensor_method or hasattr(torch._C._VariableFunctions, function.__name__)
