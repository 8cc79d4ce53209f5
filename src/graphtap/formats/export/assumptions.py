"""What a file takes for granted that the program does not, and what cannot be taken for granted at all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from graphtap.errors import ExportError
from graphtap.formats.export import extensions
from graphtap.formats.export.dimensions import Dimensions
from graphtap.formats.export.format import Format
from graphtap.formats.export.hooks import hook_of
from graphtap.formats.export.interface import Interface
from graphtap.formats.export.tracing import Tracer
from graphtap.graph import Graph, Node, Value, Varies
from graphtap.graph.ir import values_made
from graphtap.graph.signatures import full_name


def _inlined_calls(nodes: Iterable[Node], format: Format) -> Iterator[Node]:
    """The calls that reach the file as they were recorded."""
    for node in nodes:
        if not hook_of(node, format.name):
            yield node
            yield from _inlined_calls(node.inner if node.kind == "function" else (), format)


def of_graph(interface: Interface, format: Format) -> list[str]:
    """Raises if the file would be wrong for nearly every input."""
    calls = list(_inlined_calls(interface.graph.nodes, format))
    _refuse_escapes(calls)
    found = list(extensions.probe(interface, [node for node in calls if node.kind == "extension"], format))
    from_data = _from_data(calls)
    for node in calls:
        if node.kind == "check" and node.args[0] in from_data:
            then = "whatever the inputs hold" if format.is_pure else "and raises where the program would take another"
            found.append(f"{node.source}: a value was {node.args[1]!r:.60} here. The file takes that path, {then}")
        elif "escape" in node.marks:
            found.append(f"{node.source}: what is done to a tensor's memory after {node.name} is not in the file")
        elif node.kind == "input" and not node.outputs[0].is_tensor:
            found.append(f"{node.name} is {node.outputs[0].sample!r:.60}, as in the example")
    if format.is_pure:
        state = [value.name for value in interface.written if value.node.kind != "input"]
        if state:
            listed = ", ".join(state[:5]) + (f" and {len(state) - 5} more" if len(state) > 5 else "")
            found.append(f"the program changes {listed}. Each run starts from the saved values, and outputs the new")
    return list(dict.fromkeys(found))


def _from_data(calls: list[Node]) -> set[Value]:
    """Numbers that come of what tensors hold. An extension's results vary freely, but not once it is inlined."""
    found: set[Value] = set()
    for node in calls:
        is_read = any(value.is_tensor for value in node.inputs) and "opaque" in node.marks
        if is_read or _is_sized_by_data(node) or not found.isdisjoint(node.inputs):
            found.update(
                value
                for value in node.outputs
                if value.varies >= Varies.WITH_DATA and (not value.is_tensor or node.kind != "extension")
            )
    return found


def _is_sized_by_data(node: Node) -> bool:
    is_first = all(value.varies < Varies.WITH_DATA for value in node.inputs)
    return is_first and any(
        v.is_tensor and v.strides is not None and v.varies is Varies.WITH_DATA for v in node.outputs
    )


def _refuse_escapes(calls: list[Node]) -> None:
    """A tensor that comes back from numpy, after another went out, would be saved as a constant."""
    left = next((node for node in calls if "escape" in node.marks and node.inputs), None)
    used = {value for node in calls for value in node.inputs}
    for node in calls:
        is_back = not used.isdisjoint(node.outputs) and any(value.is_tensor for value in node.outputs)
        if left and "escape" in node.marks and is_back:
            cause = f"this tensor may come of what was done, unseen, after {full_name(left.target)} at {left.source}"
            remedy = "Do that work in torch, or put it in an autograd.Function and use graphtap.register_export."
            raise ExportError(cause, place=node.source, remedy=remedy)


def of_sizes(tracer: Tracer, dimensions: Dimensions) -> list[str]:
    """What the bounds of the dynamic dimensions do not tell."""
    found = []
    if not any(any(value.dims) for value in tracer.interface.inputs.values()):  # or the graph would follow it
        cause = "this size depends on data. Where Python asks for it, it is fixed"
        found += [f"{node.source}: {cause}" for node in tracer.sized_by_data]
    for node, holds in tracer.conditions:
        condition = holds.node.expr
        if condition.free_symbols <= dimensions.examples.keys() and not dimensions.is_told_by_bounds(condition):
            found.append(f"{node.source}: the file holds only where {dimensions.show(condition)}")
    for name, size in dimensions.fixed().items():
        remedy = ". An example in which it is 2 or more may leave it open" * (size == 1)
        place = f"{tracer.pinned[name].source}: " if name in tracer.pinned else ""
        found.append(f"{place}{name} is fixed at {size}, by the program or by an op that it calls{remedy}")
    return list(dict.fromkeys(found))


def random_memory(graph: Graph) -> dict[Value, Node]:
    """For the first value on each memory that depends on random numbers, a call that draws them."""
    drawn: dict[Value, Node] = {}
    for node in graph.nodes:
        sources = [drawn[root] for value in node.inputs if (root := value.root) in drawn]
        if source := node if "random" in node.marks else next(iter(sources), None):
            made = [value for value in values_made(node) if not value.base]
            drawn |= {value.root: source for value in (*node.writes, *made)}
    return drawn


def random_outputs(interface: Interface) -> dict[str, Node]:
    drawn = random_memory(interface.graph)
    return {name: drawn[root] for name, value in interface.outputs.items() if (root := value.root) in drawn}
