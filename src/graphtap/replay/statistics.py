"""What became of a program's calls. `explain` prints it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from graphtap.errors import NotReplayableError
from graphtap.replay.misses import Miss, readable

_MOST_REASONS = 20


@dataclass(slots=True)
class Statistics:
    hits: int = 0
    recordings: int = 0
    python_runs: int = 0  # calls that were neither replayed nor recorded
    misses: Counter[Miss] = field(default_factory=Counter)  # why a call was recorded again
    refusals: Counter[Miss] = field(default_factory=Counter)  # why a call ran as Python

    def count_miss(self, miss: Miss) -> None:
        _count(self.misses, miss)

    def count_refusal(self, refusal: NotReplayableError) -> None:
        _count(self.refusals, Miss(readable(refusal.cause), refusal.place, refusal.remedy))


def _count(reasons: Counter[Miss], reason: Miss) -> None:
    if reason in reasons or len(reasons) < _MOST_REASONS:
        reasons[reason] += 1
