"""Orders a loop's axes to suit the memory that it really touches. The last is the vector's."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from graphtap.compiler.ir.operations import Loop
from graphtap.compiler.ir.sizes import hint, memory_order, quotient
from graphtap.compiler.ir.values import Buffer, View

SHORT_AXIS = 3  # elements, which would leave a vector mostly empty
# A transposed operand has a cache line for each element of a row. This many of them stay cached.
STRIP = 128


class Ordered(NamedTuple):
    loop: Loop
    inner_axes: list[int]  # those that a thread walks for each of its positions on the others
    is_scalar: bool = False  # it goes one element at a time


def order_axes(loop: Loop, stored: Collection[Buffer]) -> Ordered:
    written = {statement.output for statement in loop.statements}
    stores = [s.output for s in loop.statements if s.output.buffer in stored]
    loads = [view for s in loop.statements for view in s.sources.values() if view not in written]
    leader = min(stores + loads + list(loop.views()), key=lambda view: view.strides.count(0))
    order = memory_order(leader.strides)
    # Later sweeps may spill a value to its own buffer, so in a reduction those views count too.
    loop = loop.simplified(order, None if any(loop.reduced) else stores + loads)
    if not loop.shape:
        return Ordered(loop.reindexed((1,), (False,), lambda _: (1,)), [0])
    if _only_moves(loop) and _goes_by_lane(loop):
        return _one_at_a_time(loop)  # filling and emptying vectors would be all its work
    written = {statement.output for statement in loop.statements}
    views = [view for view in loop.views() if view.buffer in stored or view not in written]
    axes = range(len(loop.shape))
    adjacent = [
        sum(hint(view.distinct.numel) for view in views if view.strides[axis] == 1) for axis in axes
    ]
    vector_axis = max(
        axes, key=lambda axis: (hint(loop.shape[axis]) > SHORT_AXIS, adjacent[axis], axis)
    )
    is_transposing = any(_is_transposed(view, vector_axis) for view in views)
    loop = _with_last(loop, vector_axis)
    if any(loop.reduced):
        return Ordered(loop, [axis for axis in axes if loop.reduced[axis]])
    loop = _in_strips(loop) if is_transposing else loop
    return Ordered(loop, [len(loop.shape) - 1])


def _with_last(loop: Loop, last: int) -> Loop:
    order = [axis for axis in range(len(loop.shape)) if axis != last] + [last]
    shape = tuple(loop.shape[axis] for axis in order)
    reduced = [loop.reduced[axis] for axis in order]
    return loop.reindexed(shape, reduced, lambda strides: (strides[axis] for axis in order))


def _one_at_a_time(loop: Loop) -> Ordered:
    """In memory's order. Threads take runs of short rows, since beginning a run costs time."""
    last = len(loop.shape) - 1
    if last > 0 and hint(loop.shape[last]) <= SHORT_AXIS:
        return Ordered(_with_last(loop, last - 1), [last - 1], is_scalar=True)
    return Ordered(loop, [last], is_scalar=True)


def _only_moves(loop: Loop) -> bool:
    return all(s.expr.op in ("load", "gather") and not s.reduction for s in loop.statements)


def _goes_by_lane(loop: Loop) -> bool:
    """Whether vectors along the last axis would be stored, or gathered, one lane at a time."""
    if hint(loop.shape[-1]) <= SHORT_AXIS or loop.statements[-1].output.strides[-1] != 1:
        return True
    indices = (s.sources[index.view] for s in loop.statements for index in s.expr.indices)
    return any(index.strides[-1] != 0 for index in indices)


def _is_transposed(view: View, vector_axis: int) -> bool:
    return 1 in view.strides and hint(view.strides[vector_axis]) >= STRIP


def _in_strips(loop: Loop) -> Loop:
    """It goes down a few columns of all its rows before it takes the next few."""
    *outer, rows, columns = loop.shape
    strips = quotient(columns, STRIP)
    if strips is None or strips == 1:
        return loop
    shape = (*outer, strips, rows, STRIP)
    return loop.reindexed(shape, [False] * len(shape), lambda s: (*s[:-2], s[-1] * STRIP, *s[-2:]))
