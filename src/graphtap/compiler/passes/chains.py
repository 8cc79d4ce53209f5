"""Joins stencils, such as convolutions, into chains that run a band of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from graphtap.compiler.ir.operations import Chain, LibraryCall, Loop, Operation, Place, Procedure
from graphtap.compiler.ir.sizes import dense_strides, hint
from graphtap.compiler.ir.values import CHANNELS_LAST, View
from graphtap.compiler.passes.stores import Stores
from graphtap.compiler.target import FusionLimits


def form_chains(procedure: Procedure, limits: FusionLimits, threads: int) -> Procedure:
    """A chain runs where its last call did."""
    chains: dict[Operation, list[LibraryCall]] = {
        call: chain
        for run in _runs(procedure)
        for chain in _cut(run, limits, threads)
        for call in chain
    }
    operations: list[Operation] = []
    for operation in procedure.operations:
        chain = chains.get(operation, [])
        if len(chain) < 2:
            operations.append(operation)
        elif operation is chain[-1]:
            operations.append(Chain(chain))
    return replace(procedure, operations=operations)


def _runs(procedure: Procedure) -> Collection[list[LibraryCall]]:
    """The longest sequences of stencils in which only the next one reads each result."""
    stores = Stores(procedure)
    runs: dict[LibraryCall, list[LibraryCall]] = {}  # by their last call
    producers: dict[Place, LibraryCall] = {}  # of the results that have one reader
    for operation in procedure.operations:
        writes_input = any(place.input is not None for place in operation.writes)
        if writes_input or not isinstance(operation, Loop | LibraryCall):
            producers.clear()  # what they read may be about to change
        elif isinstance(operation, LibraryCall) and operation.stencil:
            image = operation.stencil.image
            producer = producers.get(image.buffer)
            if (
                producer
                and operation.reads.count(image.buffer) == 1
                and _is_result(image, producer)
            ):
                runs[operation] = [*runs.pop(producer), operation]
            else:
                runs[operation] = [operation]
            results = list(stores.of(operation))
            if len(results) == 1 and stores.other_readers(results[0], operation) == 1:
                producers[results[0]] = operation
    return runs.values()


def _is_result(image: View, producer: LibraryCall) -> bool:
    """Whether the image is all that the producer stores, in the layout that its kernel gives it."""
    assert producer.stencil and producer.result
    outputs = (
        [s.output for s in producer.epilogue.statements] if producer.epilogue else [producer.result]
    )
    stores = {(view.strides, view.offset) for view in outputs if view.buffer is image.buffer}
    is_dense = image.has_strides(dense_strides(image.shape, CHANNELS_LAST))
    is_whole = image.shape == producer.stencil.output.shape
    return is_dense and is_whole and stores == {(outputs[0].strides, image.offset)}


def _cut(run: list[LibraryCall], limits: FusionLimits, threads: int) -> list[list[LibraryCall]]:
    """The cheapest way to cut the run into chains."""
    best: list[tuple[float, list[list[LibraryCall]]]] = [(0, [])]  # for each length
    for end in range(1, len(run) + 1):
        starts = range(max(end - limits.chain_length, 0), end)
        costs = {start: best[start][0] + _cost(run[start:end], limits, threads) for start in starts}
        start = min(costs, key=costs.__getitem__)
        best.append((costs[start], [*best[start][1], run[start:end]]))
    return best[-1][1]


def _cost(chain: Sequence[LibraryCall], limits: FusionLimits, threads: int) -> float:
    """Each thread gets whole rows of a chain. Neighbours both compute the rows at their border."""
    weights = sum(call.stencil.weights for call in chain if call.stencil)
    if len(chain) > 1 and weights > limits.chain_weights:
        return math.inf
    work = rows = 0.0
    for call in reversed(chain):
        stencil = call.stencil
        assert stencil
        total = hint(stencil.output.shape[0] * stencil.output.shape[2])
        rows = rows or -(-total // threads)
        work += hint(call.work) * (rows * threads / total if len(chain) > 1 else 1)
        overlap = max(hint(stencil.reach) - stencil.stride, 0)
        rows = rows * stencil.stride + overlap * (1 - 1 / threads)
        handed_over = hint(stencil.image.numel)
    return work + limits.handover_cost * handed_over
