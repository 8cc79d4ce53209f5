"""Threads take turns where a replay or a recording would otherwise lose another's update."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# Seconds, after which a thread takes the turn anyway: the one that has it may be waiting for this
# one.
PATIENCE = 10.0


class Turn:
    """A lock that its holder can give up early, and that cannot deadlock.

    Other threads may pass it by, until the holder closes the way.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._taken_at = 0.0
        self._passing: set[object] = set()
        self._is_closed = False
        self.was_passed = False  # while its latest holder had it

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
            self._holder, self._taken_at = threading.get_ident(), time.monotonic()
            self.was_passed = bool(self._passing)
            return function(*args)
        finally:
            self.give_up()

    def give_up(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = None
            with suppress(RuntimeError):  # two threads ran out of patience together
                self._lock.release()

    def is_held_beyond(self, seconds: float) -> bool:
        """Waits until it is free, or until its holder has had it for that long."""
        if threading.active_count() == 1:
            return False
        while self.is_taken and time.monotonic() < self._taken_at + seconds:
            time.sleep(0.002)
        return self.is_taken

    def pass_by(self, function: Callable[[], T], if_closed: Callable[[], T]) -> T:
        token = object()
        try:
            self._passing.add(token)
            if not self._is_closed:
                self.was_passed = True
                return function()
        finally:
            self._passing.discard(token)
        return self.run(if_closed)

    def close(self) -> None:
        """For good. It waits for those who are passing."""
        if self._is_closed:
            return
        self._is_closed = True
        deadline = time.monotonic() + PATIENCE
        while self._passing and threading.active_count() > 1 and time.monotonic() < deadline:
            time.sleep(0.002)

    @property
    def is_closed(self) -> bool:
        return self._is_closed
