"""Compiling imports modules and switches global settings, so no other thread, fork or Ctrl-C may
cut into it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from graphtap.runtime.interrupts import interrupts

# Seconds that a fork waits, since a user's backend may be waiting for that very fork.
_PATIENCE = 30
_lock = threading.RLock()


@contextmanager
def exclusively() -> Iterator[None]:
    with _lock, interrupts(held=True):
        yield


def _release() -> None:
    with suppress(RuntimeError):  # the fork gave up waiting
        _lock.release()


def _renew() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(
    before=lambda: _lock.acquire(timeout=_PATIENCE), after_in_parent=_release, after_in_child=_renew
)
