"""Keeps memory that has been freed from adding to the process's peak."""

from __future__ import annotations

import ctypes
import math
import os
import resource
from collections.abc import Iterable

from graphtap import _C
from graphtap.graph import Value
from graphtap.signals import reraise_interrupt

LARGE_TENSOR = 1 << 18  # bytes. A smaller one is not worth a few microseconds on every call.
_WORTHWHILE_GROWTH = 1.02  # of the resident memory, from one trim to the next
_SCRATCH_FACTOR = 3  # an op may need this many times the memory of its results

_after_last_trim = 0  # resident bytes


def release_free_heap() -> None:
    """glibc keeps the pages of what has been freed, and memory of other sizes would come on top."""
    try:
        ctypes.CDLL(None).malloc_trim(0)
    except (AttributeError, OSError, TypeError) as error:
        reraise_interrupt(error)  # an alarm's TimeoutError is an OSError too


def new_bytes(results: Iterable[Value]) -> int:
    """The memory that a call allocated for its results."""
    return sum(
        math.prod(value.shape) * value.dtype.itemsize
        for value in results
        if value.dtype and not value.base and not value.same
    )


def make_room(size: int) -> None:
    """Gives unused memory back to the system, if results of this size could raise the peak.

    Small objects that are made between tensors, as a graph's are, split the heap's free blocks, so
    that later tensors need new ones. But pages that are given back are slow to touch again.
    """
    global _after_last_trim
    if size < LARGE_TENSOR:
        return
    resident = _resident()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    _after_last_trim = min(_after_last_trim, resident)
    has_grown = resident > _after_last_trim * _WORTHWHILE_GROWTH
    if has_grown and resident + _SCRATCH_FACTOR * size > peak:
        _C.release_arenas()
        release_free_heap()
        _after_last_trim = _resident()


def _resident() -> int:
    """In bytes. It is 0 on systems other than Linux."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(100).split()[1]) * os.sysconf("SC_PAGESIZE")
    except OSError as error:
        reraise_interrupt(error)
        return 0
