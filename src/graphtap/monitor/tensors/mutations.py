"""Questions about what a recorded call changes."""

from __future__ import annotations

from graphtap.graph import Node, Value
from graphtap.graph.op_facts import facts_of


def is_outside(value: Value) -> bool:
    return value.root.node.target is None


def history_changed_by(node: Node) -> list[Value]:
    """The tensors that a call writes in a way that autograd records.

    Batch norm's statistics are not among them.
    """
    is_tracked = node.mode.grad and any(
        value.requires_grad for value in (*node.inputs, *node.outputs)
    )
    if not (node.writes and is_tracked):
        return []
    untracked = statistics_updated_by(node)
    return [value for value in node.writes if value not in untracked]


def reshapes_outside(value: Value) -> bool:
    first = value.first
    return first.node.target is None and (first.shape, first.strides) != (
        value.shape,
        value.strides,
    )


def statistics_updated_by(node: Node) -> set[Value]:
    return {
        value for op in node.walk() if facts_of(op.target).updates_statistics for value in op.writes
    }
