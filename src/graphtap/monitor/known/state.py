"""Rows for state that is in no container: settings and context variables."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from typing import TYPE_CHECKING, Any

import torch

from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.monitor import settings
from graphtap.monitor.known.table import Call, row
from graphtap.monitor.known.values import pure
from graphtap.signals import reraise_interrupt

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor


@row(of=sys, named="getrecursionlimit getdefaultencoding getfilesystemencoding")
def getter(monitor: Monitor, call: Call) -> None:
    """It reads state that no known builtin writes, so a guard can ask it again."""
    pure(monitor, call)
    if call.kwargs or not monitor.world.hold_fast(call.args):
        monitor.world.refuse(f"the program calls {call.function.__name__}(), which graphtap cannot guard")
    elif monitor.world.first_time((call.function, call.args)):
        path = f"{call.function.__name__}({', '.join(map(repr, call.args))})"
        if error := _error_of(call.function, *call.args):  # as CUDA's getters give on a machine with no driver
            monitor.world.guard(_error_of, (call.function, *call.args), error, path)
        else:
            monitor.world.load(call.function, call.args, call.function(*call.args), path, True)


def _error_of(function: Any, *args: Any) -> str | None:
    try:
        function(*args)
    except Exception as error:
        reraise_interrupt(error)
        return repr(error)
    return None


@row(of=torch._C, named="is_autocast_enabled get_autocast_dtype is_autocast_cache_enabled _is_any_autocast_enabled")
@row(of=torch._C, named="set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled clear_autocast_cache")
@row(of=torch._C, named="autocast_increment_nesting autocast_decrement_nesting is_autocast_cpu_enabled")
@row(of=torch._C, named="get_autocast_cpu_dtype get_autocast_gpu_dtype")
def _autocast(monitor: Monitor, call: Call) -> None:
    is_end_of_block = watch.running_frame().f_code is torch.autocast.__exit__.__code__
    if call.function is torch.clear_autocast_cache and not is_end_of_block:
        monitor.world.refuse("the program clears autocast's cache")
    if call.function is torch.clear_autocast_cache:
        monitor.tensors.autocast.cache_cleared()
    monitor.tensors.settings.guard(settings.AUTOCAST)


@row(contextvars.copy_context)
def _copies_context(monitor: Monitor, call: Call) -> None:
    """Autograd makes a copy for its threads. What anyone else read from one would not be guarded."""
    if watch.origin(watch.running_frame().f_code.co_filename) is not watch.Origin.TORCH:
        monitor.world.refuse("the program calls contextvars.copy_context")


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
