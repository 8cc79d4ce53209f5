"""The common losses, and their gradients."""

from __future__ import annotations

import torch

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.reductions import axes, finished, total
from graphtap.compiler.frontend.ops.table import lowers
from graphtap.compiler.ir.expressions import (
    ROUNDINGS,
    Expr,
    Index,
    cast,
    gather,
    load,
    narrow_position,
    where,
)
from graphtap.compiler.ir.values import Number, Unsupported, View

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)


@lowers(aten.mse_loss.default)
def mse_loss(b: Builder, x: View, target: View, reduction: int = MEAN) -> View:
    result = b.meta()
    if x.shape != target.shape:
        raise Unsupported
    distance = cast(x, result.dtype) - cast(target, result.dtype)
    if reduction == NONE:
        return b.pointwise(distance * distance, result.dtype, x.shape)
    squares = total(b, distance * distance, x, axes(x, None))
    return finished(
        b, squares / x.numel if reduction == MEAN else squares, x, axes(x, None), result
    )


@lowers(aten.mse_loss_backward.default)
def mse_loss_backward(b: Builder, grad: View, x: View, target: View, reduction: int) -> View:
    result = b.meta()
    slope = 2 / cast(cast(x.numel if reduction == MEAN else 1, torch.float64), load(x).dtype)
    return b.pointwise(slope * (load(x) - target) * grad, result.dtype, result.shape)


def _classes(
    b: Builder, x: View, target: View, weight: View | None, ignored: Number
) -> tuple[Expr, Index, Expr]:
    """For each row: whether it counts, its class (0 if it does not), and that class's weight."""
    if x.ndim != 2 or target.dtype is not torch.int64 or x.dtype in ROUNDINGS:
        raise Unsupported
    counts = load(target).ne(ignored)
    index = Index(
        b.pointwise(where(counts, target, 0), shape=target.shape), x.strides[1], x.shape[1]
    )
    if weight is None:
        return counts, index, cast(1, x.dtype)
    return (
        counts,
        index,
        gather(
            weight.narrow(0, 0, 1).expand(target.shape), index._replace(stride=weight.strides[0])
        ),
    )


@lowers(aten.nll_loss_forward.default)
def nll_loss(
    b: Builder, x: View, target: View, weight: View | None, reduction: int, ignore_index: Number
) -> tuple[View, View]:
    counts, index, scale = _classes(b, x, target, weight, ignore_index)
    losses = where(counts, -gather(x.narrow(1, 0, 1).squeeze(1), index) * scale, 0)
    if reduction == NONE:
        return b.pointwise(losses, shape=target.shape), b.full((), 0, x.dtype)
    loss, weights = total(b, losses, target, [0]), total(b, where(counts, scale, 0), target, [0])
    loss = loss / weights if reduction == MEAN else loss
    return finished(b, loss, target, [0], b.meta(0)), finished(b, weights, target, [0], b.meta(1))


@lowers(aten.nll_loss_backward.default)
def nll_loss_backward(
    b: Builder,
    grad: View,
    x: View,
    target: View,
    weight: View | None,
    reduction: int,
    ignore_index: Number,
    weights: View,
) -> View:
    counts, index, scale = _classes(b, x, target, weight, ignore_index)
    # The gather is there to check the classes, as eager does.
    checked = gather(index.view, index._replace(stride=0))
    slope = where(counts, -(load(grad) / weights if reduction == MEAN else load(grad)) * scale, 0)
    rows = b.pointwise(slope, shape=target.shape).unsqueeze(1)
    columns = narrow_position(x.shape, 1)
    classes = b.pointwise(cast(checked, columns.dtype), shape=target.shape).unsqueeze(1)
    return b.pointwise(where(columns.eq(classes), rows, 0), shape=x.shape)
