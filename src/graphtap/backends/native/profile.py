"""Times each step of a program's plans against its limit: FLOPs over the peak, or bytes over the bandwidth."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from graphtap import _C

from . import planner, toolchain
from .assembly import assemble
from .codegen import Kernel
from .folding import huge_pages
from .sizes import hint
from .steps import Call, Program
from .values import Buffer, View, leaves

PROBE_FLOPS, PROBE_BYTES = 1 << 30, 1 << 28  # for each run of a probe
PROBE_SECONDS = 0.2


class Step(NamedTuple):
    """Like steps of a plan are equal."""

    name: str
    shape: tuple[int, ...]  # of its last result
    flops: int  # of a matrix product, a direct convolution or full attention; 0 for a call of ATen
    bytes: int  # of inputs and constants. Temporaries need not leave the cache, so they are free


@dataclass
class Profile:
    peak: float  # FLOP/s
    bandwidth: float  # bytes a second, in reading as much data as the plans do
    seconds: dict[Step, list[float]] = field(default_factory=dict)  # of each of the like steps, in one call

    def limit(self, step: Step) -> float:
        return max(step.flops / self.peak, step.bytes / self.bandwidth)


def profile(call: Callable[[], Any], runs: int) -> Profile | None:
    """`call` calls a program that is compiled and has not run yet. The plans of its third call are run again."""
    made: list[tuple[_C.Plan, Sequence[Call | Kernel], tuple[Any, ...]]] = []

    def watched(plan: _C.Plan, steps: Sequence[Call | Kernel]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            made.append((plan, steps, inputs))
            return plan(*inputs)

        return run

    token = planner.watcher.set(watched)
    try:
        for _ in range(3):
            made.clear()
            call()
    finally:
        planner.watcher.reset(token)
    if not made:
        return None
    steps = [_describe(step) for _, steps, _ in made for step in steps]
    rounds = [[s for plan, _, inputs in made for _, s in plan.profile(*inputs)[:-1]] for _ in range(runs)]
    result = Profile(peak(), bandwidth(sum(step.bytes for step in steps)))
    for step, seconds in zip(steps, zip(*rounds), strict=True):
        result.seconds.setdefault(step, []).append(statistics.median(seconds))
    return result


def _describe(step: Call | Kernel) -> Step:
    operands: Any
    if isinstance(step, Kernel):
        name, operands, flops = step.name, step.arguments, hint(step.flops)
    else:
        name, operands, flops = f"call {getattr(step.function, '__name__', 'function')}", [step.args, step.kwargs], 0
    outside = {x for x in leaves(operands) if isinstance(x, View) and (x.buffer.input is not None or x.buffer.recipe)}
    results = [x for x in step.writes if isinstance(x, Buffer)]
    return Step(name, tuple(map(hint, results[-1].shape)) if results else (), flops, sum(map(_bytes, outside)))


def _bytes(view: View) -> int:
    return min(hint(view.distinct.numel), hint(view.span)) * view.dtype.itemsize


def peak() -> float:
    """The float32 operations a second that torch's threads keep up."""
    return PROBE_FLOPS / statistics.median(_probe(f"multiply_only(*a0, {PROBE_FLOPS}, threads)", torch.zeros(1)))


def bandwidth(size: int) -> float:
    """The bytes a second at which they read this many bytes over and over, from whichever cache holds them."""
    size = min(max(size, 1 << 14), PROBE_BYTES) // 4 * 4
    data = huge_pages(size)[:size].view(torch.float32).fill_(1)
    code = f"read_only(a0, a1, {PROBE_BYTES // 4} / a1, thread, threads)"
    return PROBE_BYTES // size * size / statistics.median(_probe(code, data))


def _probe(code: str, data: torch.Tensor) -> Iterator[float]:
    """The seconds of each run of a plan whose one kernel evaluates the code, with the data and its length."""
    view = Buffer("data", data.dtype, (len(data),), (1,), input=0).view
    kernel = Kernel("probe", PROBE_FLOPS, ("probes.h",))
    kernel.pointer(view, written=False)
    kernel.number(len(data))
    kernel.lines.append(f"volatile float kept = {code};")
    plan = assemble(Program([view], {}, [], []), [kernel], toolchain.load({kernel.body: kernel.headers}))
    end = time.perf_counter() + PROBE_SECONDS
    while True:
        yield plan.profile(data)[0][1]
        if time.perf_counter() > end:
            return
