"""ATen ops that the ONNX and Core ML converters refuse or get wrong, in terms of ops that they get right."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

aten = torch.ops.aten


def _view(x: Tensor, shape: list[int]) -> Any:
    """Taking writes out of a graph can change strides, which these formats do not have anyway."""
    return NotImplemented if x.is_contiguous() else x.clone(memory_format=torch.contiguous_format).view(shape)


def _fill(x: Tensor, value: Any) -> Tensor:
    return torch.full_like(x, float(value) if x.is_floating_point() and type(value) in (int, bool) else value)


def _diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    moved = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = (torch.arange(size, device=x.device) for size in moved.shape[-2:])
    along = (columns - max(offset, 0)).clamp(0, source.shape[-1] - 1)
    result = torch.where(columns - rows[:, None] == offset, source.index_select(-1, along).unsqueeze(-2), moved)
    return result.movedim((-2, -1), (dim1, dim2))


def _bernoulli(x: Tensor, p: Any, **_: Any) -> Tensor:
    return (torch.rand_like(x, dtype=torch.float32) < p).to(x.dtype)


TABLE: dict[Any, Callable[..., Any]] = {
    aten.view.default: _view,
    aten.fill.Scalar: _fill,
    aten.zero.default: lambda x: _fill(x, 0),
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.uniform.default: lambda x, low=0, high=1, **_: torch.rand_like(x) * (high - low) + low,
    aten.normal_functional.default: lambda x, mean=0, std=1, **_: torch.randn_like(x) * std + mean,
    aten.exponential.default: lambda x, rate=1, **_: torch.log(1 - torch.rand_like(x)) / -rate,
    aten.bernoulli.default: lambda x, **_: _bernoulli(x, x),
    aten.bernoulli.p: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
    # In training mode, both converters would use the running statistics.
    **get_decompositions([aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit.no_stats]),
}
