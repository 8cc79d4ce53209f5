"""Rows for state that is in no container: settings and context variables."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable

import torch

from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import row
from graphtap.monitor.state import settings
from graphtap.signals import reraise_interrupt


@row(of=sys, named="getrecursionlimit getdefaultencoding getfilesystemencoding")
def getter(context: Context, call: Call) -> None:
    """It reads state that no known builtin writes, so a guard can ask it again."""
    pure(context, call)
    if call.kwargs or not context.builder.guard_identity(call.args):
        context.builder.refuse(
            f"the program calls {call.function.__name__}(), which graphtap cannot guard"
        )
    elif context.builder.first_time((call.function, call.args)):
        path = f"{call.function.__name__}({', '.join(map(repr, call.args))})"
        # CUDA's getters raise on a machine with no driver.
        if error := _error_of(call.function, *call.args):
            context.builder.guard(_error_of, (call.function, *call.args), error, path)
        else:
            context.builder.load(call.function, call.args, call.function(*call.args), path, True)


def _error_of(function: Callable[..., object], *args: object) -> str | None:
    try:
        function(*args)
    except Exception as error:
        reraise_interrupt(error)
        return repr(error)
    return None


@row(
    of=torch._C,
    named=(
        "is_autocast_enabled get_autocast_dtype is_autocast_cache_enabled _is_any_autocast_enabled"
    ),
)
@row(
    of=torch._C,
    named="set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled clear_autocast_cache",
)
@row(
    of=torch._C,
    named="autocast_increment_nesting autocast_decrement_nesting is_autocast_cpu_enabled",
)
@row(of=torch._C, named="get_autocast_cpu_dtype get_autocast_gpu_dtype")
def _autocast(context: Context, call: Call) -> None:
    is_end_of_block = watch.running_frame().f_code is torch.autocast.__exit__.__code__
    if call.function is torch.clear_autocast_cache and not is_end_of_block:
        context.builder.refuse("the program clears autocast's cache")
    if call.function is torch.clear_autocast_cache:
        context.tensors.autocast.cache_cleared()
    context.tensors.settings.guard(settings.AUTOCAST)


@row(contextvars.copy_context)
def _copies_context(context: Context, call: Call) -> None:
    """Autograd makes a copy for its threads.

    What anyone else read from one would not be guarded.
    """
    if watch.origin(watch.running_frame().f_code.co_filename) is not watch.Origin.TORCH:
        context.builder.refuse("the program calls contextvars.copy_context")


@row(of=contextvars.ContextVar, named="get set reset")
def _context_variable(context: Context, call: Call) -> None:
    builder, variable = context.builder, call.args[0]
    if not builder.guard_identity(variable) or not builder.first_time(variable):
        return
    get, before = contextvars.ContextVar.get, variable.get(MISSING)
    builder.load(get, (variable, MISSING), before, f"{variable.name}.get()", True)
    with contextlib.suppress(LookupError):
        # An empty context gives the variable's default.
        builder.track_by_identity(contextvars.Context().run(variable.get), variable.name)

    def leave_as_set() -> None:
        if (now := variable.get(MISSING)) is MISSING and before is not MISSING:
            builder.refuse(f"the program resets {variable.name} with a token from before the call")
        elif now is not before:
            builder.effect(variable.set, now)

    builder.at_end.append(leave_as_set)
