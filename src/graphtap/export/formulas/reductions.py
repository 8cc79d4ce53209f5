"""Reductions, sorts and normalisations.

The runtimes pass over a NaN where torch lets it win, and round sooner.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphtap.export.formulas.pointwise import as_real
from graphtap.export.formulas.table import by_parts, formula
from graphtap.graph.op_facts import Op

aten = torch.ops.aten
Dims = int | Sequence[int] | None


def _listed(x: Tensor, dim: Dims) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.dim()))


@formula(aten.cdist.default)
def _cdist(a: Tensor, b: Tensor, p: float = 2, mode: int | None = None) -> Tensor:
    gaps = a[..., None, :] - b[..., None, :, :]
    return gaps.abs().ceil().clamp(max=1).sum(-1) if p == 0 else gaps.norm(p, -1)


# Extremes


def _extreme(op: Any, x: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    if not x.dim():
        return x.clone()
    dims = _listed(x, dim)
    found: Tensor = op(x, dims, keepdim)
    return (
        torch.where(_has_nan(x, dims, keepdim), math.nan, found) if x.is_floating_point() else found
    )


def _has_nan(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return (x != x).to(torch.float32).sum(dims, keepdim) > 0


def _place_of_extreme(op: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Of the first NaN, if there is one."""
    if not x.dim():
        return torch.zeros_like(x, dtype=torch.int64)
    if dim is None:  # coremltools would take the last dimension
        return _place_of_extreme(op, x.flatten(), 0).reshape([1] * x.dim() if keepdim else [])
    if not x.is_floating_point():
        return op(x, dim, keepdim)
    is_nan = (x != x).to(x.dtype)
    keys = torch.where(
        _has_nan(x, _listed(x, dim), True), is_nan if op is aten.argmax.default else -is_nan, x
    )
    return op(keys, dim, keepdim)


