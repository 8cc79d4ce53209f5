"""A sum of thin matrix products, such as the gradient of a recurrent weight, as one product."""

from __future__ import annotations

import functools
import operator

import torch
from torch.fx import Node

from graphtap.backends.cpu.ops.matmul import mm
from graphtap.backends.cpu.ops.table import lowers_on_cpu
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.pointwise import RULES, lower_rule
from graphtap.compiler.frontend.schemas import operand
from graphtap.compiler.ir.expressions import load
from graphtap.compiler.ir.operations import Argument, Concatenation
from graphtap.compiler.ir.sizes import hint
from graphtap.compiler.ir.values import View

aten = torch.ops.aten

FEWEST_PRODUCTS, MOST_OTHER_TERMS = 3, 4


def _is_sum(node: Node) -> bool:
    return (
        node.target is aten.add.Tensor
        and not node.kwargs
        and all(isinstance(arg, Node) for arg in node.args)
    )


def _terms(total: Node) -> list[Node]:
    terms, pending = [], [total]
    while pending:
        node = pending.pop()
        if (
            _is_sum(node)
            and (node is total or len(node.users) == 1)
            and len(node.all_input_nodes) == 2
        ):
            pending += node.all_input_nodes
        else:
            terms.append(node)
    return terms


def _factors(b: Builder, term: Node, result: View) -> tuple[View, View] | None:
    """Those of a product that only the sum uses, if they are smaller than it."""
    transposed = False
    while term.target is aten.t.default and len(term.users) == 1:
        term, transposed = operand(term), not transposed
    if term.target is not aten.mm.default or len(term.users) != 1 or term in b.constant_nodes:
        return None
    x, y = (b.value(arg) for arg in term.args if isinstance(arg, Node))
    if not (
        isinstance(x, View) and isinstance(y, View) and x.dtype is result.dtype is torch.float32
    ):
        return None
    x, y = (y.permute((1, 0)), x.permute((1, 0))) if transposed else (x, y)
    thin = 0 < hint(x.numel + y.numel) <= hint(result.numel)
    return (x, y) if thin and (x.shape[0], y.shape[1]) == result.shape else None


def _stacked(b: Builder, matrices: list[View]) -> View:
    out = b.empty((sum(x.shape[0] for x in matrices), matrices[0].shape[1]), torch.float32)
    b.add(Concatenation(out, 0, matrices))
    return out


@lowers_on_cpu(aten.add.Tensor)
def add(b: Builder, *args: Argument, **kwargs: Argument) -> View:
    result, users = b.meta(), list(b.node.users)
    is_whole = result.ndim == 2 and _is_sum(b.node) and not (len(users) == 1 and _is_sum(users[0]))
    terms = [(term, _factors(b, term, result)) for term in _terms(b.node)] if is_whole else []
    pairs = [pair for _, pair in terms if pair]
    others = (
        [b.value(term) for term, pair in terms if not pair] if len(pairs) >= FEWEST_PRODUCTS else []
    )
    floats = [x for x in others if isinstance(x, View) and x.dtype is torch.float32]
    if len(pairs) < FEWEST_PRODUCTS or len(others) > MOST_OTHER_TERMS or len(floats) < len(others):
        return lower_rule(RULES["add.Tensor"], b, *args, **kwargs)
    left, right = (
        _stacked(b, [x.permute((1, 0)) for x, _ in pairs]),
        _stacked(b, [y for _, y in pairs]),
    )
    product = mm(b, left.permute((1, 0)), right)
    return b.pointwise(functools.reduce(operator.add, floats, load(product))) if floats else product
