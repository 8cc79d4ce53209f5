"""State that changes after the call has read it: by the call's own update, or by someone else's."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from types import CodeType, MemberDescriptorType
from typing import NamedTuple

from graphtap import _C
from graphtap.graph import Value
from graphtap.monitor.state.numbers import Numbers
from graphtap.monitor.state.steps import Effect, Step

EVERYTHING = object()  # as a key: all that the holder has
_GETTERS = (
    _C.item,
    _C.cell_contents,
    _C.type_attribute,
    MemberDescriptorType.__get__,
    list.__getitem__,
)
_SHARED_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_BETWEEN = ("LOAD_", "SWAP", "COPY", "CACHE", "EXTENDED_ARG")  # an operator and its store
_LONGEST_FORMULA = 64  # operations


class _Read(NamedTuple):
    holder: object
    getter: Callable[..., object]
    args: tuple[object, ...]
    found: object
    path: str
    is_shared: bool
    is_followed: bool


class Updates:
    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._reads: dict[tuple[int, object], _Read] = {}  # by the holder's id, and the key
        self._writes: set[tuple[int, object]] = set()
        # A container that every caller reaches was read whole and written whole.
        self.rewrites_shared = False

    def read(
        self,
        holder: object,
        key: object,
        getter: Callable[..., object],
        args: tuple[object, ...],
        path: str,
        is_shared: bool,
    ) -> None:
        """The call reads `getter(*args)` for the first time.

        What is shared is the same object for every caller.
        """
        found = getter(*args)
        is_followed = id(found) in self._numbers.followed
        self._reads[id(holder), key] = _Read(
            holder, getter, args, found, path, is_shared, is_followed
        )

    def wrote(self, holder: object, key: object = EVERYTHING) -> None:
        self._writes.add((id(holder), key))

    def has_written(self, holder: object, key: object) -> bool:
        return (id(holder), key) in self._writes or (id(holder), EVERYTHING) in self._writes

    def changed_by_others(self) -> str | None:
        """A guard stands for every read in the call, so it is wrong if the value did not stay."""
        return next((read.path for read, is_own in self._changes() if not is_own), None)

    def updates_shared_state(self) -> bool:
        return self.rewrites_shared or any(
            read.is_shared for read, is_own in self._changes() if is_own
        )

    def forget(self) -> None:
        """Lets go of the objects that were read."""
        self._reads.clear()

    def _changes(self) -> Iterator[tuple[_Read, bool]]:
        for (_, key), read in self._reads.items():
            now = read.getter(*read.args)
            if now is not read.found and (read.is_followed or not _C.same(now, read.found)):
                yield read, self.has_written(read.holder, key)


@lru_cache(maxsize=8192)
def may_update_in_one_step(code: CodeType) -> bool:
    """Whether it stores the result of an operator where others can see it, as in `self.n += 1`."""
    is_result = False
    for opcode in code.co_code[::2]:
        name = dis.opname[opcode]
        if name in _SHARED_STORES and is_result:
            return True
        if not name.startswith(_BETWEEN):
            is_result = name.startswith(("BINARY_OP", "UNARY_"))
    return False


def read_late(effects: list[Effect], sources: dict[Value, object]) -> list[Effect]:
    """The effects, with each update of a number, as in `self.n += 1`, reading that number again as
    the effects begin.

    Eager does both in one go. A replay's kernels run in between, and let other threads count
    meanwhile.
    """
    targets = [_target_of(effect.step) for effect in effects]
    written = set(map(id, targets))
    late: dict[Value, object] = {}
    reads: list[Step] = []

    def again(operand: object, depth: int = 0) -> object:
        if (
            type(operand) is not Value
            or type(operand.sample) not in (int, float)
            or depth > _LONGEST_FORMULA
        ):
            return operand
        if operand not in late:
            late[operand] = recompute(operand, depth)
        return late[operand]

    def recompute(value: Value, depth: int) -> object:
        node, source = value.node, sources.get(value)
        if type(source) is Step and source.function in _GETTERS and id(source.args[0]) in written:
            reads.append(Step(source.function, source.args))
            return reads[-1]
        is_arithmetic = (
            node.kind == "op"
            and node.result is value
            and not (node.marks or node.inner or node.kwargs)
        )
        if not is_arithmetic or not all(type(arg) in (Value, int, float) for arg in node.args):
            return value
        args = tuple(again(arg, depth + 1) for arg in node.args)
        return Step(node.target, args) if Step in map(type, args) else value

    updated = [
        Effect(
            after,
            step if target is None else replace(step, args=(*step.args[:-1], again(step.args[-1]))),
        )
        for (after, step), target in zip(effects, targets)
    ]
    return [*(Effect(0, read) for read in reads), *updated]


def _target_of(step: Step) -> object:
    """If the effect stores its last argument, what the guard that reads the same place
    takes first.
    """
    name = getattr(step.function, "__name__", None)
    if name == "__set__":
        return step.function.__self__  # type: ignore[attr-defined]
    return step.args[0] if name in ("__setitem__", "__setattr__", "setattr") else None
