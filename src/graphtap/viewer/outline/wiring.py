"""The edges inside each group. An edge enters a group through a port, and goes on from there."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence

from graphtap.graph import Node, Value
from graphtap.viewer.outline import headlines
from graphtap.viewer.outline.flows import Flows
from graphtap.viewer.outline.items import FRAME, Edge, Flow, Item, maker_of, value_of
from graphtap.viewer.outline.tags import reading_tag

Ports = Sequence[Sequence[Flow]]

_THICKEST = 8  # tensors in an edge that is still followed into a group
_MOST_READERS = 5  # of one tensor; more get a tag in place of an edge


def wire(group: Item, flows: Flows, ways_in: Ports = (), ways_out: Ports = ()) -> None:
    if group.look == "repeat":
        _wire_instances(group, flows, ways_in, ways_out)
        return
    ins: list[list[Sequence[Flow]]] = [[] for _ in group.children]
    outs: list[list[Sequence[Flow]]] = [[] for _ in group.children]
    for (source, source_port, target, target_port), carried in _links(
        group, ways_in, ways_out
    ).items():
        bundle = tuple(carried)
        if source != FRAME:
            source_port = _port(outs[source], bundle)
        if target != FRAME:
            target_port = _port(ins[target], bundle, group.children[target])
        group.edges.append(Edge(source, source_port, target, target_port, bundle))
    _label(group)
    group.edges += _state_edges(group)
    for child, child_ins, child_outs in zip(group.children, ins, outs):
        if child.tagged:
            child.tags.append(reading_tag(child, flows))
        if child.children:
            wire(child, flows, child_ins, child_outs)


def _wire_instances(repeat: Item, flows: Flows, ways_in: Ports, ways_out: Ports) -> None:
    """What one instance hands to the next uses the port that only the first or last needs."""
    instances = repeat.children
    made = {flow for instance in instances for flow in instance.gives}
    readers = Counter(flow for instance in instances for flow in instance.needs if flow in made)
    first_uses = {flow: _first_use(flow, instances[0]) for port in ways_in for flow in port}
    for number, instance in enumerate(instances):
        before = instances[number - 1].gives if number else {}
        after = instances[number + 1].needs if number + 1 < len(instances) else {}
        taken = [flow for flow in instance.needs if flow in before and readers[flow] == 1]
        given = [flow for flow in instance.gives if flow in after and readers[flow] == 1]
        first_uses |= {flow: _first_use(flow, instance) for flow in taken[:_THICKEST]}
        wire(
            instance,
            flows,
            _lend(ways_in, instance.needs, taken, first_uses.get),
            _lend(ways_out, instance.gives, given, lambda flow: maker_of(flow).source),
        )


def _first_use(flow: Flow, instance: Item) -> Hashable:
    reader = instance.first_reader(flow)
    return reader and (reader.source, reader.target)


def _links(
    group: Item, ways_in: Ports, ways_out: Ports
) -> dict[tuple[int, int, int, int], list[Flow]]:
    """What each edge carries. A need that gets no edge goes in its reader's `tagged`."""
    makers = {flow: (FRAME, port) for port, flows in enumerate(ways_in) for flow in flows}
    if group.node:  # its ops read the tensor itself, whoever wrote it last
        tensors = {
            v.first: at
            for f, at in makers.items()
            for v in (f.writes if isinstance(f, Node) else [f])
        }
        makers |= {
            value: tensors[value.first] for value in group.node.inputs if value.first in tensors
        }
    readers = Counter(flow for child in group.children for flow in child.needs)
    links: dict[tuple[int, int, int, int], list[Flow]] = {}
    drawn: set[Flow] = set()
    for index, child in enumerate(group.children):
        for flow in child.needs:
            is_common = flow in drawn and readers[flow] > _MOST_READERS and child.look != "output"
            if flow in makers and not is_common:
                links.setdefault((*makers[flow], index, 0), []).append(flow)
                drawn.add(flow)
            elif flow in makers or _is_from_outside(flow, group):
                child.tagged += (flow,)
        makers.update(dict.fromkeys(child.gives, (index, 0)))
        if group.node and child.node and child.node.writes:
            makers[group.node] = index, 0
    for port, flows in enumerate(ways_out):
        for flow in flows:
            if flow in makers and makers[flow][0] != FRAME:
                links.setdefault((*makers[flow], FRAME, port), []).append(flow)
    return links


def _is_from_outside(flow: Flow, group: Item) -> bool:
    """The ops inside a call also take its parameters, which are not drawn."""
    if flow in group.needs:
        return True
    return isinstance(flow, Value) and any(
        need.first is flow.first for need in map(value_of, group.needs) if need
    )


def _port(ports: list[Sequence[Flow]], flows: tuple[Flow, ...], reader: Item | None = None) -> int:
    # A loop takes a slice each time.
    shares = len(reader.children) if reader and reader.look == "repeat" else 1
    if len(flows) > max(_THICKEST, shares) or all(map(_is_gradient, flows)):
        return FRAME
    if flows not in ports:
        ports.append(flows)
    return ports.index(flows)


def _is_gradient(flow: Flow) -> bool:
    return type(flow) is Value and flow.label.endswith(".grad")


def _lend(
    ports: Ports, own: Container[Flow], carried: list[Flow], role: Callable[[Flow], Hashable]
) -> Ports:
    """A carried tensor takes the place of one that has the same role, or else the same type."""
    lent = [[flow for flow in flows if flow in own] for flows in ports]
    absent = {flow: port for port, flows in enumerate(ports) for flow in flows if flow not in own}
    for flow in carried[:_THICKEST]:
        alike = [other for other in absent if _type(other)[:2] == _type(flow)[:2]]
        same_role = [other for other in alike if role(other) == role(flow)]
        if matches := same_role or [other for other in alike if _type(other) == _type(flow)]:
            lent[absent.pop(matches[0])].append(flow)
    return lent


def _type(flow: Flow) -> tuple[object, ...]:
    value = value_of(flow)
    return (value.dtype, len(value.shape), value.shape) if value else ()


def _label(group: Item) -> None:
    leaving: dict[int, dict[Flow, None]] = {}
    for edge in sorted(group.edges, key=lambda edge: len(edge.flows)):
        leaving.setdefault(edge.source, {}).update(dict.fromkeys(edge.flows))
    leaving.pop(FRAME, None)
    for index, flows in leaving.items():
        group.children[index].label = headlines.of_values(filter(None, map(value_of, flows)))


def _state_edges(group: Item) -> list[Edge]:
    boxes = [
        (index, state)
        for index, box in enumerate(group.children)
        if box.look == "state"
        for state in box.states
    ]
    return [
        Edge(index, FRAME, target, FRAME, access=child.states[state])
        for target, state in boxes
        for index, child in enumerate(group.children)
        if child.states.get(state)
    ]
