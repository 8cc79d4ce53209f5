"""Cumulative ops. Neither format has any but the sum."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphtap.export.formulas.table import formula

aten = torch.ops.aten


def _steps(length: int) -> list[int]:
    """Each step doubles how far back an element has looked."""
    return [2**power for power in range((length - 1).bit_length())]


def _scan(
    x: Tensor,
    dim: int,
    combine: Callable[..., Tensor],
    reduce: Callable[..., Tensor],
    neutral: object,
) -> Tensor:
    """A length that varies needs every pair of places at once."""
    if not x.dim():
        return x.clone()
    x = x.movedim(dim, -1)
    if isinstance(length := x.shape[-1], torch.SymInt):
        places = torch.arange(length, device=x.device)
        return reduce(torch.where(places <= places[:, None], x.unsqueeze(-2), neutral), -1).movedim(
            -1, dim
        )
    for step in _steps(length):
        x = torch.cat([x[..., :step], combine(x[..., step:], x[..., :-step])], -1)
    return x.movedim(-1, dim)


@formula(aten.logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(x, dim, torch.logaddexp, torch.logsumexp, -math.inf)


@formula(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """In doubles, as eager has it."""
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    wide = x.to(dtype).double() if dtype.is_floating_point else x.to(dtype)
    return _scan(wide, dim, torch.mul, torch.prod, 1).to(dtype)


@formula(aten.prod.default, aten.prod.dim_int)
def _prod(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    """onnxruntime multiplies integers as doubles, and coremltools has no product."""
    along, axis = (x.flatten(), 0) if dim is None or not x.dim() else (x, dim)
    if isinstance(length := along.shape[axis], torch.SymInt) or not length:
        return NotImplemented
    product = _cumprod(along, axis, dtype=dtype).select(axis, length - 1)
    return product.unsqueeze(axis) if keepdim and x.dim() else product


def _running_extreme(is_as_good: Callable[..., Tensor], x: Tensor, dim: int) -> Any:
    """Of equals the last wins, and a NaN wins over any number."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    if isinstance(length := x.shape[dim], torch.SymInt):
        return NotImplemented
    x = x.movedim(dim, -1)
    indices = torch.arange(length, device=x.device).expand(x.shape)
    for step in _steps(length):
        later, earlier = x[..., step:], x[..., :-step]
        stays = is_as_good(later, earlier) | (later != later)
        x, indices = (
            torch.cat(
                [each[..., :step], torch.where(stays, each[..., step:], each[..., :-step])], -1
            )
            for each in (x, indices)
        )
    return x.movedim(-1, dim), indices.movedim(-1, dim)


formula(aten.cummax.default)(partial(_running_extreme, torch.ge))
formula(aten.cummin.default)(partial(_running_extreme, torch.le))
