"""Finds a segment's plan: among those of like segments, on disk, or by having it compiled."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from graphtap import _C, torch_details
from graphtap.backends.cpu import planner, toolchain
from graphtap.backends.plan_cache import background, disk, portable
from graphtap.backends.plan_cache.codec import NotPortableError
from graphtap.backends.plan_cache.jobs import job_of, key_of, read_job
from graphtap.backends.plan_cache.portable import PortablePlan
from graphtap.backends.plans import CompiledSegment
from graphtap.errors import CheckFailedError
from graphtap.lowering import LoweringError, Segment
from graphtap.runtime import cores
from graphtap.runtime.timesheet import Activity


class _Entry:
    """The plans of one key. Each holds for some sizes."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.plans = [PortablePlan(text, is_new=False) for text in disk.load(key)]
        self.ticket: background.Ticket | None = None  # one job at a time, for all who share it

    def collect(self) -> None:
        if self.ticket and self.ticket.is_done():
            reply, self.ticket = self.ticket.reply, None
            if reply:
                _C.add_seconds(Activity.COMPILING_IN_BACKGROUND, reply["seconds"])
            if reply and "plan" in reply:
                self.plans.insert(0, PortablePlan(reply.pop("plan")))


_entries: WeakValueDictionary[str, _Entry] = WeakValueDictionary()


class PlanLookup:
    """Any method may raise NotPortableError, after which the caller has to compile for itself."""

    def __init__(self, segment: Segment, frozen: Collection[int]) -> None:
        if not planner.can_share_plans():
            raise NotPortableError("a plan that must be made afresh")
        torch_details.warn_if_without_openmp()
        self._segment, self._frozen = segment, frozen
        self._is_exact = torch.are_deterministic_algorithms_enabled()
        self._entry: _Entry | None = None
        self._ticket: background.Ticket | None = None

    @property
    def has_job(self) -> bool:
        """Whose outcome `find` has yet to see."""
        return self._ticket is not None

    def is_waiting(self) -> bool:
        return self._ticket is not None and not self._ticket.is_done()

    def find(self, inputs: Sequence[object]) -> CompiledSegment | None:
        """A plan that holds for these inputs, if one is ready. Raises what the last job raised."""
        entry = self._entry_for(inputs)
        is_answered = self._ticket is not None and self._ticket.is_done()
        entry.collect()
        if self._ticket and is_answered:
            reply, self._ticket = self._ticket.reply, None
            if reply and "error" in reply:
                raise _error_in(reply)
        for plan in entry.plans:
            is_tuned = plan.threads == cores.thread_count() or not toolchain.has_compiler()
            if is_tuned and plan.holds_for(inputs) and plan.has_kernels():
                return plan.link()
        return None

    def compile_now(self, inputs: Sequence[object]) -> CompiledSegment:
        entry = self._entry_for(inputs)
        text = portable.build(read_job(job_of(self._segment, inputs, self._frozen)))
        disk.save(entry.key, text)
        entry.plans.insert(0, plan := PortablePlan(text))
        return plan.link()

    def compile_in_background(self, inputs: Sequence[object]) -> None:
        entry = self._entry_for(inputs)
        if entry.ticket is None:
            job = job_of(self._segment, inputs, self._frozen)
            entry.ticket = background.submit(entry.key, job)
        self._ticket = entry.ticket

    def _entry_for(self, inputs: Sequence[object]) -> _Entry:
        if self._entry is None or self._is_exact:
            key = key_of(self._segment, inputs, self._frozen, exact=self._is_exact)
            self._entry = _entries.get(key) or _entries.setdefault(key, _Entry(key))
        return self._entry


def _error_in(reply: dict[str, Any]) -> Exception:
    name, cause = reply["error"], reply["cause"]
    for kind in (LoweringError, CheckFailedError):
        if name == kind.__name__:
            return kind(cause, place=reply["place"])
    for other in (NotPortableError, toolchain.CompilerError):
        if name == other.__name__:
            return other(cause)
    return RuntimeError(f"{name}: {cause}")
