"""What the graph takes for granted and the program does not.

A file checks each such thing, or is not written.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor

from graphtap.errors import ExportError
from graphtap.export import dataflow, extensions
from graphtap.export.dimensions import Dimensions
from graphtap.export.flow.paths import RULED_OUT
from graphtap.export.format import Format
from graphtap.export.hooks import hook_of
from graphtap.export.interface import Interface
from graphtap.export.naming import place_of
from graphtap.export.tracing import Tracer
from graphtap.graph import Node
from graphtap.graph.ir import all_nodes, values_made
from graphtap.graph.signatures import full_name

_TO_ARRAYS = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


def _inlined_calls(nodes: Iterable[Node], format: Format) -> Iterator[Node]:
    """The calls that reach the file as they were recorded."""
    for node in all_nodes(nodes):
        if not hook_of(node, format.name):
            yield node
            yield from _inlined_calls(node.inner if node.kind == "function" else (), format)


def of_graph(interface: Interface, format: Format) -> list[str]:
    """Raises for what no file can express or check."""
    calls = list(_inlined_calls(interface.graph.nodes, format))
    _refuse_escapes(interface, calls)
    _refuse_first_step(calls)
    found = list(
        extensions.probe(interface, [node for node in calls if node.kind == "extension"], format)
    )
    found += [
        f"{place_of(node)}: what is done to a tensor's memory after {node.name} is not in the file"
        for node in calls
        if "escape" in node.marks
    ]
    kept = format.kept(interface)
    if state := [name for name, value in interface.carried.items() if value not in kept]:
        listed = ", ".join(state[:5]) + (f" and {len(state) - 5} more" if len(state) > 5 else "")
        found.append(
            f"the program changes {listed}. Pass each in, and take its next value from the outputs"
        )
    return list(dict.fromkeys(found))


def _refuse_escapes(interface: Interface, calls: list[Node]) -> None:
    """A tensor or a number that came back from numpy would be saved as a constant."""
    remedy = (
        "Do that work in torch, or put it in an autograd.Function and use graphtap.register_export."
    )
    left = next((node for node in calls if "escape" in node.marks and node.inputs), None)
    used = {value for node in calls for value in node.inputs}
    for node in calls:
        is_back = not used.isdisjoint(node.outputs) and any(
            value.is_tensor for value in node.outputs
        )
        if left and "escape" in node.marks and is_back:
            cause = (
                "this tensor may come of what was done, unseen, after "
                f"{full_name(left.target)} at {left.source}"
            )
            raise ExportError(cause, place=node.source, remedy=remedy)
    varying = dataflow.varying_calls(interface)
    for node in calls:
        if node in varying and node.target in _TO_ARRAYS:
            cause = f"the result may depend on what is done, unseen, after {full_name(node.target)}"
            remedy += " If it is only for a log, skip it when torch.compiler.is_exporting()."
            raise ExportError(cause, place=node.source, remedy=remedy)


def _refuse_first_step(calls: list[Node]) -> None:
    for node in calls:
        for value in values_made(node) if node.phase == "optimizer" else ():
            if (
                value.label
                and not value.label.endswith(".grad")
                and value.root.node.target is not None
            ):
                cause = (
                    f"the optimizer makes {value.label} on this step, so every run "
                    "of the file would be a first step"
                )
                raise ExportError(
                    cause, place=node.source, remedy="Take one step before capturing."
                )


def of_unexplored(interface: Interface) -> list[str]:
    """The checks that stand for arms which give a result, and why those are not in the graph."""
    found = (
        f"{place_of(node)}: the other path is not in the graph, since {reason}"
        for node, reason in interface.unexplored.items()
        if node.kind == "check" and not node.args[2:] and reason != RULED_OUT
    )
    return list(dict.fromkeys(found))


def of_trace(tracer: Tracer, dimensions: Dimensions) -> list[str]:
    """What the file checks, besides the bounds of its dimensions.

    Raises if there is any and the format cannot.
    """
    requirements, pinned = tracer.remaker.requirements, tracer.remaker.pinned
    checks = [(node, f"a value was {value!r:.60} here") for node, value in requirements.on_data]
    for node, holds in requirements.on_sizes:
        condition = holds.node.expr
        if not dimensions.is_told_by_bounds(condition):
            is_named = condition.free_symbols <= dimensions.examples.keys()
            where = f"where {dimensions.show(condition)}" if is_named else "at some sizes"
            checks.append((node, f"this path is taken only {where}"))
    raised = [node for node, _ in checks if node.kind == "check" and node.args[2:]]
    checks = [(node, what) for node, what in checks if node not in raised]
    unexplored = {
        node: f". The other path is not in the file, since {reason}"
        for node, reason in tracer.interface.unexplored.items()
    }
    if checks and not tracer.format.can_fail:
        node, what = checks[0]
        cause = (
            f"{what}, and a {tracer.format.title} model cannot fail a run on "
            f"which the program takes another path{unexplored.get(node, '')}"
        )
        remedy = (
            "Compute both sides and choose with torch.where, or export to "
            "ONNX or .pt2, whose files check it."
        )
        raise ExportError(cause, place=node.source, remedy=remedy)
    found = [
        f"{place_of(node)}: {what}. The file fails where the program takes another path"
        + unexplored.get(node, "")
        for node, what in checks
        if tracer.interface.unexplored.get(node) != RULED_OUT
    ]
    found += [
        f"{place_of(node)}: the file goes on where the program raises {node.args[2]}"
        for node in raised
        if not tracer.format.can_fail
    ]
    for name, size in dimensions.fixed().items():
        remedy = ". An example in which it is 2 or more may leave it open" if size == 1 else ""
        place = f"{place_of(pinned[name])}: " if name in pinned else ""
        found.append(
            f"{place}{name} is fixed at {size}, by the program or by an op that it calls{remedy}"
        )
    return list(dict.fromkeys(found))
