"""Tells the exceptions of signal handlers, which can surface in any frame, from failures of our
own.
"""

import functools
import signal
import sys
from itertools import pairwise
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType, FunctionType, MethodType

_SIGNALS = tuple(map(int, signal.valid_signals()))


def is_interrupt(error: BaseException) -> bool:
    """Whether it is Ctrl-C, an exit, or anything else that a signal handler raised, such as a
    timeout.
    """
    if not isinstance(error, Exception):
        return True
    installed = handler_code()
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if frames and any(frame is frames[0] for frame, _ in walk_stack(sys._getframe(1))):
        del frames[0]  # it is still running, and reading its variables would keep them alive
    return any(frame.f_code in installed or _was_given_caller(frame) for frame in reversed(frames))


def reraise_interrupt(error: BaseException) -> None:
    """The first step of every `except` that takes an error for graphtap's own."""
    if is_interrupt(error):
        raise error


def handler_code() -> set[CodeType]:
    """The code of the installed handlers that are written in Python."""
    found = set()
    for handler in filter(callable, map(signal.getsignal, _SIGNALS)):
        while isinstance(handler, MethodType | functools.partial):
            handler = handler.__func__ if isinstance(handler, MethodType) else handler.func
        function = handler if isinstance(handler, FunctionType) else type(handler).__call__
        if isinstance(function, FunctionType):
            found.add(function.__code__)
    return found


def _was_given_caller(frame: FrameType) -> bool:
    """A handler that has uninstalled itself still shows by its arguments: a number, and the frame
    that it cut into.
    """
    if frame.f_back is None:
        return False
    values = [*frame.f_locals.values()]
    values += [item for value in values if type(value) is tuple for item in value]
    return any(type(number) is int and given is frame.f_back for number, given in pairwise(values))
