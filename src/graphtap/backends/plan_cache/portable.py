"""A compiled segment as text, and the way from a job to it, and from it to a callable."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict

from graphtap.backends.cpu import planner, toolchain
from graphtap.backends.cpu.target import source_texts
from graphtap.backends.plan_cache.codec import decode, encode
from graphtap.backends.plan_cache.jobs import Job
from graphtap.backends.plans import CompiledSegment
from graphtap.compiler.plan import Plan
from graphtap.lowering import lower
from graphtap.lowering.lowered import Wrapper
from graphtap.lowering.saved import CompiledBackward, Saved


def build(job: Job) -> str:
    """Lowers and compiles it. The kernels go to their own cache.

    The first line describes it. Then come two for each graph: its plan, and the plan that is read
    only if that one ever gives up.
    """
    if job.segment.differentiated is None:
        joint, lowered = None, lower(job.segment, job.examples)
    else:
        from graphtap.lowering.joint import lower_joint  # it imports sympy and Dynamo

        joint = lower_joint(job.segment, job.examples)
        lowered = joint.forward
    frozen = [position for position, source in enumerate(lowered.sources) if source in job.frozen]
    pairs = [planner.plan_and_fallback(lowered.module, frozen)]
    if joint:
        pairs.append(planner.plan_and_fallback(joint.backward, ()))
    document = {
        "code": lowered.wrapper.code,
        "names": encode(lowered.wrapper.names),
        "outputs": len(lowered.module.graph.output_node().meta["val"]),
        "threads": job.threads,
        "saved": asdict(joint.saved) if joint else None,
    }
    parts = [document, *(encode(plan) for pair in pairs for plan in pair)]
    text = "\n".join(json.dumps(part, separators=(",", ":")) for part in parts)
    for plan, _ in pairs:
        toolchain.load(source_texts(plan.kernels))
    return text


class PortablePlan:
    def __init__(self, text: str, *, is_new: bool = True) -> None:
        self._has_kernels = is_new
        first, *lines = text.split("\n")
        self._plan_texts, self._fallback_texts = lines[::2], lines[1::2]
        document = json.loads(first)
        self.threads: int = document["threads"]  # that its loops were arranged for
        self._wrapper = Wrapper(document["code"], decode(document["names"]))
        self._saved = Saved(**document["saved"]) if document["saved"] else None
        nothing = (None,) * document["outputs"]
        self._conditions = self._wrapper.around(lambda *_: nothing)
        self._shared: CompiledSegment | None = None

    @functools.cached_property
    def _plans(self) -> list[Plan]:
        texts, self._plan_texts = self._plan_texts, []
        return list(map(_read_plan, texts))

    def holds_for(self, inputs: Sequence[object]) -> bool:
        return self._conditions(*inputs) is not None

    def has_kernels(self) -> bool:
        """They may have been dropped from their cache."""
        if not self._has_kernels:
            sources = (source_texts(plan.kernels) for plan in self._plans)
            self._has_kernels = all(map(toolchain.load_if_built, sources))
        return self._has_kernels

    def link(self) -> CompiledSegment:
        """Callers share one callable, unless it keeps what it has computed from frozen weights."""
        if self._shared:
            return self._shared
        forward, *backward = (
            planner.link_plan(plan, functools.partial(_read_plan, fallback))
            for plan, fallback in zip(self._plans, self._fallback_texts)
        )
        linked = self._wrapper.around(forward)
        if self._saved:
            linked = CompiledBackward(backward[0], self._saved).after(linked)
        if not self._plans[0].constants.inputs:
            self._shared = linked
        return linked


def _read_plan(text: str) -> Plan:
    plan: Plan = decode(json.loads(text))
    return plan
