"""The names and lines by which a user knows the parts of a program."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterator
from functools import partial
from types import FrameType, FunctionType, MethodType

from torch import nn

from graphtap import _C
from graphtap.frames import watch
from graphtap.graph import Source

_INSTALLED = re.compile(rf".*-packages{re.escape(os.sep)}(\w+)")


def program_name(program: object) -> str:
    while isinstance(program, partial):
        program = program.func
    if isinstance(program, MethodType) and not isinstance(program.__self__, type):
        return f"{type(program.__self__).__name__}.{getattr(program, '__name__', '__call__')}"
    name = getattr(program, "__qualname__", None)
    return name.rpartition("<locals>.")[2] if isinstance(name, str) else type(program).__name__


def module_paths(program: object) -> dict[int, str]:
    """By id, the path of each module that the program holds. Its own is empty."""
    paths: dict[int, str] = {}
    for name, held in _held_by(program):
        if issubclass(type(held), nn.Module):
            for path, module in nn.Module.named_modules(held, prefix=name):  # type: ignore[arg-type]
                paths.setdefault(id(module), path)
                paths.setdefault(id(getattr(module, "__wrapped__", module)), path)
    return paths


def _held_by(program: object) -> Iterator[tuple[str, object]]:
    yield "", program
    if isinstance(program, MethodType):
        yield from _held_by(program.__self__)
    elif isinstance(program, FunctionType):
        function = inspect.unwrap(program)
        if isinstance(function, FunctionType):
            code, space = function.__code__, function.__globals__
            yield from zip(code.co_freevars, map(_C.cell_contents, function.__closure__ or ()))
            yield from ((name, space.get(name)) for name in code.co_names)
    else:
        yield from [*getattr(program, "__dict__", {}).items()]


def library_of(place: object) -> str | None:
    """The installed package that a place lies in."""
    found = _INSTALLED.match(str(place or ""))
    return found[1] if found else None


def own_line(stack: watch.Stack, frame: FrameType | None) -> Source | None:
    """The innermost line that is not a library's: in `stack`, or else `frame` and its callers."""
    lines = [(code.co_filename, line) for code, line in reversed(stack)]
    while frame:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    for file, line in lines:
        if watch.origin(file) is watch.Origin.USER and not library_of(file):
            return Source(file, line)
    return None
