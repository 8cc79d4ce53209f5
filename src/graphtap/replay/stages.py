"""A stage that a backend takes.

It is compiled when it first runs, since only then are there inputs to show.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import Any

from torch import Tensor

from graphtap.backends.segments import compile_segment
from graphtap.errors import CheckFailedError, warn_of_fallback
from graphtap.lowering import LoweringError, Segment
from graphtap.monitor import Recording
from graphtap.replay.calls import routine_of
from graphtap.replay.differentiable import Differentiable
from graphtap.replay.journal import Journal
from graphtap.replay.options import Options
from graphtap.replay.verify import verified
from graphtap.runtime.exclusion import exclusively
from graphtap.runtime.interrupts import RestoreOnInterrupt
from graphtap.signals import reraise_interrupt

MAX_PLANS = 6  # of one stage, for sizes that one plan cannot serve together, such as 1 and more
_RECENT = 8  # calls, within which sizes have to recur


class BackendStage:
    """Either it succeeds, or it has written to none of its inputs."""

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
        self._recording, self._options, self._frozen, self._written = (
            recording,
            options,
            frozen,
            written,
        )
        self._varies = any(value.varies for value in segment.inputs)
        self._plans: list[Callable[..., object]] = []
        self._routine: Callable[..., object] | None = None

    @property
    def shortcut(self) -> Callable[..., object]:
        """The quickest way to run it from now on."""
        return self._plans[0] if self._plans and not self._varies else self.run

    def run(self, *inputs: object) -> object:
        plans = self._plans
        for plan in plans:
            if (outputs := plan(*inputs)) is not None:
                return outputs
        if (
            not plans
            and (fresh := self._compile(inputs, plans))
            and (outputs := fresh(*inputs)) is not None
        ):
            return outputs
        # These sizes may well fail a check, which the calls find out far sooner than a compiler
        # would.
        outputs = self._one_by_one(inputs)
        if 0 < len(plans) < MAX_PLANS:
            self._compile(inputs, plans)
        return outputs

    def _compile(
        self, inputs: tuple[object, ...], tried: list[Callable[..., object]]
    ) -> Callable[..., object] | None:
        if self.note:
            return None
        with RestoreOnInterrupt(), exclusively():
            if self._plans is tried and not self.note:  # else another thread came first
                self._add_plan(inputs)
        return None if self._plans is tried else self._plans[-1]

    def _add_plan(self, inputs: tuple[object, ...]) -> None:
        try:
            self._plans = [*self._plans, self._build(inputs)]
        except CheckFailedError:
            raise
        except Exception as error:
            reraise_interrupt(error)
            self.note = (
                f"{error}"
                if isinstance(error, LoweringError)
                else f"the backend failed with {error!r:.300}"
            )
            if not isinstance(error, LoweringError):
                warn_of_fallback(f"graphtap: {self.note}. Those calls run as they do in eager.")

    def _build(self, inputs: tuple[object, ...]) -> Callable[..., object]:
        options, segment = self._options, self.segment
        plan = compile_segment(
            segment, inputs, options.backend, level=options.level, frozen=self._frozen_among(inputs)
        )
        return (
            verified(plan, segment, self._written, options.backend, options.level)
            if options.verify
            else plan
        )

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
        journal = Journal()
        journal.save_tensors(*(inputs[position] for position in self._written))
        try:
            return self._calls(*inputs)
        except BaseException:
            journal.undo()
            raise


class DifferentiableStage(BackendStage):
    """Where sizes or numbers vary, each plan serves one set of them, and only those that recur get
    a plan.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._varying = [
            i for i, value in enumerate(self.segment.inputs) if value.varies or not value.is_tensor
        ]
        self._varies = bool(self._varying)
        self._by_form: dict[Hashable, Callable[..., object]] = {}
        self._seen: deque[Hashable] = deque(maxlen=_RECENT)

    def run(self, *inputs: object) -> Any:
        if not self._varies:
            return super().run(*inputs)
        if plan := self._by_form.get(form := self._form(inputs)):
            return plan(*inputs)
        plans, outputs = self._plans, self._one_by_one(inputs)
        if len(plans) < MAX_PLANS and form in [*self._seen]:
            self._compile(inputs, plans)
        self._seen.append(form)
        return outputs

    def _form(self, inputs: tuple[object, ...]) -> Hashable:
        varying = map(inputs.__getitem__, self._varying)
        return tuple(
            [
                (item.shape, item.stride()) if isinstance(item, Tensor) else repr(item)
                for item in varying
            ]
        )

    def _build(self, inputs: tuple[object, ...]) -> Callable[..., object]:
        plan = Differentiable(
            self.segment,
            inputs,
            self._calls,
            self._written,
            self._options,
            self._frozen_among(inputs),
        )
        self._by_form[self._form(inputs)] = plan
        return plan
