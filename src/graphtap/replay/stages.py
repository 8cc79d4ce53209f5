"""A stage that a backend takes. It is compiled when it first runs, since only then are there inputs to show."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from graphtap.backends.segments import compile_segment
from graphtap.errors import CheckFailedError, GraphtapWarning
from graphtap.lowering import LoweringError, Segment
from graphtap.monitor import Recording
from graphtap.replay.calls import routine_of
from graphtap.replay.differentiable import Differentiable
from graphtap.replay.journal import Journal
from graphtap.replay.options import Options
from graphtap.replay.verify import verified

MAX_PLANS = 6  # of one stage, for sizes that one plan cannot serve together, such as 1 and more


class BackendStage:
    """Either it succeeds, or it has written to none of its inputs."""

    def __init__(
        self, recording: Recording, segment: Segment, options: Options, frozen: Collection[int], written: list[int]
    ) -> None:
        self.segment = segment
        self.note = ""  # why its calls are made one by one, if they are
        self._recording, self._options, self._frozen, self._written = recording, options, frozen, written
        self._varies = any(value.varies for value in segment.inputs)
        self._plans: list[Callable[..., Any]] = []

    @property
    def shortcut(self) -> Callable[..., Any]:
        """The quickest way to run it from now on."""
        return self._plans[0] if self._plans and not self._varies else self.run

    def run(self, *inputs: Any) -> Any:
        for plan in self._plans:
            if (outputs := plan(*inputs)) is not None:
                return outputs
        if not self._plans and (fresh := self._compile(inputs)) and (outputs := fresh(*inputs)) is not None:
            return outputs
        # These sizes may well fail a check, which the calls find out far sooner than a compiler would.
        outputs = self._one_by_one(inputs)
        if 0 < len(self._plans) < MAX_PLANS:
            self._compile(inputs)
        return outputs

    def _compile(self, inputs: tuple[Any, ...]) -> Callable[..., Any] | None:
        if self.note:
            return None
        try:
            plan = self._build(inputs)
        except CheckFailedError:
            raise
        except Exception as error:
            self.note = f"{error}" if isinstance(error, LoweringError) else f"the backend failed with {error!r:.300}"
            if not isinstance(error, LoweringError):
                warnings.warn(f"graphtap: {self.note}. Those calls run as they do in eager.", GraphtapWarning, 2)
            return None
        self._plans = [*self._plans, plan]
        return plan

    def _build(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        options, segment = self._options, self.segment
        plan = compile_segment(segment, inputs, options.backend, level=options.level, frozen=self._frozen)
        return verified(plan, segment, self._written, options.backend, options.level) if options.verify else plan

    @cached_property
    def _calls(self) -> Callable[..., Any]:
        segment = self.segment
        return routine_of(self._recording, segment.nodes, segment.inputs, tuple(segment.outputs), segment.mode)

    def _one_by_one(self, inputs: tuple[Any, ...]) -> Any:
        journal = Journal()
        journal.save_tensors(*(inputs[position] for position in self._written))
        try:
            return self._calls(*inputs)
        except BaseException:
            journal.undo()
            raise


class DifferentiableStage(BackendStage):
    def _build(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        return Differentiable(self.segment, inputs, self._calls, self._written, self._options, self._frozen)
