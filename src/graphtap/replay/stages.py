"""A stage that a backend takes.

It is compiled when it first runs, since only then are there inputs to show.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from graphtap import _C
from graphtap.backends.notes import noting_in
from graphtap.errors import CheckFailedError, warn_of_fallback
from graphtap.lowering import LoweringError, Segment
from graphtap.monitor import Recording
from graphtap.replay.calls import routine_of
from graphtap.replay.differentiable import Differentiable
from graphtap.replay.final_stage import FinalCalls
from graphtap.replay.options import Options
from graphtap.replay.recorded_derivative import RecordedDerivative
from graphtap.replay.symbolic_derivative import run_forward
from graphtap.replay.verify import verified
from graphtap.runtime.exclusion import exclusively
from graphtap.runtime.interrupts import RestoreOnInterrupt
from graphtap.runtime.timesheet import Activity, spending_time_on
from graphtap.signals import reraise_interrupt

if TYPE_CHECKING:
    from graphtap.backends.plan_source import PlanSource

MAX_PLANS = 6  # of one stage, for sizes that one plan cannot serve together, such as 1 and more

_Plan = Callable[..., object]


class BackendStage:
    """If it `is_final` and fails, it has written to none of its inputs."""

    _activity_without_plan = Activity.ATEN

    def __init__(
        self,
        recording: Recording,
        segment: Segment,
        options: Options,
        frozen: Collection[int],
        written: list[int],
    ) -> None:
        self.segment = segment
        self.note = ""  # why its calls are made one by one, if they are
        self.backend_notes: list[str] = []
        self.is_final = False  # the replay commits with it, and has not saved what it writes
        self._recording, self._options = recording, options
        self._frozen, self._written = frozen, written
        is_joint = segment.differentiated is not None
        self._varies = is_joint or any(value.varies for value in segment.inputs)
        self._plans: list[_Plan] = []
        self._source: PlanSource | None = None
        self._routine: Callable[..., object] | None = None
        self._final_calls: FinalCalls | None = None

    @property
    def is_settled(self) -> bool:
        """Whether `shortcut` will stay what it is."""
        return bool(self._plans or self._varies or self.note)

    @property
    def has_plan(self) -> bool:
        return bool(self._plans)

    @property
    def frozen(self) -> Collection[int]:
        """The positions of the inputs that its plans may take for constants."""
        return self._frozen

    @property
    def shortcut(self) -> Callable[..., object]:
        """The quickest way to run it."""
        return self._plans[0] if self._plans and not self._varies else self.run

    def is_compiling(self) -> bool:
        return self._source is not None and self._source.is_compiling()

    def run(self, *inputs: object) -> object:
        plans = self._plans
        for plan in plans:
            if (outputs := plan(*inputs)) is not None:
                return outputs
        # New sizes may well fail a check, which the calls find out far sooner than a compiler.
        fresh = self._add_plan(inputs, plans, may_compile=False)
        if fresh and (outputs := fresh(*inputs)) is not None:
            return outputs
        _C.spend_time_on(self._activity_without_plan)
        outputs = self._one_by_one(inputs)
        self._prepare_for(inputs, plans)
        return outputs

    def _prepare_for(self, inputs: tuple[object, ...], tried: list[_Plan]) -> None:
        """The stage has just run on them."""
        try:
            if not self.is_compiling():
                self._add_plan(inputs, tried, may_compile=True)
        except CheckFailedError:
            if not self._written:
                raise

    def _add_plan(
        self, inputs: tuple[object, ...], tried: list[_Plan], *, may_compile: bool
    ) -> _Plan | None:
        if self.note or len(tried) >= MAX_PLANS:
            return None
        with spending_time_on(Activity.COMPILING), RestoreOnInterrupt(), exclusively():
            if self._plans is not tried or self.note:  # another thread came first
                return None if self._plans is tried else self._plans[-1]
            try:
                with noting_in(self.backend_notes):
                    plan = self._get_plan(inputs, may_compile)
                if plan:
                    self._plans = [*tried, plan]
                return plan
            except CheckFailedError:
                raise
            except LoweringError as error:
                self.note = str(error)
            except Exception as error:
                reraise_interrupt(error)
                name = "native backend" if self._options.backend == "native" else "backend"
                self.note = f"the {name} failed with {error!r:.300}"
                warn_of_fallback(f"graphtap: {self.note}. Those calls run as they do in eager.")
        return None

    def _get_plan(self, inputs: tuple[object, ...], may_compile: bool) -> _Plan | None:
        options, segment = self._options, self.segment
        plan = self._from_source(inputs, may_compile)
        if plan and options.verify:
            checked: _Plan = verified(plan, segment, self._written, options.backend, options.level)
            return checked
        return plan

    def _from_source(self, inputs: tuple[object, ...], may_compile: bool) -> _Plan | None:
        if self._source is None:
            self._source = self._options.plan_source(self.segment, self._frozen_among(inputs))
        is_first = not self._plans and self._source.waits
        return self._source.get(inputs, may_compile=may_compile or is_first)

    def _frozen_among(self, inputs: tuple[Any, ...]) -> list[int]:
        """An inference tensor has no version counter, so a change to it could not be noticed."""
        return [position for position in self._frozen if not inputs[position].is_inference()]

    @property
    def _calls(self) -> Callable[..., Any]:
        if self._routine is None:  # not by cached_property, whose lock a fork could leave held
            part = self.segment
            self._routine = routine_of(
                self._recording, part.nodes, part.inputs, tuple(part.outputs), part.mode
            )
        return self._routine

    def _one_by_one(self, inputs: tuple[Any, ...]) -> object:
        if not self.is_final or not self._written:
            return self._calls(*inputs)
        if self._final_calls is None:
            self._final_calls = FinalCalls(self._recording, self.segment, self._written)
        return self._final_calls.run(inputs)


class DifferentiableStage(BackendStage):
    """Its plans leave an autograd node on its one differentiable result."""

    _activity_without_plan = Activity.AUTOGRAD
    _recorded: RecordedDerivative | None = None  # whose plans may not be ready yet

    def is_compiling(self) -> bool:
        return self._recorded.is_compiling() if self._recorded else super().is_compiling()

    def _get_plan(self, inputs: tuple[object, ...], may_compile: bool) -> _Plan | None:
        segment, calls, written = self.segment, self._calls, self._written
        if segment.differentiated is not None:
            plan = self._from_source(inputs, may_compile)
            forward = plan and partial(run_forward, segment, plan)
            return forward and Differentiable(segment, calls, written, forward)
        if self._recorded is None:
            frozen = self._frozen_among(inputs)
            self._recorded = RecordedDerivative(
                segment, inputs, calls, written, self._options, frozen
            )
        if not self._recorded.get_plans(inputs):
            return None
        return Differentiable(segment, calls, written, self._recorded.run_forward)
