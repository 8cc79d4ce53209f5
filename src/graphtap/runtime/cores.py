"""Shares the processor's cores between replays and the background compiler.

An op that is spread over all cores waits for its slowest thread. If that one shares its core with a
compiler, each op waits for a time slice, and a request takes several times as long.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

import torch

from graphtap import _C

T = TypeVar("T")

_PARKED_MILLISECONDS = 500

_C.connect_threads(torch._C.__file__)

# Set while the background compiler may have work. It says whether that is still so.
is_compiler_busy: Callable[[], bool] | None = None


def available() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def for_the_compiler() -> int:
    return min(max(available() // 4, 1), 8)


def thread_count() -> int:
    """What the program has set, even where a replay now uses fewer."""
    return _C.usual_threads() or torch.get_num_threads()


def call_beside_the_compiler(function: Callable[..., T], *args: object) -> T:
    """On the cores that it leaves, unless each run has to give the same bits."""
    threads, is_busy = thread_count(), is_compiler_busy
    if is_busy and is_busy():
        stop_spinning()
        if not torch.are_deterministic_algorithms_enabled():
            threads = min(threads, available() - for_the_compiler())
    return _C.call_on_threads(threads, function, *args)


def stop_spinning() -> None:
    """For a while, torch's threads sleep between ops, and the compiler gets the time that they
    would have spun away. That covers what runs outside replays, such as backward.

    OpenMP has no call for it, but stops spinning when it has more threads than there are cores.
    """
    spare_cores = available() - thread_count()
    if thread_count() > 1 and 0 <= spare_cores < for_the_compiler():
        _C.park_team(spare_cores + 2, _PARKED_MILLISECONDS)  # a team's leader does not count
