"""Sorting, on kernels/sort.h, views whose elements overlap or skip, and cropping."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from graphtap.backends.cpu.standalone.table import lowers_without_aten
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.pieces import pad
from graphtap.compiler.frontend.ops.views import axis
from graphtap.compiler.ir.expressions import Operand, cast, computed_as
from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import Size, maximum, product
from graphtap.compiler.ir.values import Unsupported, View

aten = torch.ops.aten

SORTING_COST = 256  # in FLOPs, for each element


def _first_in_order(b: Builder, x: View, dim: int, descending: bool) -> list[View]:
    """As many along that dimension as the node's results have."""
    if not x.ndim:
        return [x, b.full((), 0, torch.int64)]
    dim, shape, dtype = axis(dim, x.ndim), b.meta(0).shape, computed_as(x.dtype)
    order = [*(d for d in range(x.ndim) if d != dim), dim]
    keys = x if dtype is x.dtype else b.pointwise(cast(x, dtype), shape=x.shape)
    values, places = b.empty(shape, dtype, order), b.empty(shape, torch.int64, order)
    arguments: Arguments = {"out": values, "places": places, "x": b.dense(keys, order)}
    arguments |= {"rows": product(shape[d] for d in order[:-1])}
    # A view of the elements that are kept, so that too few of them fail its test of sizes.
    arguments |= {"length": x.shape[dim], "kept": shape[dim], "_": x.narrow(dim, 0, shape[dim])}
    attributes = {"descending": descending}
    work = SORTING_COST * x.numel
    b.library(LibraryCall("sort_rows", arguments, work, attributes, outputs=("out", "places")))
    if dtype is not x.dtype:
        values = b.pointwise(cast(values, x.dtype), x.dtype, shape)
    return [values, places]


@lowers_without_aten(aten.sort.default, aten.sort.stable)
def sort(
    b: Builder, x: View, dim: int = -1, descending: bool = False, stable: object = None
) -> list[View]:
    return _first_in_order(b, x, dim, descending)


@lowers_without_aten(aten.topk.default)
def topk(
    b: Builder, x: View, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[View]:
    return _first_in_order(b, x, dim, largest)


@lowers_without_aten(aten.unfold.default, aten.unfold_copy.default, free=True)
def unfold(b: Builder, x: View, dim: int, size: Size, step: Size) -> View:
    if not x.ndim:
        raise Unsupported
    dim, shape = axis(dim, x.ndim), b.meta().shape
    starts = x.narrow(dim, 0, shape[dim], step)
    return View(x.buffer, shape, (*starts.strides, x.strides[dim]), x.offset)


@lowers_without_aten(aten.diagonal.default, aten.diagonal_copy.default, free=True)
def diagonal(b: Builder, x: View, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    if not isinstance(offset, int):
        raise Unsupported
    down, across = x.strides[dim1], x.strides[dim2]
    rest = x.squeeze(axis(dim1, x.ndim), axis(dim2, x.ndim))
    start = x.offset + (offset * across if offset >= 0 else -offset * down)
    return View(x.buffer, b.meta().shape, (*rest.strides, down + across), start)


@lowers_without_aten(aten.constant_pad_nd.default)
def pad_or_crop(b: Builder, x: View, widths: Sequence[Size], value: Operand = 0) -> View:
    """A negative width crops."""
    for dim, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
        start = maximum(-before, 0)
        x = x.narrow(dim, start, x.shape[dim] - start - maximum(-after, 0))
    return pad(b, x, [maximum(width, 0) for width in widths], value)
