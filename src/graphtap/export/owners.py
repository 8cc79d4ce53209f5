"""Finds the block that each op of a traced program belongs to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import fx

from graphtap.export import naming
from graphtap.export.blocks import Block


def owners_of(graph: fx.Graph, inputs: Mapping[Block, Sequence[fx.Node]]) -> dict[fx.Node, Block]:
    """`inputs` has the placeholders of every block, in the order in which they were traced."""
    blocks = list(inputs)
    owners = {op: block for block in blocks for op in inputs[block]}
    for op in graph.nodes:
        if op.op == "call_function":
            # The assertions that torch adds have no number.
            index = op.meta.get("custom", {}).get(naming.BLOCK, 0)
            earlier = (owners[each] for each in op.all_input_nodes if each in owners)
            owners[op] = next(earlier, blocks[index])
    return owners
