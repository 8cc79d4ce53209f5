"""A stage that a backend takes. It is compiled when it first runs, since only then are there inputs to show."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from graphtap import backends
from graphtap.errors import CheckFailedError, GraphtapWarning
from graphtap.lowering import LoweringError, Segment
from graphtap.monitor import Recording
from graphtap.replay.calls import routine_of
from graphtap.replay.journal import Journal

MAX_PLANS = 6  # of one stage, for sizes that one plan cannot serve together, such as 1 and more


@dataclass(frozen=True)
class Options:
    backend: Any = "native"
    freeze: bool = False
    dynamic: Any = None
    fullgraph: bool = False
    level: str = "aten"
    verify: bool = False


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
        self._calls: Callable[..., Any] | None = None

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
        options = self._options
        try:
            plan = self._build(inputs)
        except CheckFailedError:
            raise
        except Exception as error:
            self.note = f"{error}" if isinstance(error, LoweringError) else f"the backend failed with {error!r:.300}"
            if not isinstance(error, LoweringError):
                warnings.warn(f"graphtap: {self.note}. Those calls run as they do in eager.", GraphtapWarning, 2)
            return None
        if options.verify:
            from graphtap.replay.verify import verified

            plan = verified(plan, self.segment, self._written, self._build_for)
        self._plans = [*self._plans, plan]
        return plan

    def _build(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        options = self._options
        return backends.compile_segment(self.segment, inputs, options.backend, level=options.level, frozen=self._frozen)

    def _build_for(self, segment: Segment, inputs: Any) -> Callable[..., Any]:
        return backends.compile_segment(segment, inputs, self._options.backend, level=self._options.level)

    def _one_by_one(self, inputs: tuple[Any, ...]) -> Any:
        segment = self.segment
        if self._calls is None:
            self._calls = routine_of(
                self._recording, segment.nodes, segment.inputs, tuple(segment.outputs), segment.mode
            )
        journal = Journal()
        journal.save_tensors(*(inputs[position] for position in self._written))
        try:
            return self._calls(*inputs)
        except BaseException:
            journal.undo()
            raise
