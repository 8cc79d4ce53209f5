"""The functions that have been split, and where."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType

from graphtap.errors import NotReplayableError
from graphtap.frames.interception import as_call
from graphtap.frames.watch import Stack, is_piece
from graphtap.monitor.state.length import TooManyCallsError
from graphtap.replay.options import Options
from graphtap.replay.replayer import OnRefusal, Replayer
from graphtap.replay.resume.driver import PIECES, write_driver
from graphtap.replay.resume.pieces import Piece, leave_to_driver
from graphtap.replay.resume.source import Definition, find_definition
from graphtap.replay.resume.splitting import Cuts, can_split

_MOST_FUNCTIONS = 256
_MOST_SPLITS = 32  # of one function
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class SplitFunctions:
    """`ignored` has the code that the frame hook does not ask about, by its id."""

    def __init__(self, options: Options, ignored: dict[int, CodeType]) -> None:
        self.options, self.ignored = options, ignored
        self.replayers: list[tuple[CodeType, Replayer]] = []  # of all their pieces
        self.too_long: set[int] = set()  # the ids of modules and code that are not to be recorded
        self._functions: dict[int, _SplitFunction] = {}  # by the id of the code, which each holds

    def __contains__(self, code: CodeType) -> bool:
        return id(code) in self._functions and self._functions[id(code)].is_possible

    def refused(self, refusal: NotReplayableError, stack: Stack) -> None:
        """A recording stopped while these lines were running."""
        if isinstance(refusal, TooManyCallsError):
            self.too_long |= refusal.long_frames
            return
        for code, line in stack:
            if code.co_flags & _SUSPENDS or code.co_name.startswith("<") or is_piece(code):
                continue
            if id(code) not in self._functions and len(self._functions) < _MOST_FUNCTIONS:
                self._functions[id(code)] = _SplitFunction(code, self)
            if code in self:
                self._functions[id(code)].cut(line)
                self.ignored.pop(id(code), None)

    def stand_in(
        self, function: FunctionType, arguments: tuple[object, ...]
    ) -> Callable[[], object] | None:
        """The call with its pieces replayed, if the function has any."""
        found = self._functions.get(id(function.__code__))
        if not (driver := found and found.driver()):
            return None
        code, pieces = driver
        args, kwargs = as_call(function.__code__, arguments)
        twin = FunctionType(code, function.__globals__, closure=function.__closure__)
        return partial(twin, *args, **kwargs, **{PIECES: pieces})


class _SplitFunction:
    def __init__(self, code: CodeType, everyone: SplitFunctions) -> None:
        self.is_possible = True  # as far as is known
        self._code, self._everyone = code, everyone
        self._definition: Definition | None = None
        self._cuts = Cuts()
        self._driver: tuple[CodeType, list[Piece]] | None = None
        self._pieces: dict[tuple[ast.stmt, ...], Piece] = {}
        self._splits = 0
        self._is_stale = True

    def driver(self) -> tuple[CodeType, list[Piece]] | None:
        """It is written when first needed: most refusals of a first call are about setting up."""
        if self._is_stale and self._splits < _MOST_SPLITS:
            self._is_stale, self._splits = False, self._splits + 1
            self._driver = self._split()
            self.is_possible = self._driver is not None
        return self._driver

    def cut(self, *lines: int) -> None:
        if not self._cuts.lines.issuperset(lines):
            self._cuts = Cuts(self._cuts.lines.union(lines), self._cuts.seams)
            self._is_stale = True

    def piece_refused(
        self, statements: tuple[ast.stmt, ...], refusal: NotReplayableError, stack: Stack
    ) -> None:
        """If no line is to blame, the halves are tried."""
        self._everyone.refused(refusal, stack)
        if isinstance(refusal, TooManyCallsError):
            return
        if stack and is_piece(stack[0][0]):
            self.cut(stack[0][1])
        elif len(statements) == 1:
            self.cut(statements[0].lineno)
        else:
            middle = statements[len(statements) // 2]
            self._cuts = Cuts(self._cuts.lines, self._cuts.seams | {middle})
            self._is_stale = True

    def make_replayer(self, code: CodeType, on_refusal: OnRefusal) -> Replayer:
        replayer = Replayer(
            self._everyone.options,
            run_as_python=leave_to_driver,
            on_refusal=on_refusal,
            is_inner=True,
            by_identity=False,
        )
        self._everyone.replayers.append((code, replayer))
        return replayer

    def _split(self) -> tuple[CodeType, list[Piece]] | None:
        definition = self._definition = self._definition or find_definition(self._code)
        if not (definition and can_split(definition.tree)):
            return None
        if not (written := write_driver(definition, self._cuts)):
            return None
        code, interfaces = written
        self._everyone.ignored[id(code)] = code
        pieces = {
            interface.statements: self._pieces.get(interface.statements) or Piece(interface, self)
            for interface in interfaces
        }
        for statements in self._pieces.keys() - pieces.keys():
            self._pieces[statements].retire()
        self._pieces = pieces
        return code, list(pieces.values())
