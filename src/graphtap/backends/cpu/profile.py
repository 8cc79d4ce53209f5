"""Times each task of a plan against its limit: FLOPs over the peak, or bytes over the bandwidth."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from graphtap import _C
from graphtap.backends.cpu import planner
from graphtap.backends.cpu.launches import launch
from graphtap.backends.cpu.memory import huge_pages
from graphtap.backends.cpu.schedule import Signature
from graphtap.backends.cpu.target import CPU
from graphtap.compiler.assembly import Task, assemble
from graphtap.compiler.ir.operations import Procedure
from graphtap.compiler.ir.sizes import hint
from graphtap.compiler.ir.values import Buffer, View
from graphtap.compiler.link import link
from graphtap.compiler.target import Launch
from graphtap.graph.trees import leaves

PROBE_FLOPS, PROBE_BYTES = 1 << 30, 1 << 28  # for each run of a probe
PROBE_SECONDS = 0.2


class TaskCost(NamedTuple):
    """Like tasks of a plan are equal."""

    name: str
    shape: tuple[int, ...]  # of its last result
    flops: int  # of a matrix product, a direct convolution or full attention; 0 for a call of ATen
    bytes: int  # of inputs and constants. Temporaries need not leave the cache, so they are free


@dataclass
class Roofline:
    peak: float  # FLOP/s
    bandwidth: float  # bytes a second, in reading as much data as the plans do
    # Of each of the like tasks, in one call.
    seconds: dict[TaskCost, list[float]] = field(default_factory=dict)

    def limit(self, cost: TaskCost) -> float:
        return max(cost.flops / self.peak, cost.bytes / self.bandwidth)


def profile(call: Callable[[], object], runs: int) -> Roofline | None:
    """`call` calls a compiled program that has not run yet. Its third call's plans are timed."""
    made: list[tuple[_C.LinkedPlan, Sequence[Task], tuple[object, ...]]] = []

    def watched(plan: _C.LinkedPlan, tasks: Sequence[Task]) -> planner.Runnable:
        def run(*inputs: object) -> tuple[object, ...]:
            made.append((plan, tasks, inputs))
            return plan(*inputs)

        return run

    watching, afresh = planner.watcher.set(watched), planner.needs_tasks.set(True)
    try:
        for _ in range(3):
            made.clear()
            call()
    finally:
        planner.watcher.reset(watching)
        planner.needs_tasks.reset(afresh)
    if not made:
        return None
    costs = [_describe(task) for _, tasks, _ in made for task in tasks]
    rounds = [
        [s for plan, _, inputs in made for _, s in plan.profile(*inputs)[:-1]] for _ in range(runs)
    ]
    result = Roofline(peak(), bandwidth(sum(cost.bytes for cost in costs)))
    for cost, seconds in zip(costs, zip(*rounds), strict=True):
        result.seconds.setdefault(cost, []).append(statistics.median(seconds))
    return result


def _describe(task: Task) -> TaskCost:
    operands: object
    if isinstance(task, Launch):
        name, operands, flops = task.name, task.arguments, hint(task.flops)
    else:
        name, operands, flops = (
            f"call {getattr(task.function, '__name__', 'function')}",
            [task.args, task.kwargs],
            0,
        )
    outside = {x for x in leaves(operands, View) if x.buffer.input is not None or x.buffer.recipe}
    results = [x for x in task.writes if isinstance(x, Buffer)]
    return TaskCost(
        name,
        tuple(map(hint, results[-1].shape)) if results else (),
        flops,
        sum(map(_bytes, outside)),
    )


def _bytes(view: View) -> int:
    return min(hint(view.distinct.numel), hint(view.span)) * view.dtype.itemsize


def peak() -> float:
    """The float32 operations a second that torch's threads keep up."""
    return PROBE_FLOPS / statistics.median(
        _probe(f"multiply_only(*a0, {PROBE_FLOPS}, threads)", torch.zeros(1))
    )


def bandwidth(size: int) -> float:
    """The bytes a second at which they reread this many bytes, from whichever cache holds them."""
    size = min(max(size, 1 << 14), PROBE_BYTES) // 4 * 4
    data = huge_pages(size)[:size].view(torch.float32).fill_(1)
    code = f"read_only(a0, a1, {PROBE_BYTES // 4} / a1, thread, threads)"
    return PROBE_BYTES // size * size / statistics.median(_probe(code, data))


def _probe(code: str, data: torch.Tensor) -> Iterator[float]:
    """The seconds of each run of a kernel that evaluates the code, with the data and its length."""
    view = Buffer("data", data.dtype, (len(data),), (1,), input=0).view
    signature = Signature()
    signature.pointer(view)
    signature.number(len(data))
    kernel = launch(
        "probe",
        signature,
        [f"volatile float kept = {code};"],
        headers=["probes.h"],
        work=PROBE_FLOPS,
    )
    plan = link(assemble(Procedure([view], {}, [], []), [kernel], CPU), CPU)
    end = time.perf_counter() + PROBE_SECONDS
    while True:
        yield plan.profile(data)[0][1]
        if time.perf_counter() > end:
            return
