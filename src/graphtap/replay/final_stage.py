"""Makes the calls of a replay's final stage one by one, with no copy of all that it writes.

A training step writes every weight and all of its optimizer's state, but only after the last call
that can fail. So only what is written before that call is saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from graphtap.lowering import Segment
from graphtap.monitor import Recording
from graphtap.replay.calls import PartlyDoneError, routine_of
from graphtap.replay.failures import can_fail
from graphtap.replay.journal import Journal


class FinalCalls:
    """They succeed, or have written to none of their inputs, or raise PartlyDoneError."""

    def __init__(self, recording: Recording, segment: Segment, written: Sequence[int]) -> None:
        nodes, inputs = segment.nodes, segment.inputs
        numbers = {value: i for i, value in enumerate(inputs) if type(value.sample) in (int, float)}
        risky = len(nodes)  # how many nodes there are up to the last that can fail
        while risky and not can_fail(nodes[risky - 1], numbers):
            risky -= 1
        written_early = {value.root for node in nodes[:risky] for value in node.writes}
        self._written = written
        self._written_early = [i for i in written if inputs[i].root in written_early]

        used_late = {value for node in nodes[risky:] for value in (*node.inputs, *node.outputs)}
        floats = {x.dtype for x in used_late if x.dtype and x.dtype.is_floating_point}
        self._late_numbers = [i for value, i in numbers.items() if value in used_late]
        self._largest_number = min((torch.finfo(dtype).max for dtype in floats), default=0)

        late_writes = (i for i in range(risky, len(nodes)) if nodes[i].writes)
        commit = next(late_writes, None) if len(self._written_early) < len(written) else None
        outputs = tuple(segment.outputs)
        self._calls = routine_of(recording, nodes, inputs, outputs, segment.mode, commit)

    def run(self, inputs: Sequence[Any]) -> object:
        saved = self._written_early if self._numbers_fit(inputs) else self._written
        journal = Journal()
        journal.save_tensors(*(inputs[position] for position in saved))
        try:
            return self._calls(*inputs)
        except PartlyDoneError as failure:
            if saved is not self._written:
                raise
            journal.undo()
            raise failure.error from None
        except BaseException:
            journal.undo()
            raise

    def _numbers_fit(self, inputs: Sequence[Any]) -> bool:
        limit = min(self._largest_number, torch.iinfo(torch.int64).max)
        return all(abs(inputs[position]) <= limit for position in self._late_numbers)
