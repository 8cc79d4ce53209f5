"""Runs 16-bit floats on the float32 kernels where that is faster.

Like ATen's, they then sum in float32 and round once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from graphtap.backends.cpu import toolchain
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.expressions import ROUNDINGS, cast, load
from graphtap.compiler.ir.values import View


@functools.cache
def has_matrix_unit() -> bool:
    """Whether ATen may multiply bfloat16 far faster than float32, as with AMX. If unsure, yes."""
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", lambda: True)()
    return has_amx or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")


def multiplies_bfloat16() -> bool:
    """Whether our own kernels do so twice as fast as float32."""
    return toolchain.instruction_set() == "avx512" and torch.cpu._is_avx512_bf16_supported()


def widened(b: Builder, x: View) -> View:
    def convert() -> View:
        return b.pointwise(cast(x.distinct, torch.float32), shape=x.distinct.shape).expand(x.shape)

    return b.once(("widened", x), convert)


def widener(b: Builder, *tensors: object) -> Callable[[View], View]:
    """Converts an op's operands to float32 if all are 16-bit floats, and otherwise leaves them."""

    if all(x is None or (isinstance(x, View) and x.dtype in ROUNDINGS) for x in tensors):
        return functools.partial(widened, b)
    return lambda x: x


def narrowed(b: Builder, x: View, dtype: torch.dtype) -> View:
    return x if x.dtype is dtype else b.pointwise(load(x), dtype, x.shape)
