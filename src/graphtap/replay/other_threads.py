"""Undoing a draw or a write would also undo what another thread has done to that generator or
tensor.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable
from functools import cache
from traceback import walk_stack
from weakref import WeakSet

from graphtap.errors import NotReplayableError
from graphtap.frames import watch
from graphtap.graph import Node, Varies

_seen_in_program: WeakSet[threading.Thread] = WeakSet()


class OtherThreadsError(NotReplayableError):
    """A replay might have to undo a change to something that another thread can change too."""


def branch_after_change(nodes: Iterable[Node]) -> tuple[Node, str] | None:
    """The first check on data that comes after a draw or a write to an outside tensor, and which of
    the two it is.
    """
    change = None
    for node in (call for outer in nodes for call in (outer, *outer.walk())):
        if change and node.kind == "check":
            value = node.args[0]
            # A type is no branch.
            if value.varies >= Varies.WITH_DATA and value.node.target is not type:
                return node, change
        if "random" in node.marks:
            change = "drawn random numbers"
        elif any(value.root.node.target is None for value in node.writes):
            change = "written to a tensor from outside"
    return None


def require_lone_thread(check: Node, change: str) -> None:
    for thread in threading.enumerate():
        if thread.ident != threading.get_ident() and not _is_housekeeper(thread):
            cause = (
                "another thread is running, and the program branches on "
                f"a value after it has {change}"
            )
            remedy = "Branch first, or compile the parts before and after it separately."
            raise OtherThreadsError(cause, place=check.source, remedy=remedy)


def _is_housekeeper(thread: threading.Thread) -> bool:
    """A daemon that has only ever been seen in libraries' code, as those of progress bars and
    notebooks are.
    """
    if not thread.daemon or thread in _seen_in_program:
        return False
    innermost = sys._current_frames().get(thread.ident or 0)
    if innermost and not all(
        _is_library(frame.f_code.co_filename) for frame, _ in walk_stack(innermost)
    ):
        _seen_in_program.add(thread)
        return False
    return True


@cache
def _is_library(file: str) -> bool:
    origin = watch.origin(file)
    return origin is not watch.Origin.GRAPHTAP and (
        origin is not watch.Origin.USER or f"-packages{os.sep}" in file
    )
