"""Means and variances that survive a constant row or a large mean, and the ops that return them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.pointwise import sqrt
from graphtap.compiler.frontend.ops.reductions import Dims, axes, count, finished, kept, total
from graphtap.compiler.frontend.ops.table import lowers
from graphtap.compiler.ir.expressions import Expr, apply, cast, checked, load
from graphtap.compiler.ir.sizes import Size, maximum
from graphtap.compiler.ir.values import Number, Unsupported, View

aten = torch.ops.aten


def moments_by(
    b: Builder,
    x: View,
    dtype: torch.dtype,
    sum_of: Callable[[Expr], Expr],
    n: Size,
    shape: Sequence[Size],
) -> tuple[View, Expr]:
    """The mean of each n values that `sum_of` adds, and the sum of squared distances from it.

    The mean has the given shape. The first pass gives a rough one. The second also sums the
    distances from that, which corrects both results.
    """
    rough = b.pointwise(sum_of(cast(x, dtype)) * (1 / cast(n, dtype)), shape=shape)
    # A loop of its own, which both sums fuse with.
    distance = load(b.pointwise(cast(x, dtype) - rough, shape=x.shape))
    drift = sum_of(distance)
    correction = drift / n
    # Clamped, so that an overflow gives no NaN.
    excess = apply("at_most", drift * correction, torch.finfo(dtype).max)
    squares = apply("at_least", sum_of(distance * distance) - excess, 0)
    mean = correction + rough
    # Where squares overflow, ATen gives 0, NaN or the true result, by the op and the layout.
    mean = checked(mean, mean * mean + squares < torch.finfo(dtype).max / 8)
    return b.pointwise(mean, shape=shape), squares


def moments(b: Builder, x: View, dims: Sequence[int], dtype: torch.dtype) -> tuple[View, Expr]:
    """Along some dimensions, computed in that dtype."""
    return moments_by(
        b, x, dtype, lambda terms: total(b, terms, x, dims), count(x, dims), kept(x, dims)
    )


def _variance(
    b: Builder, x: View, dims: Sequence[int], correction: Number | None
) -> tuple[Expr, View]:
    """In float64, as in ATen: a deviation may be in float32's range though its square is not."""
    correction = 1 if correction is None else correction
    if not isinstance(correction, int):
        raise Unsupported
    mean, squares = moments(b, x, dims, torch.float64)
    return squares / maximum(count(x, dims) - correction, 0), mean


@lowers(aten.var.correction, aten.std.correction)
def var(
    b: Builder,
    x: View,
    dim: Dims = None,
    *,
    correction: Number | None = None,
    keepdim: bool = False,
) -> View:
    dims = axes(x, dim)
    variance, _ = _variance(b, x, dims, correction)
    return finished(
        b, sqrt(variance) if b.node.target is aten.std.correction else variance, x, dims, b.meta()
    )


@lowers(aten.var_mean.correction)
def var_mean(
    b: Builder,
    x: View,
    dim: Dims = None,
    *,
    correction: Number | None = None,
    keepdim: bool = False,
) -> list[View]:
    dims = axes(x, dim)
    variance, mean = _variance(b, x, dims, correction)
    return [finished(b, variance, x, dims, b.meta(0)), finished(b, load(mean), x, dims, b.meta(1))]
