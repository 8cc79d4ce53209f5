"""Finds the integers behind a matrix that was computed as (values - zeros) * scales.

A product can then read those, and the loops that dequantise them are left unused.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.expressions import BYTES, ROUNDINGS, Expr, literal
from graphtap.compiler.ir.sizes import hint, is_static, memory_order
from graphtap.compiler.ir.values import View

MOST_STEPS = 16  # pointwise ops that are looked into, which bounds the search


class Quantized(NamedTuple):
    """A matrix [lines, depth]. Scales and zeros are [lines, groups], for equal runs of depth."""

    values: View
    scales: View | None = None
    zeros: View | None = None


def find_quantized(b: Builder, matrix: View) -> Quantized | None:
    if matrix.buffer not in b.formulas or not is_static(matrix.shape[1]):
        return None
    terms = _Parser(b, matrix.dtype).of_view(matrix)
    if terms is None:
        return None
    is_transposed = not matrix.has_strides((matrix.shape[1], 1))

    def grouped(term: View, size: int) -> View | None:
        """As [lines, groups, size]."""
        lines, groups = matrix.shape[0], hint(matrix.shape[1]) // size
        if not is_transposed:
            return term.reshape((lines, groups, size))
        view = term.reshape((groups, size, lines))
        return view and view.permute((2, 0, 1))

    def by_group(term: View | None, size: int) -> View | None:
        view = term and grouped(term, size)
        return view.squeeze(2) if view and view.distinct.shape[2] == 1 else None

    depth = hint(matrix.shape[1])
    values = grouped(terms.values, depth)
    if values is None:
        return None
    for size in (size for size in range(depth, 0, -1) if depth % size == 0):
        scales, zeros = by_group(terms.scales, size), by_group(terms.zeros, size)
        if bool(scales) == bool(terms.scales) and bool(zeros) == bool(terms.zeros):
            return Quantized(values.squeeze(1), scales, zeros)
    return None


class _Parser:
    """Its results have one element for each of a buffer's, in the order of that buffer's memory."""

    def __init__(self, b: Builder, dtype: torch.dtype) -> None:
        self._b, self._steps_left = b, MOST_STEPS
        # A rounding to any other dtype would show in the product, so it cannot be left out.
        self._roundings = {ROUNDINGS.get(dtype)}
        self._dtypes = {dtype, torch.float32, torch.int16, torch.int32, torch.int64}

    def of_view(self, view: View) -> Quantized | None:
        whole, formula = view.buffer.view, self._formula(view)
        is_whole = view.is_dense and view.numel == whole.numel
        if formula is None or not is_whole or view.dtype not in self._dtypes:
            return None
        if formula.dtype.is_floating_point and not view.dtype.is_floating_point:
            return None
        return self._of_expr(formula, whole)

    def _formula(self, view: View) -> Expr | None:
        self._steps_left -= 1
        return self._b.formulas.get(view.buffer) if self._steps_left >= 0 else None

    def _of_expr(self, expr: Expr, result: View) -> Quantized | None:
        expr = self._unconverted(expr)
        if expr.op == "load":
            view = expr.views[0]
            if view.dtype in BYTES:
                return Quantized(_in_order(view, result))
            is_in_step = view.expand(result.shape).has_strides(result.strides)
            return self.of_view(view) if is_in_step else None
        if expr.op == "sub" and expr.dtype in self._dtypes:
            found, zeros = self._of_expr(expr.args[0], result), self._zeros(expr.args[1])
            if found and zeros and not found.scales and not found.zeros:
                return found._replace(zeros=_in_order(zeros, result))
        if expr.op == "mul" and expr.dtype is torch.float32:
            for values, factor in (expr.args, expr.args[::-1]):
                found, scales = self._of_expr(values, result), self._scales(factor)
                if found and scales and not found.scales:
                    return found._replace(scales=_in_order(scales, result))
        return None

    def _unconverted(self, expr: Expr) -> Expr:
        """Without the conversions that keep a small integer, or round as the product's dtype."""
        while expr.op in self._roundings or (
            expr.op == "cast"
            and expr.dtype in self._dtypes
            and not expr.args[0].dtype.is_floating_point
        ):
            expr = expr.args[0]
        return expr

    def _zeros(self, expr: Expr) -> View | None:
        expr = self._unconverted(expr)
        if (number := literal(expr)) is not None:
            is_byte = number in range(-128, 256)
            return self._b.full((), number, torch.float32) if is_byte else None
        if expr.op != "load":
            return None
        view = expr.views[0]
        if view.dtype in BYTES:
            return view
        formula = self._formula(view)
        if formula is None or view != view.buffer.view or view.dtype not in self._dtypes:
            return None
        return self._zeros(formula)

    def _scales(self, expr: Expr) -> View | None:
        if (number := literal(expr)) is not None:
            return self._b.full((), number, torch.float32)
        return expr.view if expr.op == "load" else None


def _in_order(operand: View, result: View) -> View:
    return operand.expand(result.shape).permute(memory_order(result.strides))
