"""The functions that have been split, and where."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType

from graphtap.errors import NotReplayableError, warn_of_fallback
from graphtap.frames.interception import as_call
from graphtap.frames.watch import Stack, is_piece
from graphtap.monitor.state.length import TooManyCallsError
from graphtap.replay.replayer import OnRefusal, Replayer
from graphtap.replay.resume.driver import PIECES, Interface, write_driver
from graphtap.replay.resume.pieces import Piece
from graphtap.replay.resume.source import Definition, find_definition
from graphtap.replay.resume.splitting import Cuts
from graphtap.signals import reraise_interrupt

MakeReplayer = Callable[[CodeType, OnRefusal], Replayer | None]
_Statements = tuple[ast.stmt, ...]
_Driver = tuple[CodeType, list[Piece]]

_MOST_FUNCTIONS = 256
_MOST_SPLITS = 32  # of one function
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class SplitFunctions:
    """Each dict in `ignored` has code that a frame hook does not ask about, by its id."""

    def __init__(self, make_replayer: MakeReplayer, ignored: list[dict[int, CodeType]]) -> None:
        self._make_replayer, self._ignored = make_replayer, ignored
        self._functions: dict[int, _SplitFunction] = {}  # by the id of the code, which each holds

    def __contains__(self, code: CodeType) -> bool:
        return id(code) in self._functions and self._functions[id(code)].is_possible

    def cut(self, stack: Stack, *, only_loops: bool = False) -> None:
        """Leave these lines to Python, and replay the rest of their functions or loops."""
        for code, line in stack:
            if code.co_flags & _SUSPENDS or code.co_name.startswith("<") or is_piece(code):
                continue
            if id(code) not in self._functions and len(self._functions) < _MOST_FUNCTIONS:
                self._functions[id(code)] = _SplitFunction(code, self._make_replayer, only_loops)
            if code in self:
                self._functions[id(code)].cut(line)
                for ignored in self._ignored:
                    ignored.pop(id(code), None)

    def stand_in(
        self, function: FunctionType, arguments: tuple[object, ...]
    ) -> Callable[[], object] | None:
        """The call with its pieces replayed, if the function has any."""
        found = self._functions.get(id(function.__code__))
        if not (driver := found and found.driver()):
            return None
        code, pieces = driver
        for ignored in self._ignored:
            ignored[id(code)] = code
        args, kwargs = as_call(function.__code__, arguments)
        twin = FunctionType(code, function.__globals__, closure=function.__closure__)
        return partial(twin, *args, **kwargs, **{PIECES: pieces})


class _SplitFunction:
    def __init__(self, code: CodeType, make_replayer: MakeReplayer, only_loops: bool) -> None:
        self.is_possible = True  # as far as is known
        self._code, self._make_replayer = code, make_replayer
        self._definition: Definition | None = None
        self._cuts = Cuts(only_loops=only_loops)
        self._driver: _Driver | None = None
        self._pieces: dict[_Statements, Piece] = {}
        self._splits = 0
        self._is_stale = True

    def driver(self) -> _Driver | None:
        """It is written when first needed: most refusals of a first call are about setting up."""
        if self._is_stale and self._splits < _MOST_SPLITS:
            self._is_stale, self._splits = False, self._splits + 1
            try:
                self._driver = self._split()
            except Exception as error:
                reraise_interrupt(error)
                warn_of_fallback(
                    f"graphtap failed to split {self._code.co_qualname}, with {error!r}. "
                    "It runs as Python. Please report this"
                )
                self._driver = None
            self.is_possible = self._driver is not None
        return self._driver

    def cut(self, *lines: int) -> None:
        if not self._cuts.lines.issuperset(lines):
            self._cuts = replace(self._cuts, lines=self._cuts.lines.union(lines))
            self._is_stale = True

    def _refused(self, statements: _Statements, refusal: NotReplayableError, stack: Stack) -> None:
        """A piece cannot be replayed. If no line is to blame, its halves are tried."""
        if isinstance(refusal, TooManyCallsError):
            return
        if stack and is_piece(stack[0][0]):
            self.cut(stack[0][1])
        elif len(statements) == 1:
            self.cut(statements[0].lineno)
        else:
            middle = statements[len(statements) // 2]
            self._cuts = replace(self._cuts, seams=self._cuts.seams | {middle})
            self._is_stale = True

    def _split(self) -> _Driver | None:
        definition = self._definition = self._definition or find_definition(self._code)
        if not (written := definition and write_driver(definition, self._cuts)):
            return None
        code, interfaces = written
        pieces = {interface.statements: self._piece(interface) for interface in interfaces}
        for statements in self._pieces.keys() - pieces.keys():
            self._pieces[statements].retire()
        self._pieces = pieces
        return code, list(pieces.values())

    def _piece(self, interface: Interface) -> Piece:
        """One that an earlier split had too keeps its traces."""
        if piece := self._pieces.get(interface.statements):
            return piece
        on_refusal = partial(self._refused, interface.statements)
        return Piece(interface, lambda code: self._make_replayer(code, on_refusal), self.cut)