def _extreme_and_place(value: Op, place: Op, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return (
        (value(x, [dim], keepdim), place(x, dim, keepdim))
        if x.is_floating_point()
        else NotImplemented
    )


for _whole, _value, _place in (
    (aten.max, aten.amax, aten.argmax),
    (aten.min, aten.amin, aten.argmin),
):
    formula(_value.default)(partial(_extreme, _value.default))
    formula(_place.default)(partial(_place_of_extreme, _place.default))
    formula(_whole.default)(_value.default)
    formula(_whole.dim)(partial(_extreme_and_place, _value.default, _place.default))


@formula(aten.aminmax.default)
def _aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(_listed(x, dim), keepdim), x.amax(_listed(x, dim), keepdim)


@formula(aten.any.default, aten.any.dim, aten.any.dims, only="coreml")
def _any(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """coremltools overlooks a list of dimensions."""
    found = x != 0
    if x.dim() and (dim is None or isinstance(dim, int) or dim):
        found = found.float().sum(_listed(x, dim), keepdim) > 0
    return found.to(torch.uint8) if x.dtype is torch.uint8 else found


@formula(aten.all.default, aten.all.dim, aten.all.dims, only="coreml")
def _all(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return (~_any(x == 0, dim, keepdim)).to(torch.uint8 if x.dtype is torch.uint8 else torch.bool)


# Sorts


def _ordered(x: Tensor, dim: int, order: Callable[[Tensor], Any]) -> Any:
    """NaN is the greatest of all."""
    if not x.is_floating_point() or not x.dim():
        return NotImplemented
    _, indices = order(torch.where(x != x, math.inf, x.clamp(max=torch.finfo(x.dtype).max)))
    return x.gather(dim, indices), indices


@formula(aten.topk.default)
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> object:
    return _ordered(x, dim, lambda keys: keys.topk(k, dim, largest, True))


@formula(aten.sort.default)
def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return _ordered(x, dim, lambda keys: aten.sort.default(keys, dim, descending))


@formula(aten.sort.stable, only="onnx")
def _stable_sort(
    x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> object:
    """ONNX keeps equal elements in their order anyway."""
    return aten.sort.default(x, dim, descending)


by_parts(aten.argsort.default, aten.argsort.stable)


@formula(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    picked = [each.narrow(dim, k - 1, 1) for each in x.sort(dim)]
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


@formula(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The lower of two in the middle, or the first NaN."""
    found = _kthvalue(x, (x.shape[dim] + 1) // 2 if x.dim() else 1, dim, keepdim)
    if not x.is_floating_point() or not x.dim():
        return found
    has_nan = _has_nan(x, [dim], keepdim)
    return tuple(
        torch.where(has_nan, nan, middle) for nan, middle in zip(x.max(dim, keepdim), found)
    )


formula(aten.median.default)(lambda x: _median(x.flatten(), 0)[0])


# Sums


@formula(aten.sum.default, aten.sum.dim_IntList, only="onnx")
def _sum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    """onnxruntime adds integers as doubles, which hold each half of one exactly."""
    if x.dtype is not torch.int64 or dtype not in (None, torch.int64) or not x.dim():
        return NotImplemented
    high = torch.div(x, 2**32, rounding_mode="trunc")
    highs, lows = (
        half.double().sum(_listed(x, dim), keepdim).long() for half in (high, x - high * 2**32)
    )
    return highs * 2**32 + lows


@formula(aten.mean.default, aten.mean.dim, only="onnx")
def _mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    """A mask may select nothing, whose mean is NaN. onnxruntime gives 0."""
    count = math.prod(x.shape[each] for each in _listed(x, dim)) if x.dim() else 1
    if not isinstance(count, torch.SymInt) or count.node.has_hint():
        return NotImplemented
    total = x.double().sum(_listed(x, dim), keepdim)
    return (total / torch.scalar_tensor(count, dtype=total.dtype)).to(dtype or x.dtype)


def _spread(
    x: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    is_std: bool,
    has_doubles: bool,
) -> tuple[Tensor, Tensor]:
    """The variance or its root, and the mean.

    The second pass takes out the first one's rounding.
    """
    keepdim, wide = keepdim and x.dim() > 0, (x if x.dim() else x[None]).double()
    dims = _listed(wide, dim)
    centred = wide - wide.mean(dims, True)
    centred = centred - centred.mean(dims, True)
    count = torch.scalar_tensor(
        math.prod(wide.shape[each] for each in dims), dtype=wide.dtype, device=x.device
    )
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    unit: Any = 1
    if not has_doubles:  # then the squares could overflow or vanish
        unit = centred.abs().amax(dims, True)
        unit = torch.where(unit > 0, unit, 1)
        centred, unit = centred / unit, unit if keepdim else unit.squeeze(dims)
    variance = (centred * centred).sum(dims, keepdim) / freedom
    spread = variance.sqrt() * unit if is_std else variance * unit * unit
    return spread.to(x.dtype), wide.mean(dims, keepdim).to(x.dtype)


def _spread_alone(*args: Any, **kwargs: Any) -> Tensor:
    return _spread(*args, **kwargs)[0]


for _op in (aten.var, aten.std, aten.var_mean, aten.std_mean):
    by_parts(_op.default, _op.dim)
    _function = _spread if _op in (aten.var_mean, aten.std_mean) else _spread_alone
    for _format in ("onnx", "coreml"):
        _options: Any = {
            "is_std": _op in (aten.std, aten.std_mean),
            "has_doubles": _format == "onnx",
        }
        formula(_op.correction, only=_format)(partial(_function, **_options))


@formula(aten.linalg_vector_norm.default)
def _norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    if not math.isinf(ord):
        return NotImplemented
    return (torch.amax if ord > 0 else torch.amin)(x.abs(), _listed(x, dim), keepdim).to(
        dtype or x.dtype
    )


@formula(aten.logsumexp.default)
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Any:
    if not x.dim():
        return as_real(x).clone()
    x, dims = as_real(x), _listed(x, dim)
    top = x.amax(dims, True)
    top = torch.where(top.abs() == math.inf, 0, top)
    total = (x - top).exp().sum(dims, True).log() + top
    return total if keepdim else total.squeeze(dims)


@formula(aten._log_softmax.default, only="coreml")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """coremltools takes the logarithm of the softmax, which is 0 from -104 down."""
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


by_parts(aten.log_softmax.int, only="coreml")


@formula(aten.linalg_slogdet.default, aten.slogdet.default, only="onnx")
def _slogdet(x: Tensor) -> tuple[Tensor, Tensor]:
    """The determinant itself overflows long before its logarithm does.

    That of rows of length 1 is at most 1.
    """
    lengths = (x.double() ** 2).sum(-1, True).sqrt()
    lengths = torch.where((lengths > 0) & (lengths < math.inf), lengths, 1)
    determinant = torch.linalg.det((x / lengths).float())  # onnxruntime has it for no other type
    is_in_range = ~(determinant.abs() < torch.finfo(torch.float32).tiny).any()
    torch._assert_async(is_in_range, "the matrix is too near to singular for ONNX's determinant")
    return determinant.sign().to(x.dtype), (
        determinant.abs().log() + lengths.log().sum((-2, -1))
    ).to(x.dtype)


@formula(aten.logdet.default, only="onnx")
def _logdet(x: Tensor) -> Tensor:
    sign, logarithm = _slogdet(x)
    return torch.where(sign < 0, math.nan, logarithm)


# Normalisations


@formula(aten._native_batch_norm_legit_functional.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    old_mean: Any,
    old_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    """In training mode, both converters would use the running statistics."""
    dims, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    variance, mean = torch.var_mean(x, dims, correction=0) if training else (old_variance, old_mean)
    scale = (variance + eps).rsqrt()
    result = (x - mean.reshape(shape)) * (scale if weight is None else scale * weight).reshape(
        shape
    )
    result = result if bias is None else result + bias.reshape(shape)
    if not training or old_mean is None:
        return result, mean, scale, old_mean, old_variance
    new_mean = old_mean * (1 - momentum) + mean * momentum
    new_variance = old_variance * (1 - momentum) + x.var(dims) * momentum
    return result, mean, scale, new_mean, new_variance


@formula(aten._native_batch_norm_legit.no_stats)
def _batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *options)[:3]


# Attention


@formula(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A row that is wholly masked gives 0, which neither converter's does.

    Core ML's own has no scale either.
    """
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    if is_causal:
        rows, columns = (torch.arange(x.shape[-2], device=query.device) for x in (query, key))
        attn_mask = rows[:, None] >= columns
    if attn_mask is None:
        weights = scores.softmax(-1)
    elif attn_mask.dtype is torch.bool:
        weights = scores.masked_fill(~attn_mask, -math.inf).softmax(-1).masked_fill(~attn_mask, 0)
    else:
        weights = (scores + attn_mask).softmax(-1).masked_fill(attn_mask == -math.inf, 0)
    return dropout(weights, dropout_p) @ value


@formula(aten._safe_softmax.default)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.softmax(dim, dtype=dtype).masked_fill(x.amax(dim, True) == -math.inf, 0)


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """coremltools takes dropout out."""
    if not training or p == 0:
        return x
    scale = (torch.rand_like(x) >= p).to(x.dtype) * (1 / (1 - p) if p < 1 else 0)
    return x.mul_(scale) if inplace else x * scale
