"""From torch's example values, whose sizes may be SymInts, to our sizes and buffers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol, TypeGuard

import torch

from graphtap.compiler.ir import sizes
from graphtap.compiler.ir.operations import SymbolSource
from graphtap.compiler.ir.sizes import Shape, Size
from graphtap.compiler.ir.values import Buffer
from graphtap.compiler.target import Target

UNKNOWN_HINT = 64

# By the name of sympy's class, so that a graph with fixed sizes never imports it.
FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}


class _SympyExpr(Protocol):
    """As much of a sympy expression as is used here."""

    is_Integer: bool
    args: tuple[_SympyExpr, ...]

    def __int__(self) -> int: ...


class Symbols:
    """The symbols that can be read from the inputs. A size with any other has no translation."""

    def __init__(self, examples: Sequence[object], target: Target) -> None:
        self.sources: dict[Size, SymbolSource] = {}
        self._target = target
        self._known: dict[_SympyExpr, Size | None] = {}
        tensors = [(i, x) for i, x in enumerate(examples) if self._is_addressable(x)]
        found: list[tuple[object, SymbolSource]]
        found = [
            (n, SymbolSource("size", i, dim)) for i, x in tensors for dim, n in enumerate(x.shape)
        ]
        found += [
            (n, SymbolSource("stride", i, dim))
            for i, x in tensors
            for dim, n in enumerate(x.stride() if target.has_aten else ())
        ]
        found += [(x, SymbolSource("int", i)) for i, x in enumerate(examples)]
        symbolic = [(n.node, source) for n, source in found if isinstance(n, torch.SymInt)]
        for node, source in sorted(symbolic, key=lambda pair: not pair[0].expr.is_Symbol):
            if self._translate(node.expr) is None:
                example = UNKNOWN_HINT if node.hint is None else int(node.hint)
                symbol = sizes.symbol(
                    f"s{len(self.sources)}", example, nonnegative=source.kind != "int"
                )
                self._known = {expr: size for expr, size in self._known.items() if size is not None}
                self._known[node.expr], self.sources[symbol] = symbol, source

    def size(self, value: int | torch.SymInt) -> Size | None:
        return self._translate(value.node.expr) if isinstance(value, torch.SymInt) else value

    def buffer(self, name: str, example: object) -> Buffer | None:
        """A new buffer that is laid out like the example, if kernels can address that."""
        if not self._is_addressable(example):
            return None
        shape = _all_known([self.size(n) for n in example.shape])
        if shape is None:
            return None
        if not self._target.has_aten:
            return Buffer(name, example.dtype, shape, sizes.dense_strides(shape))
        strides = _all_known([self.size(n) for n in example.stride()])
        return None if strides is None else Buffer(name, example.dtype, shape, strides)

    def _is_addressable(self, example: object) -> TypeGuard[torch.Tensor]:
        return (
            isinstance(example, torch.Tensor)
            and example.dtype in self._target.dtypes
            and example.layout is torch.strided
            and example.device.type == self._target.device.type
            and not (example.is_nested or example.is_neg())
        )

    def _translate(self, expr: _SympyExpr) -> Size | None:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            args = _all_known([self._translate(arg) for arg in expr.args])
            self._known[expr] = None if args is None else _compose(type(expr).__name__, args)
        return self._known[expr]


def _all_known(candidates: Sequence[Size | None]) -> Shape | None:
    known = tuple(size for size in candidates if size is not None)
    return known if len(known) == len(candidates) else None


def _compose(name: str, args: Sequence[Size]) -> Size | None:
    if name in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] >= 0:
        return sizes.product([args[0]] * args[1])
    return functools.reduce(FUNCTIONS[name], args) if name in FUNCTIONS else None
