"""Decides when a call that misses is worth recording, so that a program that never hits costs
little.
"""

from __future__ import annotations

import sys

_MOST_RECORDINGS = 12.0  # in a row, with no hit between them
_EARNED_BY_HIT = 1 / 2
_EARNED_BY_PYTHON_RUN = 1 / 2048
_MISSES_BEFORE_SKIPPING = 8
_MOST_SKIPPED = 1024  # calls
_BACK_OFF_FACTOR = 16


class RecordingBudget:
    """Three policies, each of which makes calls run as Python for a while.

    - A recording spends the budget, and hits earn it back.
    - After a refusal the next attempt to record waits, for longer each time.
    - When calls keep missing and nothing may be recorded, even the guards are skipped, for longer
      each time.
    """

    def __init__(self, first_back_off: int = 0) -> None:
        self.calls_to_skip = 0  # that run as Python with no look at the guards
        self._next_calls_to_skip = _MISSES_BEFORE_SKIPPING
        self._calls_until_retry = 0
        self._next_back_off = first_back_off
        self._recordings_left = _MOST_RECORDINGS
        self._recordings = 0
        self._hits_counted = 0
        self._misses_in_a_row = 0

    def is_spent(self, hits: int) -> bool:
        """`hits` is the count so far. It is handed in, so that a hit need not call the budget."""
        return self._recordings_left + (hits - self._hits_counted) * _EARNED_BY_HIT < 1

    def allows_recording(self, hits: int, *, has_traces: bool) -> bool:
        """A call has missed."""
        if hits != self._hits_counted:
            self._recordings_left += (hits - self._hits_counted) * _EARNED_BY_HIT
            self._hits_counted = hits
            self._misses_in_a_row = 0
            self._next_calls_to_skip = _MISSES_BEFORE_SKIPPING
        self._recordings_left = min(self._recordings_left, _MOST_RECORDINGS)
        self._misses_in_a_row += 1
        if not self._calls_until_retry and self._recordings_left >= 1:
            return True
        self._calls_until_retry = max(self._calls_until_retry - 1, 0)
        if has_traces and self._misses_in_a_row > _MISSES_BEFORE_SKIPPING:
            self.calls_to_skip = self._next_calls_to_skip
            self._next_calls_to_skip = min(2 * self._next_calls_to_skip, _MOST_SKIPPED)
        return False

    def skips_call(self, *, has_traces: bool) -> bool:
        """Whether a call could neither hit nor be recorded.

        If so, it counts as having been made.
        """
        is_waiting = self._calls_until_retry > 0 and not has_traces
        if not self.calls_to_skip and not is_waiting:
            return False
        self.calls_to_skip = max(self.calls_to_skip - 1, 0)
        self._calls_until_retry = max(self._calls_until_retry - 1, 0)
        return True

    def spend(self) -> None:
        self._recordings_left -= 1
        self._recordings += 1

    def ran_as_python(self) -> None:
        self._recordings_left += _EARNED_BY_PYTHON_RUN

    def back_off(self, *, for_good: bool = False) -> None:
        """A recording was refused.

        The first attempts follow closely, since first calls often set things up.
        """
        self._calls_until_retry = sys.maxsize if for_good else self._next_back_off
        self._next_back_off *= _BACK_OFF_FACTOR
        if self._recordings > 1:
            self._next_back_off += 1
