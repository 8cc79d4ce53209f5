"""From torch's example values, whose sizes may be SymInts, to our sizes and buffers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import sizes
from .expressions import TYPE_NAMES
from .sizes import Size
from .values import Buffer

UNKNOWN_HINT = 64

# By the name of sympy's class, so that a graph with fixed sizes never imports it.
FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}


def is_plain(example: object) -> bool:
    """Whether it is a tensor that kernels can address."""
    return (
        isinstance(example, torch.Tensor)
        and example.dtype in TYPE_NAMES
        and example.layout is torch.strided
        and example.device.type == "cpu"
        and not (example.is_nested or example.is_neg())
    )


class Symbols:
    """Knows the symbols that can be read from the inputs. A size that holds any other has no translation."""

    def __init__(self, examples: Sequence[object]) -> None:
        self.sources: dict[Size, tuple[str, int, int]] = {}
        self._known: dict[Any, Size | None] = {}
        tensors = [(i, x) for i, x in enumerate(examples) if isinstance(x, torch.Tensor) and is_plain(x)]
        found: list[tuple[Any, tuple[str, int, int]]]
        found = [(n, ("size", i, dim)) for i, x in tensors for dim, n in enumerate(x.shape)]
        found += [(n, ("stride", i, dim)) for i, x in tensors for dim, n in enumerate(x.stride())]
        found += [(x, ("int", i, 0)) for i, x in enumerate(examples) if isinstance(x, torch.SymInt)]
        symbolic = [(n.node, source) for n, source in found if isinstance(n, torch.SymInt)]
        for node, source in sorted(symbolic, key=lambda pair: not pair[0].expr.is_Symbol):
            if self._translate(node.expr) is None:
                example = UNKNOWN_HINT if node.hint is None else int(node.hint)
                symbol = sizes.symbol(f"s{len(self.sources)}", example, nonnegative=source[0] != "int")
                self._known = {expr: size for expr, size in self._known.items() if size is not None}
                self._known[node.expr], self.sources[symbol] = symbol, source

    def size(self, value: int | torch.SymInt) -> Size | None:
        return self._translate(value.node.expr) if isinstance(value, torch.SymInt) else value

    def buffer(self, name: str, example: Any) -> Buffer | None:
        if not is_plain(example):
            return None
        shape: Any = tuple(map(self.size, example.shape))
        strides: Any = tuple(map(self.size, example.stride()))
        return None if None in shape or None in strides else Buffer(name, example.dtype, shape, strides)

    def _translate(self, expr: Any) -> Size | None:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            self._known[expr] = self._compose(type(expr).__name__, [self._translate(arg) for arg in expr.args])
        return self._known[expr]

    @staticmethod
    def _compose(name: str, args: list[Any]) -> Size | None:
        if None in args:
            return None
        if name in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] >= 0:
            return sizes.product([args[0]] * args[1])
        return functools.reduce(FUNCTIONS[name], args) if name in FUNCTIONS else None
