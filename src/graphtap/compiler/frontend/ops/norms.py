"""Softmax and the normalisations, with their gradients, as loops for fusion to join."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.moments import moments, moments_by
from graphtap.compiler.frontend.ops.pointwise import exp, log, sqrt
from graphtap.compiler.frontend.ops.reductions import axes, count, finished, kept, total
from graphtap.compiler.frontend.ops.table import lowers
from graphtap.compiler.frontend.schemas import operand
from graphtap.compiler.ir.expressions import Expr, apply, cast, computed_as, load, where
from graphtap.compiler.ir.sizes import Size, dense_strides
from graphtap.compiler.ir.values import Number, Unsupported, View

aten = torch.ops.aten


def _shifted(b: Builder, x: View, dims: Sequence[int], dtype: torch.dtype) -> tuple[Expr, Expr]:
    """x less its maximum, and that. It may ignore a NaN, which still reaches the later sum."""
    peak = load(
        b.reduce(
            "max" if b.node.target is aten._safe_softmax.default else "at_least",
            cast(x, dtype),
            dims,
            x.shape,
        )
    )
    return cast(x, dtype) - peak, peak


@lowers(aten._softmax.default, aten._safe_softmax.default)
def softmax(b: Builder, x: View, dim: int, *_: object, **__: object) -> View:
    dims, dtype = axes(x, dim), b.meta().dtype
    shifted, peak = _shifted(b, x, dims, dtype)
    powers = load(b.pointwise(exp(shifted), shape=x.shape))
    result = powers * (1 / total(b, powers, x, dims))
    if b.node.target is aten._safe_softmax.default:
        result = where(peak.eq(-math.inf), 0, result)
    return b.pointwise(result, dtype, x.shape)


@lowers(aten._log_softmax.default)
def log_softmax(b: Builder, x: View, dim: int, half_to_float: bool) -> View:
    dims, dtype = axes(x, dim), b.meta().dtype
    shifted, _ = _shifted(b, x, dims, dtype)
    return b.pointwise(shifted - log(total(b, exp(shifted), x, dims)), dtype, x.shape)


@lowers(aten._softmax_backward_data.default)
def softmax_backward(b: Builder, grad: View, y: View, dim: int, input_dtype: torch.dtype) -> View:
    return b.pointwise(
        (load(grad) - total(b, load(grad) * y, y, axes(y, dim))) * y, b.meta().dtype, y.shape
    )


@lowers(aten._log_softmax_backward_data.default)
def log_softmax_backward(
    b: Builder, grad: View, y: View, dim: int, input_dtype: torch.dtype
) -> View:
    return b.pointwise(
        load(grad) - exp(y) * total(b, load(grad), y, axes(y, dim)), b.meta().dtype, y.shape
    )


def _standardised(
    b: Builder, x: View, dims: Sequence[int], eps: Number, in_float64: bool = False
) -> tuple[Expr, View, View, Expr]:
    """x at mean 0 and variance 1; the mean; 1 / the deviation; the sum of squared distances."""
    dtype = computed_as(x.dtype)
    mean, squares = moments(b, x, dims, torch.float64 if in_float64 else dtype)
    scale = b.pointwise(cast(1 / sqrt(squares / count(x, dims) + eps), dtype), shape=kept(x, dims))
    return (load(x) - mean) * scale, mean, scale, squares


def _affine(value: Expr, weight: View | None, bias: View | None) -> Expr:
    if weight and bias:
        return apply("fma", value, weight, bias)
    return value * weight if weight else value + bias if bias else value


def _statistics(
    b: Builder, x: View, dims: Sequence[int], *values: View | Expr, first: int = 1
) -> list[View | None]:
    pairs = enumerate(
        (load(value) if isinstance(value, View) else value for value in values), first
    )
    return [
        finished(b, value, x, dims, b.meta(index)) if b.uses(index) else None
        for index, value in pairs
    ]


@lowers(aten.native_layer_norm.default)
def layer_norm(
    b: Builder, x: View, shape: Sequence[Size], weight: View | None, bias: View | None, eps: Number
) -> Sequence[View | None]:
    dims = range(x.ndim - len(shape), x.ndim)
    value, mean, scale, _ = _standardised(b, x, dims, eps)
    return b.pointwise(_affine(value, weight, bias), x.dtype, x.shape), *_statistics(
        b, x, dims, mean, scale
    )


def _input_gradient(b: Builder, grad: Expr, standard: Expr, x: View, dims: Sequence[int]) -> Expr:
    """Through standardising, apart from the final scale."""
    share = 1 / cast(count(x, dims), grad.dtype)
    return (
        grad
        - total(b, grad, x, dims) * share
        - standard * (total(b, grad * standard, x, dims) * share)
    )


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    b: Builder,
    grad: View,
    x: View,
    shape: Sequence[Size],
    mean: View,
    scale: View,
    weight: View | None,
    bias: View | None,
    mask: Sequence[bool],
) -> Sequence[View | None]:
    rows, dims = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    standard = (load(x) - b.reshape(mean, kept(x, dims))) * b.reshape(scale, kept(x, dims))
    inner = _input_gradient(b, _affine(load(grad), weight, None), standard, x, dims)
    results: list[View | None] = [
        b.pointwise(inner * b.reshape(scale, kept(x, dims)), x.dtype, x.shape)
    ]
    for index, terms in enumerate((standard * grad, load(grad)), 1):
        results.append(
            finished(b, total(b, terms, x, rows), x, rows, b.meta(index)) if mask[index] else None
        )
    return results


def _per_channel(b: Builder, x: View, *tensors: View | None) -> list[View | None]:
    return [t and b.reshape(t, (x.shape[1],) + (1,) * (x.ndim - 2)) for t in tensors]


def _all_but_channels(x: View) -> list[int]:
    return [0, *range(2, x.ndim)]


def _is_strided_in_eager(b: Builder) -> bool:
    """Whether the input is neither contiguous nor channels-last, when ATen is more accurate."""
    x = b.symbols.buffer("", operand(b.node).meta["val"])
    if x is None:
        raise Unsupported
    channels_last = (0, *range(2, len(x.shape)), 1) if len(x.shape) > 3 else None
    return not any(
        x.view.has_strides(dense_strides(x.shape, order)) for order in (None, channels_last)
    )


def _with_running_statistics(
    b: Builder,
    x: View,
    weight: View | None,
    bias: View | None,
    mean: View | None,
    variance: View | None,
    eps: Number,
) -> View:
    weight, bias, mean, variance = _per_channel(b, x, weight, bias, mean, variance)
    assert mean and variance
    dtype = computed_as(x.dtype)
    scale = b.pointwise(
        _affine(1 / sqrt(cast(variance, dtype) + eps), weight, None), shape=variance.shape
    )
    if _is_strided_in_eager(b):
        return b.pointwise(_affine(load(x) - mean, scale, bias), x.dtype, x.shape)
    shift = b.pointwise(_affine(-(cast(mean, dtype) * scale), None, bias), shape=variance.shape)
    return b.pointwise(apply("fma", x, scale, shift), x.dtype, x.shape)


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm_eval(
    b: Builder,
    x: View,
    weight: View | None,
    bias: View | None,
    mean: View,
    var: View,
    _: object,
    eps: Number,
) -> Sequence[View | None]:
    return _with_running_statistics(b, x, weight, bias, mean, var, eps), None, None


@lowers(aten.native_batch_norm.default, aten._native_batch_norm_legit_functional.default)
def batch_norm(
    b: Builder,
    x: View,
    weight: View | None,
    bias: View | None,
    mean: View | None,
    var: View | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> Sequence[View | None]:
    updates = b.node.target is aten._native_batch_norm_legit_functional.default
    if not training:
        out = _with_running_statistics(b, x, weight, bias, mean, var, eps)
        return [out, None, None, mean, var] if updates else [out, None, None]
    dims = _all_but_channels(x)
    in_float64 = x.dtype is torch.float32 and _is_strided_in_eager(b)
    value, batch_mean, scale, squares = _standardised(b, x, dims, eps, in_float64)
    weight, bias, mean, var = _per_channel(b, x, weight, bias, mean, var)
    results = [
        b.pointwise(_affine(value, weight, bias), x.dtype, x.shape),
        *_statistics(b, x, dims, batch_mean, scale),
    ]
    if updates:
        assert mean and var
        rate = cast(momentum, value.dtype)
        pairs = ((load(batch_mean), mean), (squares / (count(x, dims) - 1), var))
        results += _statistics(
            b, x, dims, *(rate * new + (1 - rate) * old for new, old in pairs), first=3
        )
    return results


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_alone(
    b: Builder,
    x: View,
    weight: View | None,
    bias: View | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> Sequence[View | None]:
    if not training:
        raise Unsupported
    return batch_norm(b, x, weight, bias, None, None, training, momentum, eps)


@lowers(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    b: Builder,
    grad: View,
    x: View,
    weight: View | None,
    running_mean: View | None,
    running_var: View | None,
    saved_mean: View | None,
    saved_scale: View | None,
    training: bool,
    eps: Number,
    mask: Sequence[bool],
) -> Sequence[View | None]:
    statistics = (saved_mean, saved_scale) if training else (running_mean, running_var)
    weight, mean, spread = _per_channel(b, x, weight, *statistics)
    assert mean and spread
    dtype, dims = computed_as(x.dtype), _all_but_channels(x)
    scale = cast(spread, dtype) if training else 1 / sqrt(cast(spread, dtype) + eps)
    standard = (load(x) - mean) * scale
    sums = total(b, standard * grad, x, dims), total(b, load(grad), x, dims)
    share = 1 / cast(count(x, dims), dtype)
    inner = load(grad) - sums[1] * share - standard * (sums[0] * share) if training else load(grad)
    results: list[View | None] = [
        b.pointwise(inner * _affine(scale, weight, None), x.dtype, x.shape)
    ]
    return results + [
        finished(b, sums[i], x, dims, b.meta(i + 1)) if mask[i + 1] else None for i in range(2)
    ]


@lowers(aten.native_group_norm.default)
def group_norm(
    b: Builder,
    x: View,
    weight: View | None,
    bias: View | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: Size,
    eps: Number,
) -> Sequence[View | None]:
    grouped = b.reshape(x, (batch, groups, channels // groups, area))
    weight, bias = (t and b.reshape(t, (groups, channels // groups, 1)) for t in (weight, bias))
    if grouped.strides[2] == 1 and area != 1:
        value, mean, scale = _standardised_by_channel(b, grouped, eps)
    else:
        value, mean, scale, _ = _standardised(b, grouped, (2, 3), eps)
    result = b.pointwise(_affine(value, weight, bias), x.dtype, grouped.shape)
    return b.reshape(result, x.shape), *_statistics(b, grouped, (2, 3), mean, scale)


def _standardised_by_channel(b: Builder, x: View, eps: Number) -> tuple[Expr, View, View]:
    """With channels last a group is too short for a vector, so x is first summed by channel."""

    def group_sum(terms: Expr) -> Expr:
        sums = b.reduce("add", terms, [3], x.shape)
        return total(b, load(sums), sums, [2])

    mean, squares = moments_by(
        b, x, computed_as(x.dtype), group_sum, count(x, (2, 3)), kept(x, [3])
    )
    scale = b.pointwise(1 / sqrt(squares / count(x, (2, 3)) + eps), shape=mean.shape)
    return (load(x) - mean) * scale, mean.narrow(2, 0, 1), scale.narrow(2, 0, 1)


@lowers(aten.native_group_norm_backward.default)
def group_norm_backward(
    b: Builder,
    grad: View,
    x: View,
    mean: View,
    scale: View,
    weight: View | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: Size,
    mask: Sequence[bool],
) -> Sequence[View | None]:
    dims, dtype = (2, 3), computed_as(x.dtype)
    grad, grouped = (b.reshape(t, (batch, groups, channels // groups, area)) for t in (grad, x))
    weight = weight and b.reshape(weight, (groups, channels // groups, 1))

    def per_channel(value: Expr) -> Expr:
        return load(b.pointwise(value, shape=kept(grouped, [3])))

    mean_, scale_ = (
        per_channel(cast(b.reshape(t, kept(grouped, dims)), dtype)) for t in (mean, scale)
    )
    standard = (load(grouped) - mean_) * scale_
    sums = [b.reduce("add", terms, [3], grouped.shape) for terms in (standard * grad, load(grad))]
    slope, level = (
        per_channel(total(b, _affine(load(s), weight, None), s, [2]) / count(grouped, dims))
        for s in sums
    )
    inner = _affine(load(grad), weight, None) - level - standard * slope
    results: list[View | None] = [
        b.reshape(b.pointwise(inner * scale_, x.dtype, grouped.shape), x.shape)
    ]
    for index, s in enumerate(sums, 1):
        results.append(
            finished(b, total(b, load(s), s, [0]), s, [0], b.meta(index)) if mask[index] else None
        )
    return results
