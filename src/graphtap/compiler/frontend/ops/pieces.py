"""Ops that put a tensor together from pieces. Each is a loop, which can fuse with its producer."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.table import lowers
from graphtap.compiler.frontend.ops.views import axis, from_start, slice_start
from graphtap.compiler.frontend.schemas import operand
from graphtap.compiler.ir.expressions import Operand, cast
from graphtap.compiler.ir.operations import Concatenation
from graphtap.compiler.ir.sizes import Size, is_nonnegative, memory_order, minimum
from graphtap.compiler.ir.values import CHANNELS_LAST, Object, Pieces, Unsupported, View

aten = torch.ops.aten


def _whole(b: Builder, pieces: Sequence[View]) -> View:
    result = b.meta()
    channels_last = result.ndim == 4 and any(x.shape[1] != 1 and x.strides[1] == 1 for x in pieces)
    order = CHANNELS_LAST if channels_last else memory_order(result.strides)
    return b.empty(result.shape, result.dtype, order)


def _joined(b: Builder, views: Sequence[View], dim: int) -> View:
    pieces, dtype = Pieces.of(dim, views), b.meta().dtype
    return _put_together(b, pieces, converts=any(x.dtype is not dtype for x in pieces.views))


def _put_together(b: Builder, pieces: Pieces, *, converts: bool = False) -> View:
    if len(pieces.views) == 1 and not converts:
        return pieces.views[0]
    out = _whole(b, pieces.views)
    if not converts:
        out.buffer.pieces = pieces
    b.add(Concatenation(out, pieces.dim, pieces.views))
    return out


@lowers(aten.cat.default)
def cat(b: Builder, tensors: Sequence[View], dim: int = 0) -> View:
    return _joined(b, tensors, axis(dim, b.meta().ndim))


@lowers(aten.stack.default)
def stack(b: Builder, tensors: Sequence[View], dim: int = 0) -> View:
    dim = axis(dim, b.meta().ndim)
    return _joined(b, [x.unsqueeze(dim) for x in tensors], dim)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    b: Builder,
    x: View,
    source: View,
    dim: int = 0,
    start: Size | Object | None = None,
    end: object = None,
    step: Size | Object = 1,
) -> View:
    if step != 1 or source.dtype is not x.dtype:
        raise Unsupported
    dim = axis(dim, x.ndim)
    before = minimum(slice_start(start, x.shape[dim]), x.shape[dim] - source.shape[dim])
    pieces = x.pieces_along(dim) if _is_last_use(b, x) else Pieces.of(dim, [x])
    return _put_together(b, pieces.overwritten(before, source, x.shape[dim]))


def _is_last_use(b: Builder, x: View) -> bool:
    """Whether x need never be put together, since its other readers each use only one piece."""
    if b.node.target not in (aten.slice_scatter.default, aten.select_scatter.default):
        return False
    others = (b.values.get(user) for user in operand(b.node).users if user is not b.node)
    return all(isinstance(view, View) and view.buffer is not x.buffer for view in others)


@lowers(aten.select_scatter.default)
def select_scatter(b: Builder, x: View, source: View, dim: int, index: Size) -> View:
    dim = axis(dim, x.ndim)
    return slice_scatter(b, x, source.unsqueeze(dim), dim, from_start(index, x.shape[dim]))


@lowers(aten.slice_backward.default)
def slice_backward(
    b: Builder,
    grad: View,
    shape: object,
    dim: int,
    start: Size | Object | None,
    end: object,
    step: Size | Object,
) -> View:
    return slice_scatter(b, b.full(b.meta().shape, 0, grad.dtype), grad, dim, start, end, step)


@lowers(aten.select_backward.default)
def select_backward(b: Builder, grad: View, shape: object, dim: int, index: Size) -> View:
    return select_scatter(b, b.full(b.meta().shape, 0, grad.dtype), grad, dim, index)


@lowers(aten.constant_pad_nd.default)
def pad(b: Builder, x: View, widths: Sequence[Size], value: Operand = 0) -> View:
    if not all(isinstance(width, Size) and is_nonnegative(width) for width in widths):
        raise Unsupported
    if not any(widths):
        return x
    rest = out = _whole(b, [x])
    for dim, before in zip(reversed(range(x.ndim)), widths[::2]):
        after = before + x.shape[dim]
        for border in (
            rest.narrow(dim, 0, before),
            rest.narrow(dim, after, rest.shape[dim] - after),
        ):
            b.store(border, cast(value, x.dtype))
        rest = rest.narrow(dim, before, x.shape[dim])
    b.store(rest, cast(x, x.dtype))
    return out


@lowers(aten.roll.default)
def roll(b: Builder, x: View, shifts: Sequence[Size], dims: Sequence[int] = ()) -> View:
    if not dims or not x.ndim or not all(isinstance(shift, Size) for shift in shifts):
        raise Unsupported
    for shift, dim in zip(shifts, dims):
        moved = shift % x.shape[dim]
        staying = x.shape[dim] - moved
        swapped = [x.narrow(dim, staying, moved), x.narrow(dim, 0, staying)]
        x = _joined(b, swapped, axis(dim, x.ndim))
    return x
