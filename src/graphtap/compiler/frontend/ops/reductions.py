"""Sums, extrema and norms along dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.pointwise import sqrt
from graphtap.compiler.frontend.ops.table import lowers
from graphtap.compiler.frontend.ops.views import axis
from graphtap.compiler.ir.expressions import Expr, apply, cast, load, narrow_position, where
from graphtap.compiler.ir.sizes import Size, hint, product
from graphtap.compiler.ir.values import Number, Unsupported, View

aten = torch.ops.aten

Dims = Sequence[int] | int | None
MOST_MEMBERS = 16  # that `isin` looks among


def axes(x: View, dim: Dims) -> list[int]:
    """No dimension at all means every one."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [axis(d, x.ndim) for d in dims] if x.ndim else []


def count(x: View, dims: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in dims)


def total(b: Builder, expr: Expr, x: View, dims: Sequence[int]) -> Expr:
    """The sum of an expression that has x's shape."""
    return load(b.reduce("add", expr, dims, x.shape))


def kept(x: View, dims: Sequence[int]) -> list[Size]:
    return [1 if dim in dims else n for dim, n in enumerate(x.shape)]


def finished(b: Builder, expr: Expr, x: View, dims: Sequence[int], result: View) -> View:
    """A value for each reduced group, in the result's dtype and shape."""
    if expr.op == "load" and expr.views[0].dtype is result.dtype:
        return b.reshape(expr.views[0], result.shape)
    return b.reshape(
        b.pointwise(cast(expr, result.dtype), result.dtype, kept(x, dims)), result.shape
    )


def _combine(
    op: str, b: Builder, x: View, dim: Dims = None, keepdim: bool = False, **_: object
) -> View:
    dims, result = axes(x, dim), b.meta()
    if op in ("and", "or") and dim is not None and not isinstance(dim, int) and not dim:
        raise Unsupported  # for these alone, no dimension means none
    value = cast(x, torch.bool if op in ("and", "or") else result.dtype)
    if value.dtype is torch.bool:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    return finished(b, load(b.reduce(op, value, dims, x.shape)), x, dims, result)


for _op, _targets in {
    "add": (aten.sum.default, aten.sum.dim_IntList),
    "max": (aten.amax.default, aten.max.default),
    "min": (aten.amin.default, aten.min.default),
    "and": (aten.all.default, aten.all.dim, aten.all.dims),
    "or": (aten.any.default, aten.any.dim, aten.any.dims),
}.items():
    lowers(*_targets)(functools.partial(_combine, _op))


@lowers(aten.mean.default, aten.mean.dim)
def mean(b: Builder, x: View, dim: Dims = None, keepdim: bool = False, **_: object) -> View:
    dims, result = axes(x, dim), b.meta()
    return finished(b, total(b, cast(x, result.dtype), x, dims) / count(x, dims), x, dims, result)


@lowers(aten.isin.Tensor_Tensor)
def isin(
    b: Builder, x: View, members: View, *, assume_unique: bool = False, invert: bool = False
) -> View:
    """It compares with each member, so ATen's sort is faster if there are many."""
    is_comparable = x.dtype is members.dtype and x.dtype is not torch.bool
    if assume_unique or not is_comparable or hint(members.numel) > MOST_MEMBERS:
        raise Unsupported
    column = b.reshape(members, (members.numel, *(1,) * x.ndim))
    shape = (members.numel, *x.shape)
    found = load(b.reduce("or", load(x).eq(column), [0], shape).squeeze(0))
    return b.pointwise(~found if invert else found, torch.bool, x.shape)


def _norm(b: Builder, x: View, order: Number, dims: Sequence[int], result: View) -> View:
    value = cast(x, result.dtype)
    takes_magnitude = count(x, dims) == 1  # as eager does, so that no square overflows
    if order == 2 and not takes_magnitude:
        return finished(b, sqrt(total(b, value * value, x, dims)), x, dims, result)
    if order not in (1, 2, math.inf):
        raise Unsupported
    reduced = b.reduce("max" if order == math.inf else "add", apply("abs", value), dims, x.shape)
    return finished(b, load(reduced), x, dims, result)


@lowers(aten.linalg_vector_norm.default)
def vector_norm(
    b: Builder, x: View, ord: Number = 2, dim: Dims = None, keepdim: bool = False, **_: object
) -> View:
    if x.ndim == 0 and dim:
        raise Unsupported  # only here does eager square a lone element
    return _norm(b, x, ord, axes(x, dim), b.meta())


@lowers(aten._foreach_norm.Scalar)
def norm_each(
    b: Builder, tensors: Sequence[View], ord: Number = 2, dtype: object = None
) -> list[View]:
    if any(0 in x.shape for x in tensors):
        raise Unsupported
    return [_norm(b, x, ord, axes(x, None), b.meta(index)) for index, x in enumerate(tensors)]


def _extremum(op: str, b: Builder, x: View, dim: int) -> tuple[Expr, Expr]:
    """The extreme value along a dimension, and where it first is. A NaN beats any number."""
    if not x.ndim or x.dtype is torch.bool:
        raise Unsupported
    dim, value = axis(dim, x.ndim), load(x)
    best = load(b.reduce(op, value, [dim], x.shape))
    places = where(value.eq(best) | value.ne(value), narrow_position(x.shape, dim), x.shape[dim])
    return best, load(b.reduce("min", places, [dim], x.shape))


@lowers(aten.argmax.default, aten.argmin.default)
def arg_extremum(b: Builder, x: View, dim: int | None = None, keepdim: bool = False) -> View:
    x = b.reshape(x, (x.numel,)) if dim is None else x
    _, place = _extremum("max" if b.node.target is aten.argmax.default else "min", b, x, dim or 0)
    return finished(b, place, x, axes(x, dim), b.meta())


@lowers(aten.max.dim, aten.min.dim)
def extremum(b: Builder, x: View, dim: int, keepdim: bool = False) -> list[View]:
    results = _extremum("max" if b.node.target is aten.max.dim else "min", b, x, dim)
    return [
        finished(b, result, x, axes(x, dim), b.meta(index)) for index, result in enumerate(results)
    ]
