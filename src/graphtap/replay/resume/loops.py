"""Finds the loops in which a method calls one module again and again, as decoding does.

The Python between those calls runs with cold caches, since the module has just been through all its
weights, so it is worth replaying too.
"""

from __future__ import annotations

import dis
import sys
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

from graphtap.frames import watch
from graphtap.replay.resume.driver import PIECES

_ITERATIONS = 4  # that make a loop worth splitting
_MOST_CALLS = 16  # of modules, that are looked at in one call of a method


class LoopFinder:
    """Serves one call of a method, which runs beneath the frame `root`."""

    def __init__(self, root: FrameType) -> None:
        self._root = id(root)
        self._calls = 0
        self._counts: Counter[tuple[int, int, int]] = Counter()

    def lines_repeating(self, module: object) -> list[tuple[CodeType, int]]:
        """The module is being called. Gives each running line that has now done so often enough."""
        self._calls += 1
        if self._calls > _MOST_CALLS:
            return []
        lines = []
        for frame in self._users_frames():
            key = id(module), id(frame), frame.f_lasti
            self._counts[key] += 1
            if self._counts[key] == _ITERATIONS and _is_in_loop(frame.f_code, frame.f_lasti):
                lines.append((frame.f_code, frame.f_lineno))
        return lines

    def _users_frames(self) -> Iterator[FrameType]:
        frame = sys._getframe().f_back
        while frame and id(frame) != self._root:
            code = frame.f_code
            if PIECES in code.co_varnames:  # it has been split already
                return
            if watch.origin(code.co_filename) is watch.Origin.USER:
                yield frame
            frame = frame.f_back


def _is_in_loop(code: CodeType, offset: int) -> bool:
    return any(start <= offset < end for start, end in _backward_jumps(code))


@lru_cache(maxsize=256)
def _backward_jumps(code: CodeType) -> list[tuple[int, int]]:
    jumps = (step for step in dis.get_instructions(code) if "BACKWARD" in step.opname)
    return [(jump.argval, jump.offset) for jump in jumps]
