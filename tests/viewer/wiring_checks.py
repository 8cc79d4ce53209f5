"""Checks an outline's edges and tags against the graph itself."""

from collections import defaultdict

from graphtap.graph import Value, outward
from graphtap.viewer.outline import FRAME, Flows, outline_of
from graphtap.viewer.outline.items import maker_of, value_of


def hands_back(node, value):
    return value.same is not None and not node.writes and value.first.shape == value.shape


def true_makers(graph):
    """For each reader and each of its inputs, the call that last made or wrote that tensor."""
    changers, found = defaultdict(list), {}
    for node in graph.nodes:
        for position, value in enumerate(node.inputs):
            earlier = (n for n in reversed(changers[value.first]) if not _in_other_arms(n, node))
            found[node, position] = next(earlier, value.first.node)
        for value in [*node.writes, *(v for v in node.outputs if not hands_back(node, v))]:
            changers[value.first].append(node)
    return found


def _in_other_arms(a, b):
    return any(_arms(b).get(branch, arm) != arm for branch, arm in _arms(a).items())


def _arms(node):
    """The arm that it is in, for each branch around it."""
    scopes = [scope for scope in outward(node.scope) if getattr(scope, "look", "") == "region"]
    arms = {scope.parent: scope.headline for scope in scopes}
    if getattr(node, "headline", "") in ("then", "else"):  # it stands for an empty arm
        arms[node.scope] = node.headline
    return arms


def check_wiring(graph):
    """Every reader is joined to its true maker, by edges or by a tag. Returns how many are."""
    flows = Flows(graph)
    root = outline_of(flows)
    inside = {item: {each.node for each in item.walk()} for item in root.walk()}
    in_calls = {each for item in root.walk() if item.node for each in item.walk()}
    for group in root.walk():
        if group not in in_calls and group.look != "repeat":
            _check_children(group, inside)
        if group.scope and any(not hands_back(n, v) for n in inside[group] if n for v in n.outputs):
            passed_on = [
                flow
                for flow in group.gives
                if maker_of(flows.makers.origin(flow)) not in inside[group]
            ]
            assert not passed_on, f"{group.name} seems to make {passed_on}"
    joined, calls = 0, {item.node: item for item in root.walk() if item.look != "aten"}
    for (reader, position), maker in true_makers(flows.graph).items():
        if reader in calls and _deserves_an_edge(flows, reader, reader.inputs[position], maker):
            assert maker in _sources(calls[reader], reader.inputs[position], calls), (reader, maker)
            joined += 1
    return joined


def _check_children(group, inside):
    for index, child in enumerate(group.children):
        arriving = {f: e.source for e in group.edges if e.target == index for f in e.flows}
        for flow in child.needs:
            if flow not in arriving:
                assert flow in child.tagged and child.tags[-1].startswith("reads "), (child, flow)
            elif arriving[flow] == FRAME:
                assert maker_of(flow) not in inside[group]
            elif (source := group.children[arriving[flow]]).look == "input":
                assert flow in source.gives
            else:
                assert maker_of(flow) in inside[source]


def _deserves_an_edge(flows, reader, value, maker):
    """Parameters and what forward saved are not drawn. State has a box of its own."""
    if reader.phase == "backward" and maker.phase != "backward":
        return False
    if value.first in flows.held:
        is_same_step = flows.graph.nodes.index(maker) > _start_of_phase(flows.graph, reader)
        return reader.phase == "optimizer" and bool(maker.writes) and is_same_step
    return flows.is_drawn(value) and not flows.states.get(reader)


def _start_of_phase(graph, node):
    position = graph.nodes.index(node)
    while position and graph.nodes[position].phase == node.phase:
        position -= 1
    return position


def _sources(item, value, calls):
    """The calls that a box hangs on for this tensor, through any that only hand it back."""
    for flow in item.needs:
        tensors = [flow] if isinstance(flow, Value) else flow.writes
        if any(tensor.root is value.root for tensor in tensors):
            yield (maker := maker_of(flow))
            if isinstance(flow, Value) and hands_back(maker, value_of(flow)) and maker in calls:
                yield from _sources(calls[maker], value, calls)
