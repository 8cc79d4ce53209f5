"""A run of statements that is recorded and replayed as a function of its own."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import cast

from torch import Tensor, nn

from graphtap import _C
from graphtap.monitor.rebuild import UnreadVariables
from graphtap.monitor.state import lifetimes, settings
from graphtap.replay.replayer import Replayer
from graphtap.replay.resume.driver import Interface
from graphtap.runtime.timesheet import Activity

Variables = dict[str, object]
_MOST_TEXTS = 4  # that an input may have held, with no hit, before it is taken to be new each time
_LASTING = (FunctionType, nn.Module)
_CLOSED = (*_LASTING, Tensor)  # their parts are not searched for finalisers


class Piece:
    """`cut` takes lines that are to stay in Python when the function is next split."""

    def __init__(
        self,
        interface: Interface,
        make_replayer: Callable[[CodeType], Replayer | None],
        cut: Callable[..., None],
    ) -> None:
        self._interface, self._make_replayer, self._cut = interface, make_replayer, cut
        self._code: CodeType | None = None
        # By the ids of the modules among its inputs, so that each layer has traces of its own.
        self._replayers: dict[tuple[int, ...], Replayer] = {}
        self._texts: dict[str, set[object]] = {}
        self._is_retired = False

    def run(self, body: FunctionType, variables: Variables) -> bool:
        """Replay or record the statements, or return False to have the driver run them.

        `variables` has those that it needs and are bound. It is left with those that it assigned.
        """
        given = variables.copy()
        variables.clear()
        if self._is_retired or not self._is_same_elsewhere(given):
            return False
        # The function may have been split again, and its traces are for the first code.
        body.__code__ = self._code = self._code or body.__code__
        inputs = self._interface.inputs
        unbound = tuple(name for name in inputs if name not in given)
        args = (*map(given.get, inputs), UnreadVariables, unbound)
        replayer = self._replayer_for(body.__code__, args)
        if replayer is None or replayer.is_trivial or replayer.skips_call():
            return False
        outcome = _call(replayer, body, (*args, *map(given.get, self._interface.others)))
        if not replayer.statistics.hits and replayer.cache.roots:
            self._cut_out_new_texts(given)
        for assigned in outcome or ():
            variables.update(assigned)
        return outcome is not None

    def recover(self, variables: Variables) -> None:
        """`run` raised. Make it look as if the driver's own statement had."""
        error = sys.exception()
        entry = error.__traceback__ if error else None
        while entry and entry.tb_frame.f_code is not self._code:
            entry = entry.tb_next
        if error and entry:
            error.__traceback__, held = entry, entry.tb_frame.f_locals
            variables.update({name: held[name] for name in self._interface.outputs if name in held})

    def retire(self) -> None:
        """Calls that are still in the old driver leave its statements to Python."""
        self._is_retired = True

    def _is_same_elsewhere(self, given: Variables) -> bool:
        """Whether the statements would do just the same in another frame.

        There an old value is let go of only at the end, and an empty cell raises another error.
        """
        if mortal := {name for name in self._interface.outputs if _has_finaliser(given.get(name))}:
            self._cut_out(mortal)
            return False
        return all(name in given for name in self._interface.cells)

    def _replayer_for(self, code: CodeType, args: tuple[object, ...]) -> Replayer | None:
        key = tuple(id(arg) for arg in args if issubclass(type(arg), nn.Module))
        if key not in self._replayers and (replayer := self._make_replayer(code)):
            self._replayers[key] = replayer
        return self._replayers.get(key)

    def _cut_out_new_texts(self, given: Variables) -> None:
        """A string is guarded on its value, so a request's id would make every call miss."""
        for name in self._interface.inputs:
            if type(text := given.get(name)) in (str, bytes):
                self._texts.setdefault(name, set()).add(hash(text))
        if names := {name for name, seen in self._texts.items() if len(seen) >= _MOST_TEXTS}:
            self._texts.clear()
            self._cut_out(names)

    def _cut_out(self, names: set[str]) -> None:
        """Leave the lines that mention these variables to Python."""
        nodes = [node for part in self._interface.statements for node in ast.walk(part)]
        self._cut(*(n.lineno for n in nodes if isinstance(n, ast.Name) and n.id in names))


def leave_to_driver(*_: object) -> None:
    """What a piece's replayer does in place of running it as Python."""


def _call(
    replayer: Replayer, body: FunctionType, args: tuple[object, ...]
) -> tuple[Variables, ...] | None:
    ours = _C.set_interceptor(None)
    try:
        # The function has begun a capture, set a mode or put in a hook of its own.
        if _C.is_watching() or settings.obstacle() or not isinstance(ours, tuple):
            return None
        outcome = replayer.statistics.timesheet(
            Activity.GUARDS, _C.call_with_headroom, replayer.call, body, args, {}
        )
        return cast(tuple[Variables, ...] | None, outcome)
    finally:
        _C.set_interceptor(ours)


def _has_finaliser(thing: object) -> bool:
    """Whether the moment at which it is freed may show: in itself, or in what it holds."""
    for part in _C.watched_within(thing, _CLOSED):
        if not issubclass(type(part), _LASTING) or lifetimes.has_finaliser(part):
            return True
    return False
