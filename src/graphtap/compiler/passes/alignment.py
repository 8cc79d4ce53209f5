"""Puts two loops over one space of positions, so that one reads just where the other writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphtap.compiler.ir.operations import Loop
from graphtap.compiler.ir.sizes import Size, hint, memory_order, quotient
from graphtap.compiler.ir.values import View


class Part(NamedTuple):
    """A factor of a loop's dimension: one step along the part is `step` steps along `dim`."""

    dim: int
    step: Size
    size: Size


Pair = tuple[Part | None, Part | None]


def _pair_off(first: Sequence[Part], second: Sequence[Part]) -> list[Pair] | None:
    """Splits the parts, which are listed outermost first, until they match one for one."""
    ours, theirs = list(first), list(second)
    pairs: list[Pair] = []
    while ours and theirs:
        a, b = ours.pop(), theirs.pop()
        size = a.size if quotient(b.size, a.size) is not None else b.size
        for part, rest in ((a, ours), (b, theirs)):
            left = quotient(part.size, size)
            if left is None:
                return None
            if left != 1:
                rest.append(Part(part.dim, part.step * size, left))
        pairs.append((a._replace(size=size), b._replace(size=size)))
    return None if ours or theirs else pairs


def _parts(view: View) -> tuple[list[Part], list[Part]]:
    """The dimensions along which the view moves, and those along which it does not."""
    parts = [Part(dim, 1, view.shape[dim]) for dim in memory_order(view.strides)]
    return [p for p in parts if view.strides[p.dim] != 0], [
        p for p in parts if view.strides[p.dim] == 0
    ]


def align(producer: Loop, written: View, consumer: Loop, read: View) -> tuple[Loop, Loop] | None:
    """Both loops over one shape, if they can be. The caller must check that their views agree."""
    (our_moving, our_rest), (their_moving, their_rest) = _parts(written), _parts(read)
    pairs = _pair_off(our_moving, their_moving)
    rest: list[Pair] | None = [(part, None) for part in our_rest] + [
        (None, part) for part in their_rest
    ]
    if our_rest and their_rest:
        rest = _pair_off(our_rest, their_rest)
    if pairs is None or rest is None:
        return None
    side = int(any(ours is None for ours, _ in rest))
    pairs = sorted(pairs + rest, key=lambda pair: _place(pair[side]))
    loops = (producer, consumer)
    reduced = [
        any(part and loop.reduced[part.dim] for loop, part in zip(loops, pair)) for pair in pairs
    ]
    ours, theirs = [a for a, _ in pairs], [b for _, b in pairs]
    if not _can_run_over(producer, ours, reduced) or not _can_run_over(consumer, theirs, reduced):
        return None
    shape = tuple(part.size for pair in pairs if (part := pair[side]))
    return _over(producer, ours, shape, reduced), _over(consumer, theirs, shape, reduced)


def _place(part: Part | None) -> tuple[int, int]:
    assert part is not None
    return part.dim, -hint(part.step)


def _can_run_over(loop: Loop, parts: Sequence[Part | None], reduced: list[bool]) -> bool:
    """A loop spans all dimensions, or just the kept ones; and there is one set of reduced ones."""
    if None in parts:
        return not any(loop.reduced) and [part is None for part in parts] == reduced
    return (
        not any(loop.reduced)
        or [bool(part and loop.reduced[part.dim]) for part in parts] == reduced
    )


def _over(
    loop: Loop, parts: Sequence[Part | None], shape: tuple[Size, ...], reduced: list[bool]
) -> Loop:
    if shape == loop.shape and all(part and part.dim == dim for dim, part in enumerate(parts)):
        return Loop(shape, tuple(reduced), loop.statements)
    return loop.reindexed(
        shape, reduced, lambda strides: (strides[p.dim] * p.step if p else 0 for p in parts)
    )
