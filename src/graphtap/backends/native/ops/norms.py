"""Softmax and the normalisations, with their gradients, as reductions and pointwise steps for fusion to join."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..builder import Builder, lowering
from ..expressions import Expr, apply, cast, computed_as, load, where
from ..schemas import operand
from ..sizes import Size, dense_strides
from ..values import Unsupported, View
from .moments import moments, moments_by
from .pointwise import exp, log, sqrt
from .reductions import axes, count, finished, kept, total

aten = torch.ops.aten


def _shifted(b: Builder, x: View, dims: Sequence[int], dtype: torch.dtype) -> tuple[Expr, Expr]:
    """x less its maximum, and that. The maximum may ignore a NaN, which still reaches the sum of exponentials."""
    peak = load(
        b.reduce("max" if b.node.target is aten._safe_softmax.default else "at_least", cast(x, dtype), dims, x.shape)
    )
    return cast(x, dtype) - peak, peak


@lowering(aten._softmax.default, aten._safe_softmax.default)
def softmax(b: Builder, x: View, dim: int, *_: Any, **__: Any) -> View:
    dims, dtype = axes(x, dim), b.meta().dtype
    shifted, peak = _shifted(b, x, dims, dtype)
    powers = load(b.pointwise(exp(shifted), shape=x.shape))
    result = powers * (1 / total(b, powers, x, dims))
    if b.node.target is aten._safe_softmax.default:
        result = where(peak.eq(-math.inf), 0, result)
    return b.pointwise(result, dtype, x.shape)


@lowering(aten._log_softmax.default)
def log_softmax(b: Builder, x: View, dim: int, half_to_float: bool) -> View:
    dims, dtype = axes(x, dim), b.meta().dtype
    shifted, _ = _shifted(b, x, dims, dtype)
    return b.pointwise(shifted - log(total(b, exp(shifted), x, dims)), dtype, x.shape)


@lowering(aten._softmax_backward_data.default)
def softmax_backward(b: Builder, grad: View, y: View, dim: int, input_dtype: torch.dtype) -> View:
    return b.pointwise((load(grad) - total(b, load(grad) * y, y, axes(y, dim))) * y, b.meta().dtype, y.shape)


@lowering(aten._log_softmax_backward_data.default)
def log_softmax_backward(b: Builder, grad: View, y: View, dim: int, input_dtype: torch.dtype) -> View:
    return b.pointwise(load(grad) - exp(y) * total(b, load(grad), y, axes(y, dim)), b.meta().dtype, y.shape)


def _standardised(
    b: Builder, x: View, dims: Sequence[int], eps: Any, in_float64: bool = False
) -> tuple[Expr, View, View, Expr]:
    """x at mean 0 and variance 1; the mean; the reciprocal of the deviation; the sum of squared distances."""
    dtype = computed_as(x.dtype)
    mean, squares = moments(b, x, dims, torch.float64 if in_float64 else dtype)
    scale = b.pointwise(cast(1 / sqrt(squares / count(x, dims) + eps), dtype), shape=kept(x, dims))
    return (load(x) - mean) * scale, mean, scale, squares


def _affine(value: Expr, weight: View | None, bias: View | None) -> Expr:
    if weight and bias:
        return apply("fma", value, weight, bias)
    return value * weight if weight else value + bias if bias else value


def _statistics(b: Builder, x: View, dims: Sequence[int], *values: View | Expr, first: int = 1) -> list[View | None]:
    pairs = enumerate((load(value) if isinstance(value, View) else value for value in values), first)
    return [finished(b, value, x, dims, b.meta(index)) if b.uses(index) else None for index, value in pairs]


@lowering(aten.native_layer_norm.default)
def layer_norm(b: Builder, x: View, shape: Sequence[Size], weight: View | None, bias: View | None, eps: Any) -> Any:
    dims = range(x.ndim - len(shape), x.ndim)
    value, mean, scale, _ = _standardised(b, x, dims, eps)
    return b.pointwise(_affine(value, weight, bias), x.dtype, x.shape), *_statistics(b, x, dims, mean, scale)


def _input_gradient(b: Builder, grad: Expr, standard: Expr, x: View, dims: Sequence[int]) -> Expr:
    """Through standardising, apart from the final scale."""
    share = 1 / cast(count(x, dims), grad.dtype)
    return grad - total(b, grad, x, dims) * share - standard * (total(b, grad * standard, x, dims) * share)


@lowering(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    b: Builder, grad: View, x: View, shape: Any, mean: View, scale: View, weight: View | None, bias: Any, mask: Any
) -> Any:
    rows, dims = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    standard = (load(x) - b.reshape(mean, kept(x, dims))) * b.reshape(scale, kept(x, dims))
    inner = _input_gradient(b, _affine(load(grad), weight, None), standard, x, dims)
    results: list[View | None] = [b.pointwise(inner * b.reshape(scale, kept(x, dims)), x.dtype, x.shape)]
    for index, terms in enumerate((standard * grad, load(grad)), 1):
        results.append(finished(b, total(b, terms, x, rows), x, rows, b.meta(index)) if mask[index] else None)
    return results


def _per_channel(b: Builder, x: View, *tensors: View | None) -> list[Any]:
    return [t and b.reshape(t, (x.shape[1],) + (1,) * (x.ndim - 2)) for t in tensors]


def _all_but_channels(x: View) -> list[int]:
    return [0, *range(2, x.ndim)]


def _is_strided_in_eager(b: Builder) -> bool:
    """Whether the input is neither contiguous nor channels-last. ATen's batch norm is then more accurate."""
    x = b.symbols.buffer("", operand(b.node).meta["val"])
    if x is None:
        raise Unsupported
    channels_last = (0, *range(2, len(x.shape)), 1) if len(x.shape) > 3 else None
    return not any(x.view.has_strides(dense_strides(x.shape, order)) for order in (None, channels_last))


