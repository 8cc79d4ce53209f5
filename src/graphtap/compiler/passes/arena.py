"""Lays temporaries out in one arena, where those that are never alive together share memory."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphtap.compiler.ir.sizes import Size, hint, maximum
from graphtap.compiler.ir.values import Buffer

_Numbers = NDArray[np.int64]
ALIGNMENT = 64
# A free block is not used for a buffer this many times smaller: a larger one may want it next.
WASTE_LIMIT = 8


@dataclass(eq=False)
class _Block:
    sizes: dict[Size, None]
    capacity: int


def plan_arena(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, Size], Size]:
    """Each buffer's offset, and the arena's size, in bytes. A lifetime is a first and last use."""
    sizes = [buffer.view.span * buffer.dtype.itemsize for buffer in lifetimes]
    if sizes and all(type(size) is int for size in sizes):
        starts, end = _pack(np.array(sizes), *np.array([*lifetimes.values()]).T)
        return dict(zip(lifetimes, starts)), end
    return _in_blocks(lifetimes)


def _pack(sizes: _Numbers, firsts: _Numbers, lasts: _Numbers) -> tuple[list[int], int]:
    """The largest first, each in the lowest gap among those that are alive with it."""
    sizes = -(-sizes // ALIGNMENT) * ALIGNMENT
    starts = np.full_like(sizes, -1)
    for index in np.argsort(-sizes, kind="stable"):
        others = np.flatnonzero((starts >= 0) & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        others = others[np.argsort(starts[others])]
        gaps = np.maximum.accumulate(np.append(0, starts[others] + sizes[others]))
        starts[index] = gaps[np.argmax(np.append(starts[others] - gaps[:-1] >= sizes[index], True))]
    return starts.tolist(), int((starts + sizes).max())


def _in_blocks(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, Size], Size]:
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
            size = buffer.view.span * buffer.dtype.itemsize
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
