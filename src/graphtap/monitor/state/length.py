"""The limit on how many calls a trace holds."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from traceback import walk_stack
from types import CodeType

from torch import nn

from graphtap.errors import NotReplayableError
from graphtap.graph import Graph

MAX_CALLS = 200_000
_MODULE_CALL = nn.Module._call_impl.__code__


class TooManyCallsError(NotReplayableError):
    """`long_frames` has the ids of the modules and code objects that made most of them."""

    def __init__(self, long_frames: set[int]) -> None:
        cause = f"the program makes more than {MAX_CALLS:,} calls"
        super().__init__(cause, remedy="Compile its loop's body.")
        self.long_frames = long_frames


class Length:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._starts: dict[int, int] = {}  # how many nodes there were when each was last called

    def entered(self, code: CodeType, arguments: tuple[object, ...]) -> None:
        self._starts[id(arguments[0] if code is _MODULE_CALL else code)] = len(self._graph.nodes)

    def require_within_limit(self) -> None:
        if len(self._graph.nodes) > MAX_CALLS:
            half = MAX_CALLS // 2
            raise TooManyCallsError({k for k in _running() if self._starts.get(k, half) < half})


def _running() -> Iterator[int]:
    for frame, _ in walk_stack(sys._getframe()):
        yield id(frame.f_locals["self"] if frame.f_code is _MODULE_CALL else frame.f_code)