def _with_running_statistics(b: Builder, x: View, weight: Any, bias: Any, mean: Any, variance: Any, eps: Any) -> View:
    weight, bias, mean, variance = _per_channel(b, x, weight, bias, mean, variance)
    dtype = computed_as(x.dtype)
    scale = b.pointwise(_affine(1 / sqrt(cast(variance, dtype) + eps), weight, None), shape=variance.shape)
    if _is_strided_in_eager(b):
        return b.pointwise(_affine(load(x) - mean, scale, bias), x.dtype, x.shape)
    shift = b.pointwise(_affine(-(cast(mean, dtype) * scale), None, bias), shape=variance.shape)
    return b.pointwise(apply("fma", x, scale, shift), x.dtype, x.shape)


@lowering(aten._native_batch_norm_legit_no_training.default)
def batch_norm_eval(b: Builder, x: View, weight: Any, bias: Any, mean: View, var: View, _: Any, eps: Any) -> Any:
    return _with_running_statistics(b, x, weight, bias, mean, var, eps), None, None


@lowering(aten.native_batch_norm.default, aten._native_batch_norm_legit_functional.default)
def batch_norm(
    b: Builder, x: View, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: Any, eps: Any
) -> Any:
    updates = b.node.target is aten._native_batch_norm_legit_functional.default
    if not training:
        return _with_running_statistics(b, x, weight, bias, mean, var, eps), None, None, *[mean, var] * updates
    dims = _all_but_channels(x)
    in_float64 = x.dtype is torch.float32 and _is_strided_in_eager(b)
    value, batch_mean, scale, squares = _standardised(b, x, dims, eps, in_float64)
    weight, bias, mean, var = _per_channel(b, x, weight, bias, mean, var)
    results = [b.pointwise(_affine(value, weight, bias), x.dtype, x.shape), *_statistics(b, x, dims, batch_mean, scale)]
    if updates:
        rate = cast(momentum, value.dtype)
        pairs = ((load(batch_mean), mean), (squares / (count(x, dims) - 1), var))
        results += _statistics(b, x, dims, *(rate * new + (1 - rate) * old for new, old in pairs), first=3)
    return results


@lowering(aten._native_batch_norm_legit.no_stats)
def batch_norm_alone(b: Builder, x: View, weight: Any, bias: Any, training: bool, momentum: Any, eps: Any) -> Any:
    if not training:
        raise Unsupported
    return batch_norm(b, x, weight, bias, None, None, training, momentum, eps)


