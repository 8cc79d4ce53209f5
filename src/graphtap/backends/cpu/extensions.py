"""The instructions for narrow types that a processor may have beyond its instruction set."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

# For each instruction set: the macros of kernels/dots.h, and torch's names for what they need.
MACROS = {
    "avx512": {"GT_VNNI": "avx512_vnni", "GT_BF16": "avx512_bf16"},
    "avx2": {"GT_VNNI": "avx_vnni"},
}


@functools.cache
def capabilities() -> Mapping[str, object]:
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    return {
        "avx512_vnni": torch.cpu._is_vnni_supported(),
        "avx512_bf16": torch.cpu._is_avx512_bf16_supported(),
    }


def flags(instruction_set: str) -> list[str]:
    macros = MACROS.get(instruction_set, {})
    return [f"-D{macro}" for macro, name in macros.items() if capabilities().get(name)]
