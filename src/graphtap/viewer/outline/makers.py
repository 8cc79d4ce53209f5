"""Finds the call that a tensor came from.

Some calls hand back the very tensor that they were given, as `x.float()` and dropout in eval mode
do. The graph then names that call as the source for every later reader, even one that never saw
its result.
"""

from collections.abc import Sequence

from graphtap.graph import Graph, Node, Scope, Value, outward
from graphtap.viewer.outline import variables
from graphtap.viewer.outline.items import Flow, maker_of


class Makers:
    """It must be asked about the graph's nodes in order."""

    def __init__(self, graph: Graph) -> None:
        # For each value that was handed back: its source, then any writes to its memory.
        self._given: dict[Flow, Sequence[Flow]] = {}
        self._origins: dict[Flow, Flow] = {}
        self._next_calls: dict[Flow, Scope | Node] = {}
        self._latest: dict[Value, Flow] = {}  # by the first value of a tensor that was written
        self._last_calls: dict[Scope, Node] = {}
        self._computing: set[Scope] = set()  # the scopes that do more than hand tensors back
        for node in reversed(graph.nodes):
            if node.target is not None and node.phase == "forward":
                self._note_scopes(node)

    def origin(self, flow: Flow) -> Flow:
        """The same tensor, as it was made or last written."""
        return self._origins.get(flow, flow)

    def reads(self, node: Node, inputs: list[Value]) -> list[Flow]:
        """A source for each input, and then the other writes that the node follows."""
        writers = {value: writer for writer in node.after for value in writer.writes}
        sources: list[Flow] = []
        others: list[Flow] = [*node.after]
        for value in inputs:
            source: Flow = writers.get(value, value)
            while source in self._given and not self._reaches(source, node):
                source, *earlier = self._given[source]
                others += earlier
            sources.append(source)
        others = [flow for flow in dict.fromkeys(others) if flow not in sources] if others else []
        for value in node.writes:
            self._latest[value.first] = node
        for value in node.outputs:
            if _is_handed_back(value, node):
                same = (s for s, given in zip(sources, inputs) if given.first is value.first)
                source = next(same, self._latest.get(value.first, value.first))
                self._given[value], self._origins[value] = (source, *others), self.origin(source)
            elif value.same:
                self._latest[value.first] = value
        return sources + others

    def _note_scopes(self, node: Node) -> None:
        computes = bool(node.writes) or not all(_is_handed_back(v, node) for v in node.outputs)
        for scope in outward(node.scope):
            if scope in self._computing:
                break
            self._last_calls.setdefault(scope, node)
            if computes:
                self._computing.add(scope)

    def _reaches(self, handed_back: Flow, reader: Node) -> bool:
        """Whether to draw the tensor as going through the call that handed it back."""
        call, maker = maker_of(handed_back), maker_of(self.origin(handed_back))
        is_output = reader.kind == "output"
        if call.phase != reader.phase and not is_output:
            return False
        around_reader = [*outward(reader.scope)]
        left = [s for s in outward(call.scope) if s not in around_reader and s in self._computing]
        # A group that only passes a tensor on would seem to have made it.
        around_maker = [*outward(maker.scope)] if maker.target is not None else []
        if left and left[0] not in around_maker:
            return False
        if (left and self._last_calls[left[0]] is call) or variables.replaces_its_input(call):
            return True
        # Otherwise its result goes to the next call, of torch or of a module, that takes it.
        around_call = [*outward(call.scope)]
        entered = [scope for scope in around_reader if scope not in around_call]
        next_call = entered[-1] if entered else reader
        return self._next_calls.setdefault(handed_back, next_call) is next_call


def _is_handed_back(value: Value, node: Node) -> bool:
    if value.same is None or any(written.root is value.root for written in node.writes):
        return False
    # `unsqueeze_` writes no memory, but what it returns is not what it was given.
    return all(given.shape == value.shape for given in node.inputs if given.first is value.same)
