"""What the schemas and tags of ATen's ops say about a graph's nodes."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch._ops import OperatorBase, OpOverload
from torch.fx import Node

aten = torch.ops.aten

UNDECLARED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}
# These update their running statistics without saying so.
BATCH_NORMS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default}
# Tagged as random, but they draw nothing without dropout: the position of that argument.
DROPOUT_ARGUMENT: dict[Any, int] = {aten._scaled_dot_product_flash_attention_for_cpu.default: 3}


@functools.cache
def _returns_view(target: Any) -> bool:
    if not isinstance(target, OpOverload):
        return False
    aliases = [result.alias_info for result in target._schema.returns]
    return target in UNDECLARED_VIEWS or any(alias is not None and not alias.is_write for alias in aliases)


@functools.cache
def _is_pure(target: Any) -> bool:
    return (
        isinstance(target, OpOverload)
        and target.namespace in ("aten", "prims")
        and torch.Tag.nondeterministic_seeded not in target.tags
        and bool(target._schema.returns)
        and "assert" not in target.__name__
    )


def operand(node: Node) -> Node:
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def makes_view(node: Node) -> bool:
    return _returns_view(node.target)


def is_view(node: Node) -> bool:
    """Whether its result shares memory with its first argument."""
    return is_view(operand(node)) if node.target is operator.getitem else makes_view(node)


def is_write_back(node: Node) -> bool:
    return node.target is aten.copy_.default and operand(node).op == "placeholder"


def root(node: Node) -> Node:
    """The node that owns its memory."""
    while is_view(node) or is_write_back(node):
        node = operand(node)
    return node


def is_pure(node: Node) -> bool:
    """Whether it may be dropped, repeated, merged with its like, or run ahead of time."""
    position = DROPOUT_ARGUMENT.get(node.target)
    if position is not None:
        return not (node.args[position] if len(node.args) > position else node.kwargs.get("dropout_p"))
    return _is_pure(node.target)


def mutates(node: Node) -> bool:
    if node.target in BATCH_NORMS:
        return bool(node.args[5]) and node.args[3] is not None
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def needs_grad_mode(node: Node) -> bool:
    """oneDNN's LSTM returns the workspace that its gradient needs only when gradients are on."""
    return node.target is aten.mkldnn_rnn_layer.default and any(user.args[1] == 3 and user.users for user in node.users)


def sees_storage(node: Node) -> bool:
    """Whether its result depends on where its first argument lies in its storage."""
    return isinstance(node.target, OpOverload) and node.target.__name__.startswith(("as_strided", "sym_storage"))


def has_effect(node: Node) -> bool:
    """Whether running it twice could show, as with a random or a custom op."""
    return isinstance(node.target, OperatorBase) and not is_pure(node) and "assert" not in str(node.target)


def is_functional(graph: torch.fx.Graph) -> bool:
    """Whether it changes no tensor, except by write-backs after which it only makes views."""
    writing = False
    for node in (node for node in graph.nodes if node.op == "call_function"):
        if is_write_back(node):
            writing = True
        elif mutates(node) or (writing and not is_view(node)):
            return False
    return True
