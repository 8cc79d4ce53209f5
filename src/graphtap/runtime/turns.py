"""Threads take turns where a replay or a recording would otherwise lose another's update."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# Seconds, after which a thread takes the turn anyway: the one that has it may be waiting for this
# one.
PATIENCE = 10.0


class Turn:
    """A lock that its holder can give up early, and that cannot deadlock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None

    @property
    def is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    @property
    def is_taken(self) -> bool:
        return self._lock.locked()

    def run(self, function: Callable[..., T], *args: object) -> T:
        try:
            # A lone thread finds it locked only after a fork or an interrupt.
            if not self._lock.acquire(blocking=False) and threading.active_count() > 1:
                self._lock.acquire(timeout=PATIENCE)
            self._holder = threading.get_ident()
            return function(*args)
        finally:
            self.give_up()

    def give_up(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = None
            with suppress(RuntimeError):  # two threads ran out of patience together
                self._lock.release()
