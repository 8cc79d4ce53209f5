"""Runs bfloat16 on the float32 kernels where that is faster. Like ATen's, they then sum in float32 and round once."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..builder import Builder
from ..expressions import load
from ..values import View


@functools.cache
def has_matrix_unit() -> bool:
    """Whether ATen may multiply bfloat16 many times faster than float32, as with AMX. Where unsure, it is trusted."""
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", lambda: True)()
    return has_amx or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")


def widened(b: Builder, *tensors: Any) -> list[Any]:
    """As float32, if all that are given are bfloat16, and otherwise as they are."""
    if not all(x is None or (isinstance(x, View) and x.dtype is torch.bfloat16) for x in tensors):
        return list(tensors)
    for x in tensors:
        if x is not None and ("widened", x) not in b.memo:
            b.memo["widened", x] = b.pointwise(load(x.distinct), torch.float32, x.distinct.shape).expand(x.shape)
    return [x and b.memo["widened", x] for x in tensors]


def narrowed(b: Builder, x: View, dtype: torch.dtype) -> View:
    return x if x.dtype is dtype else b.pointwise(load(x), dtype, x.shape)
