"""What the recordings of all threads share, and what becomes of them in the child of a fork."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from graphtap.recorder.calls import Calls
from graphtap.recorder.interrupts import interrupts
from graphtap.recorder.stacks import FUNCTION_MODES

_lock = threading.RLock()
_threads: list[int] = []  # an entry for each recording that needs the stance
_stance = ExitStack()


@contextmanager
def dynamo_aside() -> Iterator[None]:
    """The stance belongs to the process, so the first recording to begin sets it and the last to end restores it."""
    entry: list[int] = []
    try:
        with _lock, interrupts(held=True):
            if not _threads:
                _stance.enter_context(torch.compiler.set_stance("force_eager"))
            entry.append(threading.get_ident())
            _threads.extend(entry)
        yield
    finally:
        with _lock, interrupts(held=True):
            for thread in entry:
                _threads.remove(thread)
            if not _threads:
                _stance.close()


def _after_fork() -> None:
    """A worker would go on recording for ever, into a graph that nobody reads."""
    global _lock
    _lock = threading.RLock()
    _threads[:] = [thread for thread in _threads if thread == threading.get_ident()]
    if not _threads:
        _stance.close()
    for mode in FUNCTION_MODES.modes():
        if isinstance(mode, Calls):
            mode.recorder.stop()


os.register_at_fork(after_in_child=_after_fork)
