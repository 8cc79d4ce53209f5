"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphtap.export.formulas.table import by_parts, formula

aten = torch.ops.aten


def _max_pool(op: Any, x: Tensor, *args: object, **kwargs: object) -> object:
    """A window that holds a NaN gives NaN, and the index of the last one."""
    if not x.is_floating_point():
        return NotImplemented
    is_nan = (x != x).to(x.dtype)
    pooled, nans = (op(each, *args, **kwargs) for each in (x, is_nan))
    if isinstance(pooled, Tensor):
        return torch.where(nans > 0, math.nan, pooled)
    _, last_nan = op(is_nan.double().flatten().cumsum(0).reshape(x.shape) * is_nan, *args, **kwargs)
    return torch.where(nans[0] > 0, math.nan, pooled[0]), torch.where(
        nans[0] > 0, last_nan, pooled[1]
    )


def _average_pool(
    op: Any,
    rank: int,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The converters overlook `divisor_override`.

    So each mean is multiplied by the number of its elements.
    """
    if divisor_override is None:
        return NotImplemented
    kernel, stride, padding = (
        list(each) * (rank // len(each)) for each in (kernel, stride or kernel, padding)
    )
    result = op(x, kernel, stride, padding, ceil_mode, False)
    for dim in range(-rank, 0):
        starts = torch.arange(result.shape[dim], device=x.device) * stride[dim] - padding[dim]
        counts = (starts + kernel[dim]).clamp(max=x.shape[dim]) - starts.clamp(min=0)
        result = result * counts.to(x.dtype).reshape(-1, *[1] * (-dim - 1))
    return result / divisor_override


for _rank in (1, 2, 3):
    for _op in (getattr(aten, f"max_pool{_rank}d{kind}").default for kind in ("", "_with_indices")):
        formula(_op, only="onnx")(partial(_max_pool, _op))
for _rank, _op in ((2, aten.avg_pool2d.default), (3, aten.avg_pool3d.default)):
    formula(_op)(partial(_average_pool, _op, _rank))


def _in_window(size: int, count: int, device: torch.device) -> Tensor:
    """For each of `count` adaptive windows, which of `size` places it holds.

    No size is assumed to divide another.
    """
    windows, places = torch.arange(count, device=device)[:, None], torch.arange(size, device=device)
    inside: Tensor = ((places + 1) * count > windows * size) & (
        places * count < (windows + 1) * size
    )
    return inside


def _even_windows(x: Tensor, counts: Sequence[int]) -> list[int] | None:
    pairs = list(zip(x.shape[-len(counts) :], counts))
    are_even = all(
        type(size) is int and type(count) is int and size % count == 0 for size, count in pairs
    )
    return [size // count for size, count in pairs] if are_even else None


@formula(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average(x: Tensor, counts: Sequence[int]) -> Any:
    if kernel := _even_windows(x, counts):
        return (aten.avg_pool2d if len(counts) == 2 else aten.avg_pool3d)(x, kernel, kernel)
    shape = x.shape[: -len(counts)]
    x = x.reshape(-1, *x.shape[-len(counts) :])  # Core ML has five dimensions at most
    for count in reversed(counts):
        inside = _in_window(x.shape[-1], count, x.device)
        x = (torch.where(inside, x.unsqueeze(-2), 0).sum(-1) / inside.to(x.dtype).sum(-1)).movedim(
            -1, 1
        )
    return x.reshape(*shape, *counts)


@formula(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max(x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    shape, sizes = x.shape[: -len(counts)], x.shape[-len(counts) :]
    x = x.reshape(-1, *sizes)
    indices = torch.arange(math.prod(sizes), device=x.device).reshape(sizes).expand(x.shape)
    for count in reversed(counts):
        inside = _in_window(x.shape[-1], count, x.device)
        # A window of nothing but -inf must still choose among its own elements.
        lowest = torch.finfo(x.dtype).min
        best = torch.where(inside, x.clamp(min=lowest).unsqueeze(-2), -math.inf).argmax(-1)
        places = torch.arange(x.shape[-1], device=x.device).float()
        last_nan = torch.where(inside & (x != x).unsqueeze(-2), places, -1.0).amax(-1)
        best = torch.where(last_nan >= 0, last_nan, best.float()).long()
        x, indices = (each.gather(-1, best).movedim(-1, 1) for each in (x, indices))
    return x.reshape(*shape, *counts), indices.reshape(*shape, *counts)


by_parts(
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
)
by_parts(aten.adaptive_max_pool1d.default)
