"""Lays temporaries out in one arena, where those that are never alive together share memory.

They may also lie in an output until that is written. A training step's activations then take the
memory of its gradients, as they do in eager.
"""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphtap.compiler.ir.sizes import Size, hint, is_static, maximum
from graphtap.compiler.ir.values import Buffer

_Numbers = NDArray[np.int64]
_Lifetimes = Mapping[Buffer, tuple[int, int]]  # the first and the last task that uses each
ALIGNMENT = 64
# A free block is not used for a buffer this many times smaller: a larger one may want it next.
WASTE_LIMIT = 8
# An arena stays in the caches from call to call, and an output does not. So outputs hold
# temporaries only if that shrinks an arena of this many bytes to this share of its size.
LARGE_ARENA, WORTHWHILE_SHARE = 8 << 20, 0.9


@dataclass(eq=False)
class _Block:
    sizes: dict[Size, None]
    capacity: int


class Home(NamedTuple):
    output: Buffer | None  # in whose memory a temporary lies, or None for the arena
    start: Size  # in bytes


def plan_memory(
    temporaries: _Lifetimes, outputs: Mapping[Buffer, int], successors: Mapping[Buffer, Buffer]
) -> tuple[dict[Buffer, Home], Size]:
    """Each temporary's home, and the arena's size in bytes.

    `outputs` says when each is first written. A temporary with a successor is computed in it.
    """
    homes = {buffer: Home(output, 0) for buffer, output in successors.items()}
    rest = {buffer: span for buffer, span in temporaries.items() if buffer not in homes}
    if not rest or not is_static(*map(_bytes, rest)):
        starts, size = _in_blocks(rest)
        return homes | {buffer: Home(None, start) for buffer, start in starts.items()}, size
    taken = {**outputs, **{output: temporaries[x][0] for x, output in successors.items()}}
    packed, end = _in_outputs_and_arena(rest, {})
    if end >= LARGE_ARENA:
        lodged, smaller = _in_outputs_and_arena(rest, taken)
        if smaller <= end * WORTHWHILE_SHARE:
            return homes | lodged, smaller
    return homes | packed, end


def _bytes(buffer: Buffer) -> Size:
    return buffer.view.span * buffer.dtype.itemsize


def _in_outputs_and_arena(
    lifetimes: _Lifetimes, outputs: Mapping[Buffer, int]
) -> tuple[dict[Buffer, Home], int]:
    """Packs one range of addresses, which has the outputs from the earliest, and then the arena."""
    hosts = sorted((x for x in outputs if is_static(_bytes(x))), key=outputs.__getitem__)
    room = [hint(_bytes(host)) // ALIGNMENT * ALIGNMENT for host in hosts]
    edges = [0, *accumulate(room)]
    end_of_time = max(last for _, last in lifetimes.values())
    fixed = [(size, outputs[host], end_of_time) for host, size in zip(hosts, room)]
    fixed += [(0, 0, end_of_time)] * len(hosts)  # so that nothing lies across an output's end
    free = [(hint(_bytes(buffer)), *span) for buffer, span in lifetimes.items()]
    sizes, firsts, lasts = np.array(fixed + free).T
    starts, end = _pack(sizes, firsts, lasts, placed=edges[:-1] + edges[1:])
    homes: dict[Buffer, Home] = {}
    for buffer, start in zip(lifetimes, starts[len(fixed) :]):
        index = bisect_right(edges, start) - 1
        homes[buffer] = Home(hosts[index] if index < len(hosts) else None, start - edges[index])
    return homes, end - edges[-1]


def _pack(
    sizes: _Numbers, firsts: _Numbers, lasts: _Numbers, placed: Sequence[int] = ()
) -> tuple[list[int], int]:
    """The largest first, each in the lowest gap among those that are alive with it.

    `placed` has the starts of the first few.
    """
    sizes = -(-sizes // ALIGNMENT) * ALIGNMENT
    starts = np.full_like(sizes, -1)
    starts[: len(placed)] = placed
    for index in len(placed) + np.argsort(-sizes[len(placed) :], kind="stable"):
        others = np.flatnonzero((starts >= 0) & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        others = others[np.argsort(starts[others])]
        gaps = np.maximum.accumulate(np.append(0, starts[others] + sizes[others]))
        starts[index] = gaps[np.argmax(np.append(starts[others] - gaps[:-1] >= sizes[index], True))]
    return starts.tolist(), int((starts + sizes).max())


def _in_blocks(lifetimes: _Lifetimes) -> tuple[dict[Buffer, Size], Size]:
    """For sizes that vary: buffers take turns in a block, which is as large as the largest."""
    blocks: list[_Block] = []
    free: list[_Block] = []
    homes: dict[Buffer, _Block] = {}
    events: dict[int, tuple[list[Buffer], list[Buffer]]] = defaultdict(lambda: ([], []))
    for buffer, (first, last) in lifetimes.items():
        events[first][0].append(buffer)
        events[last][1].append(buffer)
    for _, (born, dying) in sorted(events.items()):
        for buffer in born:
            size = _bytes(buffer)
            block = _take(free, hint(size))
            if block is None:
                blocks.append(block := _Block({}, 0))
            block.sizes[size], block.capacity, homes[buffer] = (
                None,
                max(block.capacity, hint(size)),
                block,
            )
        free += [homes[buffer] for buffer in dying]
    starts: dict[_Block, Size] = {}
    end: Size = 0
    for block in blocks:
        starts[block] = end
        end += (functools.reduce(maximum, block.sizes) + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
    return {buffer: starts[block] for buffer, block in homes.items()}, end


def _take(free: list[_Block], size: int) -> _Block | None:
    """The best fit; of equals the one freed last, which is still in the cache."""
    fitting = [
        block for block in reversed(free) if block.capacity <= max(size, ALIGNMENT) * WASTE_LIMIT
    ]
    best = min(
        fitting, key=lambda block: (block.capacity < size, abs(block.capacity - size)), default=None
    )
    if best is not None:
        free.remove(best)
    return best
