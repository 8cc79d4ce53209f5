"""What a plan depends on besides its segment: the code that compiles it, and torch's settings."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from graphtap.backends.cpu import toolchain
from graphtap.backends.cpu.ops.widening import has_matrix_unit

_PACKAGE = Path(__file__).parents[2]
_PARTS = ("backends", "compiler", "graph", "lowering", "recorder")

# Those that decide which ATen ops a call runs, each with its getter and its setter.
_SETTINGS: dict[str, tuple[Callable[[], object], Callable[[Any], object]]] = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (
        torch._C._get_deterministic_algorithms,
        torch._C._set_deterministic_algorithms,
    ),
    "mkldnn": (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    "flash attention": (torch._C._get_flash_sdp_enabled, torch._C._set_sdp_use_flash),
    "math attention": (torch._C._get_math_sdp_enabled, torch._C._set_sdp_use_math),
    "narrow math attention": (
        torch._C._get_math_sdp_allow_fp16_bf16_reduction,
        torch._C._set_math_sdp_allow_fp16_bf16_reduction,
    ),
}


def settings() -> dict[str, object]:
    return {name: getter() for name, (getter, _) in _SETTINGS.items()}


def apply_settings(values: dict[str, object]) -> None:
    for name, (_, setter) in _SETTINGS.items():
        setter(values[name])


def versions() -> tuple[object, ...]:
    """Two processes compile alike if they agree in this."""
    return (
        _source_digest(),
        str(torch.__version__),
        torch.version.git_version,
        sys.version_info[:2],
        toolchain.instruction_set(),
        has_matrix_unit(),
    )


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for part in _PARTS:
        for path in sorted((_PACKAGE / part).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
