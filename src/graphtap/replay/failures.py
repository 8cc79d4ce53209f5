"""Which calls can fail in a replay, though they succeeded when they were recorded.

What is written after the last of them needs no saving for an undo.
"""

from __future__ import annotations

import operator
from collections.abc import Container

import torch

from graphtap.graph import Node, Value, Varies
from graphtap.lowering.calls import is_about_numbers, ops_of
from graphtap.lowering.failures import op_can_raise

_SAFE_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.neg)
_READ_NUMBER = torch.ops.aten._local_scalar_dense.default


def can_fail(node: Node, fitting: Container[Value] = ()) -> bool:
    """Other than for lack of memory. The numbers in `fitting` overflow no floating-point dtype.

    If in doubt, it can.
    """
    if node.kind != "op" or node.marks & {"failed", "irreversible", "escape"}:
        return True
    tensors = [value for value in node.inputs if value.is_tensor]
    if not tensors and is_about_numbers(node):
        return not _is_safe_arithmetic(node)
    # An optimizer's tensors have the shapes of its parameters, whatever they were computed from.
    if node.phase != "optimizer" and any(map(_has_open_size, tensors)):
        return True
    are_floats = [bool(value.dtype and value.dtype.is_floating_point) for value in tensors]
    numbers = [value for value in node.inputs if not value.is_tensor]
    if numbers and not (all(are_floats) and all(number in fitting for number in numbers)):
        return True
    if "opaque" in node.marks:
        return node.target is not torch.Tensor.item
    return any(map(_op_can_fail, ops_of(node)))


def _is_safe_arithmetic(node: Node) -> bool:
    if node.target is operator.truediv:
        return not isinstance(node.args[1], Value)
    return node.target in _SAFE_ARITHMETIC


def _has_open_size(value: Value) -> bool:
    return value.varies is Varies.FREELY or bool(value.varies and value.shape)


def _op_can_fail(op: Node) -> bool:
    if op.kind == "constant" or op.target is _READ_NUMBER:
        return False
    return op_can_raise(op.target, [value.dtype for value in op.inputs if value.dtype])
