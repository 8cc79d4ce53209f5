"""A frame hook whose callback is ordinary Python."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from graphtap import _C
from graphtap.errors import GraphtapError


@dataclass(frozen=True, slots=True)
class Frame:
    """A call that is about to start."""

    _function: FunctionType
    _arguments: tuple[object, ...] = field(repr=False)

    @property
    def f_code(self) -> CodeType:
        return self._function.__code__

    @property
    def f_globals(self) -> dict[str, object]:
        return self._function.__globals__

    @property
    def f_locals(self) -> dict[str, object]:
        """A copy of the arguments and free variables."""
        free = zip(self.f_code.co_freevars, map(_C.cell_contents, self._function.__closure__ or ()))
        return dict(zip(self.f_code.co_varnames, self._arguments)) | {
            k: v for k, v in free if v is not _C.MISSING
        }


Callback = Callable[[Frame], CodeType | Callable[..., object] | None]


class intercept:
    """While entered, `callback` is asked about each Python function that this thread calls.

    It answers None to let the call go on, or a code object or callable to run in its place with the
    same arguments. When nested, the innermost callback is asked first, and the next if it declines.
    """

    def __init__(self, callback: Callback) -> None:
        if not callable(callback):
            raise TypeError(
                f"intercept() takes a function of one frame, not {type(callback).__name__}"
            )
        self._callback = callback

    def __enter__(self) -> None:
        _thread.callbacks.append(self._callback)
        _C.set_interceptor(_decide)

    def __exit__(self, *_: object) -> None:
        # Generators that hold an intercept() open may leave in any order.
        callbacks = _thread.callbacks
        last = len(callbacks) - 1
        # A further frame could be one too many for the recursion limit.
        while callbacks[last] is not self._callback:
            last -= 1
        del callbacks[last]
        if not callbacks:
            _C.set_interceptor(None)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.callbacks: list[Callback] = []
        self.starting: CodeType | None = None  # of the stand-in that is about to run
        # The ids of the code whose stand-ins are running.
        self.replaced: frozenset[int] = frozenset()


_thread = _PerThread()


def _decide(function: FunctionType, arguments: tuple[object, ...]) -> object:
    code, replaced = function.__code__, _thread.replaced
    if function.__globals__ is globals():
        return None
    if code is _thread.starting:
        _thread.starting = None
        return None
    # Its stand-in calls it. The calls that it makes in turn are offered again.
    if id(code) in replaced:
        return partial(_stand_in, function, replaced - {id(code)}, *as_call(code, arguments))
    frame = Frame(function, arguments)
    for callback in reversed(_thread.callbacks):
        answer = callback(frame)
        if isinstance(answer, CodeType):
            return partial(
                _stand_in, _with_code(function, answer), replaced, *as_call(code, arguments)
            )
        if callable(answer):
            return partial(_stand_in, answer, replaced | {id(code)}, *as_call(code, arguments))
        if answer is not None:
            cause = (
                f"the frame callback returned {type(answer).__name__} for {function.__qualname__}"
            )
            raise TypeError(f"{cause}. Return None, a code object or a callable.")
    return None


def _stand_in(
    function: Callable[..., object],
    replaced: frozenset[int],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    """Neither the stand-in's own frame is offered, nor its calls of what it replaces: they would
    never end.
    """
    outer = _thread.replaced
    _thread.starting, _thread.replaced = getattr(function, "__code__", None), replaced
    try:
        return function(*args, **kwargs)
    finally:
        _thread.starting, _thread.replaced = None, outer


def _with_code(function: FunctionType, code: CodeType) -> FunctionType:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if absent := [name for name in code.co_freevars if name not in cells]:
        cause = (
            f"the replacement code needs the free variables {absent}, which "
            f"{function.__qualname__} does not have"
        )
        raise GraphtapError(
            cause, place=f"{code.co_filename}:{code.co_firstlineno}", remedy="Return a callable."
        )
    return FunctionType(
        code, function.__globals__, closure=tuple(cells[name] for name in code.co_freevars)
    )


def as_call(
    code: CodeType, arguments: tuple[Any, ...]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """The args and kwargs that give a frame of `code` these arguments."""
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    args, kwargs = (
        arguments[:positional],
        dict(zip(code.co_varnames[positional:named], arguments[positional:named])),
    )
    if code.co_flags & inspect.CO_VARARGS:
        args += arguments[named]
    return args, kwargs | arguments[-1] if code.co_flags & inspect.CO_VARKEYWORDS else kwargs
