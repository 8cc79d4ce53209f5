"""Ops that cost nothing.

Views become strides, copies are put off until a layout needs one, and fills are numbers.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.sequences import note_step
from graphtap.compiler.frontend.ops.table import lowers
from graphtap.compiler.frontend.schemas import operand
from graphtap.compiler.ir.sizes import Size, hint, is_nonnegative, maximum, minimum
from graphtap.compiler.ir.values import Number, Object, Unsupported, View

aten = torch.ops.aten


def axis(dim: int, rank: int) -> int:
    if not isinstance(dim, int):
        raise Unsupported
    return dim % max(rank, 1)


def from_start(index: Size | Object | None, length: Size) -> Size:
    """The index, counted from the start even if it is negative."""
    if isinstance(index, Object):
        raise Unsupported
    if index is None or is_nonnegative(index):
        return index or 0
    return index + length * minimum(maximum(-index, 0), 1)


def slice_start(start: Size | Object | None, length: Size) -> Size:
    return maximum(from_start(start, length), 0)


def _narrowed(x: View, dim: int, start: Size, length: Size) -> View:
    """If it lies within one piece of a concatenation, then that need not be put together."""
    found = x.pieces_along(dim).between(start, start + length)
    if len(found) == 1 and found[0].shape[dim] == length:
        return found[0]
    return x.narrow(dim, start, length)


@lowers(
    aten.alias.default,
    aten.detach.default,
    aten.lift_fresh.default,
    aten.lift_fresh_copy.default,
    free=True,
)
@lowers(aten.clone.default, aten.alias_copy.default, aten.detach_copy.default, free=True)
def same(b: Builder, x: View, **_: object) -> View:
    return x


@lowers(
    aten.view.default,
    aten._unsafe_view.default,
    aten.view_copy.default,
    aten._reshape_alias.default,
    free=True,
)
@lowers(
    aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default, free=True
)
def reshape(b: Builder, x: View, *_: object, **__: object) -> View:
    return b.reshape(x, b.meta().shape)


@lowers(aten.expand.default, aten.expand_copy.default, free=True)
def expand(b: Builder, x: View, *_: object, **__: object) -> View:
    return x.expand(b.meta().shape)


@lowers(aten.permute.default, aten.permute_copy.default, free=True)
def permute(b: Builder, x: View, dims: Sequence[int]) -> View:
    return x.permute([axis(dim, x.ndim) for dim in dims])


@lowers(aten.transpose.int, aten.t.default, aten.transpose_copy.int, aten.t_copy.default, free=True)
def transpose(b: Builder, x: View, dim0: int = 0, dim1: int = -1) -> View:
    first, second = axis(dim0, x.ndim), axis(dim1, x.ndim)
    return x.permute([{first: second, second: first}.get(dim, dim) for dim in range(x.ndim)])


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor, free=True)
def slice_(
    b: Builder, x: View, dim: int = 0, start: Size | None = None, end: object = None, step: Size = 1
) -> View:
    dim = axis(dim, x.ndim)
    if isinstance(step, Object):
        raise Unsupported
    length = b.meta().shape[dim]
    first = slice_start(start, x.shape[dim]) if length != 0 else 0
    return _narrowed(x, dim, first, length) if step == 1 else x.narrow(dim, first, length, step)


@lowers(aten.select.int, aten.select_copy.int, free=True)
def select(b: Builder, x: View, dim: int, index: Size) -> View:
    return _step(
        b, x, axis(dim, x.ndim), from_start(index, x.shape[dim]), len(operand(b.node).users)
    )


@lowers(aten.unbind.int, free=True)
def unbind(b: Builder, x: View, dim: int = 0) -> list[View]:
    taken = sum(bool(user.users) for user in b.node.users)
    return [_step(b, x, axis(dim, x.ndim), index, taken) for index in range(hint(x.shape[dim]))]


def _step(b: Builder, x: View, dim: int, index: Size, taken: int) -> View:
    step = _narrowed(x, dim, index, 1).squeeze(dim)
    if step.buffer is x.buffer:
        note_step(b, x, dim, index, step, taken)
    return step


@lowers(aten.split.Tensor, aten.split_with_sizes.default, free=True)
@lowers(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default, free=True)
def split(b: Builder, x: View, sizes: object, dim: int = 0) -> list[View]:
    dim, parts = axis(dim, x.ndim), []
    start: Size = 0
    for index in range(len(b.node.meta["val"])):
        parts.append(x.narrow(dim, start, b.meta(index).shape[dim]))
        start += parts[-1].shape[dim]
    return parts


def _filled(b: Builder, value: Number, options: dict[str, object]) -> View:
    if options.get("pin_memory"):
        raise Unsupported
    return b.full(b.meta().shape, value, b.meta().dtype)


@lowers(
    aten.zeros.default,
    aten.zeros_like.default,
    aten.new_zeros.default,
    aten.zero.default,
    free=True,
)
@lowers(
    aten._efficientzerotensor.default,
    aten.empty_strided.default,
    aten.new_empty_strided.default,
    free=True,
)
@lowers(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, free=True)
def zeros(b: Builder, *_: object, **options: object) -> View:
    return _filled(b, 0, options)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default, free=True)
def ones(b: Builder, *_: object, **options: object) -> View:
    return _filled(b, 1, options)


@lowers(aten.full.default, aten.full_like.default, aten.new_full.default, free=True)
@lowers(aten.fill.Scalar, aten.scalar_tensor.default, free=True)
def full(b: Builder, *args: Number, **options: object) -> View:
    if "fill_value" in options:
        raise Unsupported
    return _filled(b, args[-1], options)
