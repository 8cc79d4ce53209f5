"""Whether other threads may be running the user's code."""

from __future__ import annotations

import os
import sys
import threading
from functools import cache
from traceback import walk_stack
from weakref import WeakSet

from graphtap.frames import watch

_seen_in_program: WeakSet[threading.Thread] = WeakSet()


def is_alone() -> bool:
    this = threading.get_ident()
    return all(thread.ident == this or _is_housekeeper(thread) for thread in threading.enumerate())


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