@lowering(aten.native_batch_norm_backward.default)
def batch_norm_backward(b: Builder, grad: View, x: View, weight: Any, *rest: Any) -> Any:
    running_mean, running_var, saved_mean, saved_scale, training, eps, mask = rest
    statistics = (saved_mean, saved_scale) if training else (running_mean, running_var)
    weight, mean, spread = _per_channel(b, x, weight, *statistics)
    dtype, dims = computed_as(x.dtype), _all_but_channels(x)
    scale = cast(spread, dtype) if training else 1 / sqrt(cast(spread, dtype) + eps)
    standard = (load(x) - mean) * scale
    sums = total(b, standard * grad, x, dims), total(b, load(grad), x, dims)
    share = 1 / cast(count(x, dims), dtype)
    inner = load(grad) - sums[1] * share - standard * (sums[0] * share) if training else load(grad)
    results: list[View | None] = [b.pointwise(inner * _affine(scale, weight, None), x.dtype, x.shape)]
    return results + [finished(b, sums[i], x, dims, b.meta(i + 1)) if mask[i + 1] else None for i in range(2)]


@lowering(aten.native_group_norm.default)
def group_norm(b: Builder, x: View, weight: Any, bias: Any, batch: Size, channels: Size, area: Size, *rest: Any) -> Any:
    groups, eps = rest
    grouped = b.reshape(x, (batch, groups, channels // groups, area))
    weight, bias = (t and b.reshape(t, (groups, channels // groups, 1)) for t in (weight, bias))
    if grouped.strides[2] == 1 and area != 1:
        value, mean, scale = _standardised_by_channel(b, grouped, eps)
    else:
        value, mean, scale, _ = _standardised(b, grouped, (2, 3), eps)
    result = b.pointwise(_affine(value, weight, bias), x.dtype, grouped.shape)
    return b.reshape(result, x.shape), *_statistics(b, grouped, (2, 3), mean, scale)


def _standardised_by_channel(b: Builder, x: View, eps: Any) -> tuple[Expr, View, View]:
    """With channels last a group is too short for a vector, so each pass over x sees only values per channel."""

    def group_sum(terms: Expr) -> Expr:
        sums = b.reduce("add", terms, [3], x.shape)
        return total(b, load(sums), sums, [2])

    mean, squares = moments_by(b, x, computed_as(x.dtype), group_sum, count(x, (2, 3)), kept(x, [3]))
    scale = b.pointwise(1 / sqrt(squares / count(x, (2, 3)) + eps), shape=mean.shape)
    return (load(x) - mean) * scale, mean.narrow(2, 0, 1), scale.narrow(2, 0, 1)


@lowering(aten.native_group_norm_backward.default)
def group_norm_backward(b: Builder, grad: View, x: View, mean: View, scale: View, weight: Any, *rest: Any) -> Any:
    batch, channels, area, groups, mask = rest
    dims, dtype = (2, 3), computed_as(x.dtype)
    grad, grouped = (b.reshape(t, (batch, groups, channels // groups, area)) for t in (grad, x))
    weight = weight and b.reshape(weight, (groups, channels // groups, 1))

    def per_channel(value: Expr) -> Expr:
        return load(b.pointwise(value, shape=kept(grouped, [3])))

    mean_, scale_ = (per_channel(cast(b.reshape(t, kept(grouped, dims)), dtype)) for t in (mean, scale))
    standard = (load(grouped) - mean_) * scale_
    sums = [b.reduce("add", terms, [3], grouped.shape) for terms in (standard * grad, load(grad))]
    slope, level = (per_channel(total(b, _affine(load(s), weight, None), s, [2]) / count(grouped, dims)) for s in sums)
    inner = _affine(load(grad), weight, None) - level - standard * slope
    results: list[View | None] = [b.reshape(b.pointwise(inner * scale_, x.dtype, grouped.shape), x.shape)]
    for index, s in enumerate(sums, 1):
        results.append(finished(b, total(b, load(s), s, [0]), s, [0], b.meta(index)) if mask[index] else None)
    return results
