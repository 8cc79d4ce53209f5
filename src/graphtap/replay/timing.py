"""What a replay has to keep, so that the time between two reads of a clock spans the same work."""

from __future__ import annotations

from graphtap.graph import Node, Value
from graphtap.graph.ir import values_made, values_used
from graphtap.monitor import Recording
from graphtap.monitor.state.steps import values_in


def used_clock_reads(recording: Recording) -> set[Node]:
    """Those that reach a check, a tensor, an effect or the result. No call moves across one."""
    if not recording.clock_reads:
        return set()
    needed = set(values_in([recording.result, *(effect.step for effect in recording.effects)]))
    for node in reversed(recording.graph.nodes):
        values = (*values_made(node), *node.writes)
        if node.kind != "op" or any(value.is_tensor or value in needed for value in values):
            needed.update(values_used(node))
    return {node for node in recording.clock_reads if not needed.isdisjoint(node.outputs)}


def timed_results(recording: Recording) -> list[Value]:
    """The tensors that are computed between such reads and then dropped, as a benchmark's are."""
    nodes, clocks = recording.graph.nodes, used_clock_reads(recording)
    places = [index for index, node in enumerate(nodes) if node in clocks]
    if len(places) < 2:
        return []
    used = {value.first for node in nodes for value in values_used(node)}
    timed = (node for node in nodes[places[0] : places[-1]] if node.target is not None)
    return [
        value
        for node in timed
        for value in node.outputs
        if value.is_tensor and value.first not in used
    ]
