"""Finds where backward computes part of forward again, as activation checkpointing does.

A replay begins a new stage there. No backend can then merge the two computations, and no schedule
can move work from one layer's backward to another's. Either would undo the saving of memory.
"""

from __future__ import annotations

from collections.abc import Iterable

from graphtap.graph import Node
from graphtap.graph.interpreter import is_bare_op


def recomputation_starts(nodes: Iterable[Node]) -> set[Node]:
    """The first call that each step of backward makes from Python with gradients on."""
    starts: dict[Node, Node] = {}
    for node in nodes:
        is_call = node.target is not None and not is_bare_op(node)
        if is_call and node.phase == "backward" and node.mode.grad and node.forward:
            starts.setdefault(node.forward, node)
    return set(starts.values())
