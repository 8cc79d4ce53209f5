"""Recipes for constants: an expression over constant views becomes calls of ATen."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from graphtap.compiler.ir.expressions import POSITIONS, Expr, literal
from graphtap.compiler.ir.values import Recipe, View


def identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return a * b + c


# The primitives that can be folded, which are enough for a norm's scale and shift.
FUNCTIONS: dict[str, Callable[..., object]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "sqrt": torch.sqrt,
    "fma": multiply_add,
}


def can_evaluate(expr: Expr) -> bool:
    def is_known(node: Expr) -> bool:
        is_load = node.op == "load" and node.views[0].buffer is not POSITIONS
        return node.op in FUNCTIONS or is_load or literal(node) is not None

    return all(node.dtype.is_floating_point and is_known(node) for node in expr.walk())


def expression_recipe(expr: Expr, output: View, device: torch.device) -> Recipe:
    """Computes the values of an expression that `can_evaluate`, in the output's dtype and shape."""
    recipes: dict[Expr, Recipe] = {}
    for node in expr.walk():
        if node.op == "load":
            recipes[node] = Recipe(torch.Tensor.to, (node.view, node.dtype))
        elif node.op == "number":
            recipes[node] = Recipe(
                torch.tensor, (node.number,), {"dtype": node.dtype, "device": device}
            )
        else:
            recipes[node] = Recipe(FUNCTIONS[node.op], tuple(recipes[arg] for arg in node.args))
    converted = Recipe(torch.Tensor.to, (recipes[expr], output.dtype))
    return Recipe(torch.Tensor.expand, (converted, output.shape))
