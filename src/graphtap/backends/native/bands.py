"""Joins image kernels into chains that run a band of rows at a time, on kernels/bands.h."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from .sizes import dense_strides, hint
from .steps import Library, Loop, Place, Step
from .values import CHANNELS_LAST, View

STAGE_LIMIT = 8  # kMaxStages in kernels/bands.h
# In floating-point operations: what an element costs more if it passes between two steps, and not along a chain.
HANDOVER_COST = 64
WEIGHT_LIMIT = 128 * 1024  # a chain's weights are read for every band, so they must stay in a core's L2 cache


def chained(steps: Mapping[Step, Collection[Place]], readers: Mapping[Place, int]) -> Iterator[Sequence[Step]]:
    """Given what each step stores, the steps alone or in chains. A chain runs where its last step did."""
    runs: dict[Step, list[Library]] = {}  # by their last step
    offers: dict[Place, Library] = {}
    for step in steps:
        if not isinstance(step, Loop | Library) or any(place.input is not None for place in step.writes):
            offers.clear()  # what their steps read may be about to change
        elif isinstance(step, Library) and step.stage:
            image = step.stage.image
            producer = offers.get(image.buffer)
            linked = producer and step.reads.count(image.buffer) == 1 and _is_result(image, producer)
            runs[step] = [*(runs.pop(producer) if producer and linked else ()), step]
            if len(results := list(steps[step])) == 1 and readers[results[0]] == 1 + (results[0] in step.reads):
                offers[results[0]] = step
    chains = {step: chain for run in runs.values() for chain in _split(run) for step in chain}
    for step in steps:
        chain = chains.get(step, [step]) if isinstance(step, Library) else [step]
        if step is chain[-1]:
            yield chain


def _is_result(image: View, producer: Library) -> bool:
    """Whether the image is the whole of what the producer stores, laid out as its kernel does that."""
    assert producer.stage and producer.result
    raw, *written = [s.output for s in producer.epilogue.statements] if producer.epilogue else [producer.result]
    stores = {(view.strides, view.offset) for view in (raw, *written) if view.buffer is image.buffer}
    dense = image.has_strides(dense_strides(image.shape, CHANNELS_LAST))
    return dense and image.shape == producer.stage.output.shape and stores == {(raw.strides, image.offset)}


def _split(run: list[Library]) -> list[list[Library]]:
    """The cheapest way to cut the run into chains."""
    best: list[tuple[float, list[list[Library]]]] = [(0, [])]  # for each length
    for end in range(1, len(run) + 1):
        costs = {start: best[start][0] + _cost(run[start:end]) for start in range(max(end - STAGE_LIMIT, 0), end)}
        start = min(costs, key=costs.__getitem__)
        best.append((costs[start], [*best[start][1], run[start:end]]))
    return best[-1][1]


def _cost(chain: Sequence[Library]) -> float:
    """Each thread gets whole rows of a chain, and computes those at its borders although its neighbour does too."""
    if len(chain) > 1 and sum(step.stage.weights for step in chain if step.stage) > WEIGHT_LIMIT:
        return math.inf
    threads, work, rows = torch.get_num_threads(), 0.0, 0.0
    for step in reversed(chain):
        assert step.stage
        total = hint(step.stage.output.shape[0] * step.stage.output.shape[2])
        rows = rows or -(-total // threads)
        work += hint(step.work) * (rows * threads / total if len(chain) > 1 else 1)
        rows = rows * step.stage.stride + max(hint(step.stage.reach) - step.stage.stride, 0) * (1 - 1 / threads)
        handed_over = hint(step.stage.image.numel)
    return work + HANDOVER_COST * handed_over
