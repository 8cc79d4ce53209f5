"""The rules that every graph obeys."""

from collections.abc import Iterable, Iterator
from itertools import chain

from graphtap.errors import GraphtapError
from graphtap.graph.ir import Graph, Node, Region, Value
from graphtap.graph.trees import leaves

_LEAVES = ("input", "parameter", "constant")
_FORMS = {"cond": (2, 2), "loop": (1, 3)}  # how many regions, and how many arguments


def verify(graph: Graph) -> None:
    _verify(graph.nodes, set(), set(), set(), output=graph.nodes[-1] if graph.nodes else None)


def _verify(
    nodes: list[Node], names: set[str], earlier: set[Node], defined: set[Value], output: Node | None
) -> None:
    for node in nodes:
        faults = _faults(node, names, earlier, defined, last=node is output)
        _refuse(node, chain(faults, _form_faults(node)))
        names.add(node.name)
        for region in node.regions:
            visible = _with_aliases({*leaves(node.args[-1], Value), *region.parameters})
            _verify(region.nodes, names, set(earlier), visible, None)
            _refuse(node, _region_faults(node, region, visible))
        earlier.add(node)


def _refuse(node: Node, faults: Iterable[str]) -> None:
    for fault in faults:
        raise GraphtapError(f"malformed graph: {fault}", place=f"node {node.name!r}")


def _with_aliases(values: set[Value]) -> set[Value]:
    return values | {alias for value in values for alias in (value.base, value.same) if alias}


def _form_faults(node: Node) -> Iterator[str]:
    regions, arguments = _FORMS.get(node.kind, (0, len(node.args)))
    if (len(node.regions), len(node.args)) != (regions, arguments):
        yield f"a node of kind {node.kind} has {regions} regions and {arguments} arguments"
    elif regions and not all(type(part) is tuple for part in (*node.args[1:], node.result)):
        yield "its result, and its arguments after the first, are not tuples"
    elif node.kind == "loop" and len(node.args[1]) != len(node.outputs):
        yield "it has not one initial value for each output"


def _region_faults(owner: Node, region: Region, visible: set[Value]) -> Iterator[str]:
    is_loop, count = owner.kind == "loop", len(owner.outputs)
    if (len(region.parameters), len(region.results)) != (count * is_loop, count + is_loop):
        yield "the parameters or results of a region do not match its outputs"
    if any(value.node is not owner for value in region.parameters):
        yield "a parameter belongs to another node"
    if not visible.issuperset([*leaves(region.results, Value), *region.shapes]):
        yield "a region refers to a value that it neither makes nor captures"
    if any(node.kind in _LEAVES for node in region.nodes):
        yield "a region holds an input, a parameter or a constant"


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
    if any(inner.regions or inner.kind in _FORMS for inner in node.walk()):
        yield "a cond or a loop is among its inner nodes"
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
