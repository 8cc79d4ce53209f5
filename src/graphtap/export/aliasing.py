"""Which values of a graph with regions may share memory, whichever path is taken."""

from __future__ import annotations

from collections.abc import Iterable

from graphtap.errors import ExportError
from graphtap.graph import Graph, Node, Value
from graphtap.graph.ir import all_nodes


class Aliasing:
    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Value, Value] = {}
        for node in all_nodes(graph.nodes):
            for region in node.regions:
                results = region.results[node.kind == "loop" :]
                self._unite(node.outputs, results)
                self._unite(region.parameters, results)
            if node.kind == "loop":
                self._unite(node.outputs, node.args[1])
        self._outside = [node.result for node in graph.nodes[:-1] if node.target is None]

    def _unite(self, values: Iterable[Value], others: Iterable[object]) -> None:
        for value, other in zip(values, others):
            if type(other) is Value and (ours := self._find(value)) is not self._find(other):
                self._parents[ours] = self._find(other)

    def _find(self, value: Value) -> Value:
        value = value.root
        while value in self._parents:
            value = self._parents[value]
        return value

    def require_only_name(self, writer: Node, written: Value, live: Iterable[Value]) -> None:
        """A file has a copy for each value that crosses a branch, so a write changes only one."""
        memory = self._find(written)
        others = (value for value in (*live, *self._outside) if value is not written)
        is_dense = written.strides is not None and sorted(written.strides)[::-1] == [
            *written.strides
        ]
        if not is_dense or any(self._find(value) is memory for value in others if value.is_tensor):
            cause = "this changes a tensor in place, and a view of it is kept across a branch"
            raise ExportError(cause, place=writer.source, remedy="Change a clone instead.")
