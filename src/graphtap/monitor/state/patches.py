"""Guards against patches inside torch's own functions, whose Python runs beneath the recorder and
is not watched.
"""

from __future__ import annotations

import dis
import sys
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType

from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.monitor.state import kinds
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.warned import Warned

_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
# Watched, or run again.
_LIBRARY_CALLS = ("torch.overrides", "torch._ops", "torch._tensor_str", "torch.autograd")


class Patches:
    """Finds what such a function can call from the names in its code, and guards each on the way
    there.
    """

    def __init__(self, builder: RecordingBuilder, warned: Warned) -> None:
        self._builder, self._warned = builder, warned
        self._seen: set[object] = set()

    def guard(self, function: object) -> None:
        if type(function) is not FunctionType or function in self._seen or not self._builder.strict:
            return
        self._seen.add(function)
        code, space = function.__code__, function.__globals__
        if (
            watch.origin(code.co_filename) is not watch.Origin.TORCH
            or space.get("__name__") in _LIBRARY_CALLS
        ):
            return
        self._warned.listen_in(space)
        self._builder.guard(
            _C.function_code, (function,), code, f"{function.__qualname__}.__code__"
        )
        paths, attributes = _names_in(code)
        for path in paths:
            self._guard_path(space, path)
        for name in attributes:
            self._guard_method(name)
        for cell in function.__closure__ or ():
            self.guard(_C.cell_contents(cell))

    def _guard_path(self, space: dict[str, object], path: tuple[str, ...]) -> None:
        for name in path:
            found = _C.item(space, name)
            is_code = found is MISSING or callable(found) or isinstance(found, ModuleType)
            if is_code and (id(space), name) not in self._seen:
                self._seen.add((id(space), name))
                self._guard_entry(space, name, found)
            if not isinstance(found, ModuleType):
                self.guard(found)
                return
            space = vars(found)

    def _guard_entry(self, space: dict[str, object], name: str, found: object) -> None:
        path = f"{space.get('__name__')}.{name}"
        tracked = self._builder.tracked.get(id(space))
        if (
            tracked
            and tracked.before is not None
            and dict(tracked.before).get(name, MISSING) is not found
        ):
            self._builder.refuse(
                f"the program patches {path}, which torch then calls", "Patch it outside."
            )
        self._builder.guard(_C.item, (space, name), found, path, space)

    def _guard_method(self, name: str) -> None:
        found = _C.type_attribute(Tensor, name)
        if found is not MISSING and name not in self._seen:
            self._seen.add(name)
            self._builder.guard(_C.type_attribute, (Tensor, name), found, f"Tensor.{name}", Tensor)
            if kinds.is_python(found):
                self.guard(found)


def callees_of(function: FunctionType) -> list[tuple[str, ...]] | None:
    """What a function of torch's can call, in terms that another process can compare.

    None if some of it is the user's.
    """
    found: dict[int, tuple[str, ...]] = {}
    edges: list[tuple[str, ...]] = []
    pending: list[tuple[str, object]] = [("", function)]
    while pending:
        path, callee = pending.pop()
        is_new = id(callee) not in found
        if is_new and (identity := _identity(callee)):
            found[id(callee)] = identity
        elif is_new:
            return None
        edges.append((path, *found[id(callee)]))
        if is_new and type(callee) is FunctionType:
            pending += _named_in(callee)
    return edges


def _identity(callee: object) -> tuple[str, ...] | None:
    if type(callee) is FunctionType:
        code = callee.__code__
        is_users = watch.origin(code.co_filename) is watch.Origin.USER
        return None if is_users else (code.co_qualname, str(code.co_firstlineno))
    cls = callee if isinstance(callee, type) else type(callee)
    package = cls.__module__.partition(".")[0]
    if cls is partial or (package != "torch" and package not in sys.stdlib_module_names):
        return None
    return None if package == "unittest" else (cls.__name__, str(getattr(callee, "__name__", "")))


def _named_in(function: FunctionType) -> list[tuple[str, object]]:
    code, space = function.__code__, function.__globals__
    is_torchs = watch.origin(code.co_filename) is watch.Origin.TORCH
    if not is_torchs or space.get("__name__") in _LIBRARY_CALLS:
        return []
    paths, attributes = _names_in(code)
    named = [(".".join(path), _at_path(space, path)) for path in sorted(paths)]
    named += [(name, _C.type_attribute(Tensor, name)) for name in sorted(attributes)]
    named += [("", _C.cell_contents(cell)) for cell in function.__closure__ or ()]
    return [(name, thing) for name, thing in named if callable(thing)]


def _at_path(space: dict[str, object], path: tuple[str, ...]) -> object:
    for name in path:
        found = _C.item(space, name)
        if not isinstance(found, ModuleType):
            return found
        space = vars(found)
    return MISSING


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[tuple[str, ...]], frozenset[str]]:
    """The dotted paths that start at a global, and the attributes that are read from
    anything else.
    """
    paths: list[list[str]] = []
    attributes: set[str] = set()
    is_in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append([instruction.argval])
            is_in_path = True
        elif instruction.opname in _ATTRIBUTE_READS and is_in_path:
            paths[-1].append(instruction.argval)
        elif instruction.opname in _ATTRIBUTE_READS:
            attributes.add(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_in_path = False
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    all_paths = frozenset(map(tuple, paths)).union(*(found for found, _ in inner))
    return all_paths, frozenset(attributes).union(*(found for _, found in inner))
