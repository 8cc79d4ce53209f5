"""What the recordings of all threads share, and what becomes of them in the child of a fork."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from graphtap.recorder.calls import Calls
from graphtap.runtime.interrupts import interrupts
from graphtap.runtime.stacks import FUNCTION_MODES

_THRESHOLD = 50_001  # objects; about 3,000 ops
_OLDER_THRESHOLD = 30  # collections of the youngest generation
_FROZEN_BY_PYTHON = 1000  # objects at most, in 3.12
_agings_left = 128
_lock = threading.RLock()
_threads: dict[object, int] = {}  # of each recording that needs the stance
_stance = ExitStack()


def can_set_dynamo_aside() -> bool:
    return (
        hasattr(sys.modules.get("torch._dynamo"), "set_stance")  # not while it is imported
        and torch._C._dynamo.eval_frame.get_eval_frame_callback() is None
    )


@contextmanager
def dynamo_aside() -> Iterator[None]:
    """The stance belongs to the process, so the first recording to begin sets it and the last to
    end restores it.
    """
    recording = object()
    try:
        with _lock, interrupts(held=True):
            if not _threads:
                _stance.enter_context(torch.compiler.set_stance("force_eager"))
            _threads[recording] = threading.get_ident()
        yield
    finally:
        try:
            _end(recording)
        except BaseException:  # an interrupt may have come before it could be held
            _end(recording)
            raise


def _end(*recordings: object) -> None:
    with _lock, interrupts(held=True):
        for recording in recordings:
            _threads.pop(recording, None)
        if not _threads:
            _stance.close()


@contextmanager
def collecting_less() -> Iterator[None]:
    """A graph's objects count toward the next collection, and would bring it many times sooner than
    in eager.
    """
    before = gc.get_threshold()
    is_ours = 0 < before[0] < _THRESHOLD  # if not, the program or another thread has seen to it
    try:
        if is_ours:
            gc.set_threshold(_THRESHOLD, max(before[1], _OLDER_THRESHOLD))
        yield
    finally:
        if is_ours and gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(*before)


def age_without_collecting() -> None:
    """Moves what has just been made to the oldest generation, where it would end up anyway.

    On the usual way there it would count as growth, and a large trace would set off a full
    collection, which stops every thread for half a second in a process that has transformers
    loaded. This is done only so often, so that traces which have been dropped are still collected.
    """
    global _agings_left
    if _agings_left and gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        _agings_left = 0  # the program uses freezing, and each count walks all that it froze
    if _agings_left:
        _agings_left -= 1
        gc.freeze()
        gc.unfreeze()


def _after_fork() -> None:
    """A worker would go on recording for ever, into a graph that nobody reads."""
    global _lock
    _lock = threading.RLock()
    _end(*(recording for recording, thread in _threads.items() if thread != threading.get_ident()))
    for mode in FUNCTION_MODES.modes():
        if isinstance(mode, Calls):
            mode.recorder.stop()


os.register_at_fork(after_in_child=_after_fork)
