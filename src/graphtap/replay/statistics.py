"""What became of a program's calls. `explain` prints it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.graph import Source
from graphtap.replay.misses import Miss, readable
from graphtap.replay.names import library_of

_MOST_REASONS = 20


@dataclass(slots=True)
class Statistics:
    hits: int = 0
    recordings: int = 0
    python_runs: int = 0  # calls that were neither replayed nor recorded
    misses: Counter[Miss] = field(default_factory=Counter)  # why a call was recorded again
    refusals: Counter[Miss] = field(default_factory=Counter)  # why a call ran as Python
    timesheet: _C.Timesheet = field(default_factory=_C.Timesheet)  # kept for inner frames

    def count_miss(self, miss: Miss) -> None:
        _count(self.misses, miss)

    def excuse_first_call(self) -> None:
        """The one refusal so far was of the first call, and a later one has been recorded."""
        advice = "That was the first call only, so there is nothing to change."
        self.refusals = Counter(replace(reason, advice=advice) for reason in self.refusals)

    def count_refusal(self, refusal: NotReplayableError, own_line: Source | None) -> None:
        """`own_line` is the user's nearest, for a refusal that lies inside a library."""
        place, remedy = refusal.place, refusal.remedy
        if library := library_of(place):
            place = f"{own_line}, inside {library} at {place}" if own_line else place
            remedy = (
                f"That code is part of {library}, so there is nothing to change in yours. "
                "What lies around it is replayed where it can be."
            )
        _count(self.refusals, Miss(readable(refusal.cause), place, remedy))


def _count(reasons: Counter[Miss], reason: Miss) -> None:
    if reason in reasons or len(reasons) < _MOST_REASONS:
        reasons[reason] += 1
