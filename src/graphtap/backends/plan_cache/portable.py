"""A compiled segment as text, and the way from a job to it, and from it to a callable."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence

from graphtap.backends.cpu import planner, toolchain
from graphtap.backends.cpu.target import source_texts
from graphtap.backends.plan_cache.codec import decode, encode
from graphtap.backends.plan_cache.jobs import Job
from graphtap.backends.plans import CompiledSegment
from graphtap.compiler.plan import Plan
from graphtap.lowering import lower
from graphtap.lowering.lowered import Wrapper


def build(job: Job) -> str:
    """Lowers and compiles it. The kernels go to their own cache."""
    lowered = lower(job.segment, job.examples)
    frozen = [position for position, source in enumerate(lowered.sources) if source in job.frozen]
    plan, fallback = planner.plan_and_fallback(lowered.module, frozen)
    document = {
        "code": lowered.wrapper.code,
        "names": encode(lowered.wrapper.names),
        "outputs": len(job.segment.outputs),
        "threads": job.threads,
        "plan": encode(plan),
    }
    # The second line is read only if the plan ever gives up.
    text = "\n".join(
        json.dumps(part, separators=(",", ":")) for part in (document, encode(fallback))
    )
    toolchain.load(source_texts(plan.kernels))
    return text


class PortablePlan:
    def __init__(self, text: str, *, is_new: bool = True) -> None:
        self._has_kernels = is_new
        first, self._fallback = text.split("\n")
        document = json.loads(first)
        self.threads: int = document["threads"]  # that its loops were arranged for
        self._wrapper = Wrapper(document["code"], decode(document["names"]))
        self._encoded_plan = document["plan"]
        nothing = (None,) * document["outputs"]
        self._conditions = self._wrapper.around(lambda *_: nothing)
        self._shared: CompiledSegment | None = None

    @functools.cached_property
    def _plan(self) -> Plan:
        plan: Plan = decode(self._encoded_plan)
        self._encoded_plan = None
        return plan

    def holds_for(self, inputs: Sequence[object]) -> bool:
        return self._conditions(*inputs) is not None

    def has_kernels(self) -> bool:
        """They may have been dropped from their cache."""
        if not self._has_kernels:
            self._has_kernels = toolchain.load_if_built(source_texts(self._plan.kernels))
        return self._has_kernels

    def link(self) -> CompiledSegment:
        """Callers share one callable, unless it keeps what it has computed from frozen weights."""
        if self._shared:
            return self._shared
        fallback = functools.partial(_read_plan, self._fallback)
        linked = self._wrapper.around(planner.link_plan(self._plan, fallback))
        if not self._plan.constants.inputs:
            self._shared = linked
        return linked


def _read_plan(text: str) -> Plan:
    plan: Plan = decode(json.loads(text))
    return plan
