"""Cuts a stage where it would be given both a tensor that it writes and a view of that tensor.

A backend takes its inputs to be apart. Yet backward reads views of the weights, which an earlier
stage may have made, and the optimizer then writes the weights.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphtap.graph import Node, Value
from graphtap.graph.ir import values_made, values_used


def cut_before_aliased_writes(nodes: list[Node]) -> Iterator[list[Node]]:
    while cut := _end_of_views(nodes):
        yield nodes[:cut]
        nodes = nodes[cut:]
    yield nodes


def _end_of_views(nodes: list[Node]) -> int:
    """Just after the last read of such a view that comes before the first such write. Or 0."""
    if not any(node.writes for node in nodes):
        return 0
    made = {value for node in nodes for value in values_made(node)}
    given: dict[Value, set[Value]] = {}  # by their memory
    for node in nodes:
        for value in values_used(node):
            if value.first not in made:
                given.setdefault(value.root, set()).add(value.first)
    written = {value.root for node in nodes for value in node.writes}
    clashing = {memory for memory in written if len(given.get(memory, ())) > 1}
    views = {value for memory in clashing for value in given[memory] if value.base}
    end = 0
    for index, node in enumerate(nodes if views else ()):
        if any(value.root in clashing for value in node.writes):
            break
        if any(value.first in views for value in values_used(node)):
            end = index + 1
    return end
