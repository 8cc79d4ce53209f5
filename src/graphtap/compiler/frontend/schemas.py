"""What the schemas and tags of ATen's ops say about a graph's nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
from torch._ops import OperatorBase, OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from graphtap.graph import op_facts
from graphtap.graph.trees import map_tree

aten = torch.ops.aten


def operand(node: Node) -> Node:
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def map_nodes(function: Callable[[Node], object], tree: Argument) -> object:
    """The tree with `function` applied to each node in it."""
    return map_tree(lambda leaf: function(leaf) if isinstance(leaf, Node) else leaf, tree)


def arguments(
    node: Node, function: Callable[[Node], object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """The node's args and kwargs, with `function` applied to each node in them."""
    args = tuple(map_nodes(function, arg) for arg in node.args)
    return args, {name: map_nodes(function, arg) for name, arg in node.kwargs.items()}


def output_nodes(module: GraphModule) -> list[Argument]:
    outputs = module.graph.output_node().args[0]
    assert isinstance(outputs, Sequence)
    return list(outputs)


def attribute(module: GraphModule, node: Node) -> object:
    """What a `get_attr` node stands for."""
    return operator.attrgetter(str(node.target))(module)


def makes_view(node: Node) -> bool:
    return op_facts.facts_of(node.target).is_view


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
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    is_check = not op._schema.returns or "assert" in op.__name__
    return not is_check and not op_facts.draws(op, node.args, node.kwargs)


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(
        op_facts.written(node.target, node.args, node.kwargs)
    )


def needs_grad_mode(node: Node) -> bool:
    """oneDNN's LSTM returns the workspace that its gradient needs only when gradients are on."""
    return node.target is aten.mkldnn_rnn_layer.default and any(
        user.args[1] == 3 and user.users for user in node.users
    )


def sees_storage(node: Node) -> bool:
    """Whether its result depends on where its first argument lies in its storage."""
    return isinstance(node.target, OpOverload) and node.target.__name__.startswith(
        ("as_strided", "sym_storage")
    )


def has_effect(node: Node) -> bool:
    """Whether running it twice could show, as with a random or a custom op."""
    return (
        isinstance(node.target, OperatorBase)
        and not is_pure(node)
        and "assert" not in str(node.target)
    )


def is_functional(graph: torch.fx.Graph) -> bool:
    """Whether it changes no tensor, except by write-backs after which it only makes views."""
    writing = False
    for node in (node for node in graph.nodes if node.op == "call_function"):
        if is_write_back(node):
            writing = True
        elif mutates(node) or (writing and not is_view(node)):
            return False
    return True
