"""The edges inside each group. An edge enters a group through a port, and goes on from there."""

from collections import Counter
from collections.abc import Iterable, Sequence

from graphtap.analysis import units
from graphtap.graph import Node, Value
from graphtap.viewer.outline import headlines
from graphtap.viewer.outline.items import FRAME, WRITES, Edge, Flow, Item, State, value_of

Ports = Sequence[Sequence[Flow]]

_THICKEST = 8  # tensors in an edge that is still followed into a group
_MOST_READERS = 5  # of one tensor; more get a tag in place of an edge


def place_states(root: Item) -> None:
    """Each state is one box, beside the items that use it. Inside those, tags say who does."""
    for state in list(root.states):
        home = root
        while len(
            users := [c for c in home.children if state in c.states]
        ) == 1 and _can_hold_state(users[0]):
            home = users[0]
        fields = headlines.shorten(", ".join(state.fields), 48) or units.plural(
            len(state.members), "tensor"
        )
        box = Item(
            "state",
            state.name,
            fields,
            states={state: 0},
            weights=frozenset(state.members.values()),
        )
        home.children.append(box)
        for user in users:
            for child in user.children:
                _tag(child, state)


def _can_hold_state(item: Item) -> bool:
    return item.look in ("call", "part") and bool(item.weights)


def _tag(item: Item, state: State) -> None:
    if state in item.states:
        item.tags.append(f"{'writes' if item.states[state] & WRITES else 'reads'} {state.name}")
        for child in item.children:
            _tag(child, state)


def wire(group: Item, ways_in: Ports = (), ways_out: Ports = ()) -> None:
    if group.look == "repeat":
        made = {flow for instance in group.children for flow in instance.gives}
        for instance in group.children:
            carried_in = [flow for flow in instance.needs if flow in made]
            carried_out = [flow for flow, last in instance.gives.items() if last <= group.end]
            wire(
                instance,
                _lend(ways_in, instance.needs, carried_in),
                _lend(ways_out, instance.gives, carried_out),
            )
        return
    ins: list[list[Sequence[Flow]]] = [[] for _ in group.children]
    outs: list[list[Sequence[Flow]]] = [[] for _ in group.children]
    for (source, source_port, target, target_port), carried in _links(
        group, ways_in, ways_out
    ).items():
        flows = tuple(carried)
        if source != FRAME:
            source_port = _port(outs[source], flows)
        if target != FRAME:
            target_port = _port(ins[target], flows, group.children[target])
        group.edges.append(Edge(source, source_port, target, target_port, flows))
    _label(group)
    group.edges += _state_edges(group)
    for child, child_ins, child_outs in zip(group.children, ins, outs):
        if child.children:
            wire(child, child_ins, child_outs)


def _links(
    group: Item, ways_in: Ports, ways_out: Ports
) -> dict[tuple[int, int, int, int], list[Flow]]:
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
            if flow in drawn and readers[flow] > _MOST_READERS and child.look != "output":
                tag = f"reads {_short_name(flow)}"
                child.tags += [tag] if tag not in child.tags and len(child.tags) < 3 else []
            elif flow in makers:
                links.setdefault((*makers[flow], index, 0), []).append(flow)
                drawn.add(flow)
        makers.update(dict.fromkeys(child.gives, (index, 0)))
        if group.node and child.node and child.node.writes:
            makers[group.node] = index, 0
    for port, flows in enumerate(ways_out):
        for flow in flows:
            if flow in makers and makers[flow][0] != FRAME:
                links.setdefault((*makers[flow], FRAME, port), []).append(flow)
    return links


def _short_name(flow: Flow) -> str:
    return headlines.shorten(
        (flow.node if isinstance(flow, Value) else flow).name.rpartition(".")[2], 20
    )


def _port(ports: list[Sequence[Flow]], flows: tuple[Flow, ...], reader: Item | None = None) -> int:
    # A loop takes a slice each time.
    shares = len(reader.children) if reader and reader.look == "repeat" else 1
    if len(flows) > max(_THICKEST, shares) or all(
        isinstance(flow, Value) and flow.label.endswith(".grad") for flow in flows
    ):
        return FRAME
    if flows not in ports:
        ports.append(flows)
    return ports.index(flows)


def _lend(ports: Ports, own: Iterable[Flow], carried: list[Flow]) -> Ports:
    """What one instance hands to the next uses the port that only the first or last needs."""
    used = set(own)
    lent = [[flow for flow in flows if flow in used] for flows in ports]
    free = [port for port, flows in enumerate(lent) if not flows]
    for flow in carried[:_THICKEST]:
        alike = [port for port in free if _kind(flow) in map(_kind, ports[port])]
        if alike:
            lent[min(alike, key=lambda port: len(lent[port]))].append(flow)
    return lent


def _kind(flow: Flow) -> object:
    value = value_of(flow)
    return value and (value.dtype, len(value.shape))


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
