"""Constant folding: a node that depends on no input, or on frozen ones alone, becomes a recipe."""

from __future__ import annotations

import operator

from torch.fx import Graph, Node

from graphtap.compiler.frontend import schemas
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.eager import eager_arguments, function_of
from graphtap.compiler.ir.sizes import Polynomial
from graphtap.compiler.ir.values import Object, Recipe, View
from graphtap.graph.trees import all_leaves


def propagate_constants(graph: Graph, constants: set[Node]) -> None:
    """Adds the nodes that depend only on those already in the set."""
    for node in graph.nodes:
        is_foldable = (
            node.op == "get_attr" or node.target is operator.getitem or schemas.is_pure(node)
        )
        if is_foldable and constants.issuperset(node.all_input_nodes):
            constants.add(node)


def is_foldable(b: Builder, arguments: object, results: object) -> bool:
    varies = any(isinstance(x, Polynomial | Object) for x in all_leaves(arguments))
    return not varies and b.can_fold(arguments, results)


def fold(b: Builder, node: Node, results: object) -> bool:
    """Makes the results constants, unless giving the arguments eager's strides took a kernel."""
    args, kwargs = eager_arguments(b, node)
    if not b.can_fold((args, kwargs), ()):
        return False
    recipe = Recipe(function_of(node), args, kwargs)
    is_frozen = recipe.is_frozen
    for index, view in enumerate(all_leaves(results)):
        if isinstance(view, View):
            view.buffer.recipe = (
                recipe if view is results else Recipe(operator.getitem, (recipe, index))
            )
            view.buffer.frozen = is_frozen
    return True
