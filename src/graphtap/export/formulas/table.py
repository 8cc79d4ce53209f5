"""Which formula takes the place of which op, in each format."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table

Formula = Callable[..., object]
F = TypeVar("F", bound=Formula)

_FORMULAS: dict[str, dict[object, Formula | None]] = {"onnx": {}, "coreml": {}}


def formula(*ops: object, only: str = "") -> Callable[[F], F]:
    """A formula may return NotImplemented to leave a call as it is.

    Where it calls its own op, it gets the real one.
    """

    def register(function: F) -> F:
        for table in [_FORMULAS[only]] if only else _FORMULAS.values():
            table.update({op: not_reentered(function) for op in ops})
        return function

    return register


def by_parts(*ops: object, only: str = "") -> None:
    """For these, torch's own decomposition will do."""
    for table in [_FORMULAS[only]] if only else _FORMULAS.values():
        table.update(dict.fromkeys(ops))


def not_reentered(function: Formula) -> Formula:
    is_running = False

    def run(*args: object, **kwargs: object) -> object:
        nonlocal is_running
        if is_running:
            return NotImplemented
        is_running = True
        try:
            return function(*args, **kwargs)
        finally:
            is_running = False

    return run


@cache
def standard() -> dict[Any, Formula]:
    """torch's way from any op to its core set."""
    return torch.export.default_decompositions().materialize()


def parts_of(op: Any) -> Formula | None:
    return standard().get(op) or decomposition_table.get(op)


def table_for(format: str) -> dict[Any, Formula]:
    return {
        op: found for op, given in _FORMULAS[format].items() if (found := given or parts_of(op))
    }
