"""The rules that every graph obeys."""

from collections.abc import Iterable, Iterator

from graphtap.errors import GraphtapError
from graphtap.graph.ir import Graph, Node, Value
from graphtap.graph.trees import leaves

_LEAVES = ("input", "parameter", "constant")


def verify(graph: Graph) -> None:
    names: set[str] = set()
    earlier: set[Node] = set()
    defined: set[Value] = set()
    for node in graph.nodes:
        for fault in _faults(node, names, earlier, defined, last=node is graph.nodes[-1]):
            raise GraphtapError(f"malformed graph: {fault}", place=f"node {node.name!r}")
        names.add(node.name)
        earlier.add(node)


def _faults(
    node: Node, names: set[str], earlier: set[Node], defined: set[Value], last: bool
) -> Iterator[str]:
    if node.name in names:
        yield "its name is taken"
    if node.kind == "output" and not last:
        yield "the output is not the last node"
    if node.kind in _LEAVES and (len(node.outputs) != 1 or node.args or node.target is not None):
        yield f"a node of kind {node.kind} has one output, and no target or arguments"
    if node.kind not in (*_LEAVES, "output") and node.target is None:
        yield "it has no target"
    if not earlier.issuperset(node.after) or (node.forward and node.forward not in earlier):
        yield "it refers to a node that does not come before it"
    if any(value.node is not node for value in node.outputs):
        yield "an output belongs to another node"
    yield from _dataflow_faults([node], defined)


def _dataflow_faults(nodes: Iterable[Node], defined: set[Value]) -> Iterator[str]:
    for node in nodes:
        if not defined.issuperset([*node.inputs, *node.writes]):
            yield f"{node.name} uses a value before it is made"
        if not defined.isdisjoint(node.outputs):
            yield f"{node.name} makes a value that exists already"
        if list(node.outputs) != leaves(node.result, Value):
            yield f"the outputs of {node.name} are not the values in its result"
        yield from _dataflow_faults(node.inner, defined)
        defined.update(node.outputs)
        if any(
            alias and alias not in defined
            for value in node.outputs
            for alias in (value.base, value.same)
        ):
            yield f"{node.name} aliases a value that does not exist yet"
