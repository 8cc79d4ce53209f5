"""Finds C++ extension functions, and hears of their calls. csrc/taps.cpp diverts them."""

import ctypes
import gc
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from graphtap import _C
from graphtap.frames.watch import mutes
from graphtap.graph.signatures import SCRIPTS
from graphtap.recorder.calls import Calls
from graphtap.runtime.interrupts import interrupts

_TORCH = Path(torch.__file__).resolve().parent
_TORCH_SYMBOL = "_ZN3c1013IsNUMAEnabledEv"  # of libc10, on which all of libtorch depends
# torch's test utilities replace these with Python functions, which cannot be tapped.
_SCRIPT_CALLS = [cls.__call__.__func__ for cls in SCRIPTS if hasattr(cls.__call__, "__func__")]


def is_extension(function: object) -> bool:
    """Whether `function` is compiled code, outside torch, that works on tensors."""
    cls = type(function)
    if cls is types.MethodType or cls.__name__ in ("instancemethod", "nb_bound_method"):
        return is_extension(function.__func__)  # type: ignore[attr-defined]
    return cls in SCRIPTS or _links_torch(_C.library_of(function))


def methods_of(thing: object) -> list[object]:
    """The extension functions among an object's methods."""
    members = [
        member
        for cls in type(thing).__mro__
        for member in vars(cls).values()
        if is_extension(member)
    ]
    return [getattr(member, "__func__", member) for member in members]


@contextmanager
def tapped(calls: Calls) -> Iterator[None]:
    """Meanwhile, this thread's calls of extension functions become nodes, whoever makes them."""
    hook = partial(_call, calls)
    try:
        _C.add_tap_hook(hook)
        for function in (*_SCRIPT_CALLS, torch._C._to_dlpack, *_extension_functions()):
            _C.tap(function)
        yield
    finally:
        _C.remove_tap_hook(hook)


def imported(path: str) -> None:
    """The program has just imported a compiled module."""
    if _links_torch(path):
        for function in _extension_functions():
            _C.tap(function)


@mutes
def _call(
    calls: Calls,
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    if calls.busy or not calls.is_listening():
        result = _C.call_muted(function, args, kwargs)
    elif function in _SCRIPT_CALLS:
        return calls.call("extension", args[0], partial(function, args[0]), args[1:], kwargs)
    elif function is torch._C._to_dlpack:  # an escape of which torch tells no mode
        return calls.call("op", function, function, args, kwargs)
    else:
        result = calls.call("extension", function, function, args, kwargs)
    calls.safely(_tap_returned, result)
    return result


def _tap_returned(result: Any) -> None:
    """A C++ closure is a new function object each time that it is returned."""
    parts = (
        result.values() if type(result) is dict else result if type(result) in (tuple, list) else ()
    )
    for part in (result, *parts):
        if _links_torch(_C.library_of(part)):
            _C.tap(part)


@cache
def _exports(path: str, symbol: str) -> bool:
    """Whether a loaded library, or one that it needs, has the symbol."""
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), symbol)
    except (OSError, UnicodeError):
        return False


@cache
def _links_torch(path: str | None) -> bool:
    with interrupts(held=True):  # an alarm's TimeoutError is an OSError, which these calls ignore
        return bool(path and _exports(path, _TORCH_SYMBOL) and not _is_torchs(Path(path).resolve()))


def _is_torchs(library: Path) -> bool:
    """conda keeps torch's libraries among all others, and only links to them in the package."""
    return library.is_relative_to(_TORCH) or (_TORCH / "lib" / library.name).resolve() == library


def _extension_functions() -> list[object]:
    paths = set(filter(_links_torch, _C.libraries()))
    # A library that only registers torch.library ops has no function objects, and the search takes
    # a while.
    if not any(
        _exports(path, "PyInit_" + os.path.basename(path).partition(".")[0]) for path in paths
    ):
        return []
    return _C.functions_in(paths, _module_members(paths) if gc.get_freeze_count() else [])


def _module_members(paths: set[str]) -> list[object]:
    """gc.freeze() hides objects from gc.get_objects()."""
    modules = [
        vars(module) for module in list(sys.modules.values()) if type(module) is types.ModuleType
    ]
    members = [member for module in modules for member in module.values()]
    own = [
        member
        for module in modules
        if module.get("__file__") in paths
        for member in module.values()
    ]
    methods = [method for cls in own if isinstance(cls, type) for method in vars(cls).values()]
    return members + methods + gc.get_referents(*methods)
