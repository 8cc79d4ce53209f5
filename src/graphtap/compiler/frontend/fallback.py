"""Leaves a node to ATen, or a whole graph."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from graphtap.compiler.frontend import schemas
from graphtap.compiler.frontend.aliasing import Aliasing
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.eager import (
    cloned,
    eager_arguments,
    effect_of,
    function_of,
    new_results,
)
from graphtap.compiler.ir.operations import HostCall, Procedure
from graphtap.compiler.ir.values import Object, View
from graphtap.graph.trees import leaves, map_tree
from graphtap.lowering.failures import can_raise


def call_on_host(
    b: Builder, node: Node, aliasing: Aliasing, written_inputs: Collection[int]
) -> object:
    """Adds a call of the node's own function, and returns its results."""
    args, kwargs = eager_arguments(b, node)
    if schemas.sees_storage(node):
        args = (aliasing.real(schemas.operand(node)), *args[1:])
    results = new_results(b, node)
    is_pure = schemas.is_pure(node)
    is_number = isinstance(results, Object) and results.kind is not object
    call = HostCall(
        function_of(node),
        args,
        kwargs,
        result=map_tree(lambda x: x.buffer if isinstance(x, View) else x, results),
        can_fail=not is_pure or (can_raise(node) and not isinstance(results, Object)),
        is_scalar=is_number and (is_pure or not isinstance(node.target, OpOverload)),
        effect=effect_of(node),
    )
    b.add(call)
    if call.is_scalar or not schemas.is_view(node):
        return results
    for view in leaves(results, View):
        view.buffer.borrowed = True
    # Nothing records that the result is a part of an input, so it is copied before that changes.
    if any(place.input in written_inputs for place in call.reads):
        return map_tree(lambda value: cloned(b, value, "copy"), results)
    return results


def translate_plainly(module: GraphModule) -> Procedure:
    """The graph as it stands: a call for each node."""
    values: dict[Node, object] = {}
    inputs: list[Object] = []
    calls: list[HostCall] = []
    outputs = schemas.output_nodes(module)
    returned = {schemas.root(node) for node in outputs if isinstance(node, Node)}
    for node in module.graph.nodes:
        values[node] = result = Object(node.name)
        if node.op == "placeholder":
            result.input = len(inputs)
            inputs.append(result)
        elif node.op == "get_attr" and node not in returned:
            values[node] = schemas.attribute(module, node)
        elif node.op == "get_attr":
            calls.append(HostCall(torch.clone, (schemas.attribute(module, node),), result=result))
        elif node.op != "output":
            args, kwargs = schemas.arguments(node, values.__getitem__)
            is_view, effect = schemas.makes_view(node), effect_of(node)
            calls.append(
                HostCall(function_of(node), args, kwargs, result, is_view=is_view, effect=effect)
            )
    return Procedure(inputs, {}, calls, [schemas.map_nodes(values.__getitem__, x) for x in outputs])
