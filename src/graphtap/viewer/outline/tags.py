"""What stands in for an edge: a box for each state, and tags that say what an item reads."""

from graphtap.analysis import units
from graphtap.viewer.outline import headlines, variables
from graphtap.viewer.outline.flows import Flows
from graphtap.viewer.outline.items import WRITES, Item, State, maker_of, value_of


def place_states(root: Item, flows: Flows) -> None:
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
        home.children.append(Item("state", state.name, fields, states={state: 0}))
        for user in users:
            for child in user.children:
                _tag(child, state, flows)


def _can_hold_state(item: Item) -> bool:
    return item.look in ("call", "part") and bool(item.weights)


def _tag(item: Item, state: State, flows: Flows) -> None:
    if state not in item.states:
        return
    writes, members = item.states[state] & WRITES, set()
    if node := item.node:
        used = (*node.writes, *node.outputs) if writes else node.inputs
        members = {flows.name_of(v) for v in used if flows.held.get(v.first) is state}
    name = headlines.last_words(members.pop()) if len(members) == 1 else ""
    item.tags.append(f"{'writes' if writes else 'reads'} {name or state.name}")
    for child in item.children:
        _tag(child, state, flows)


def reading_tag(item: Item, flows: Flows) -> str:
    """For the tensors that reach it by no edge. They have the names that its own code uses."""
    first, *others = item.tagged
    maker, reader = maker_of(first), item.first_reader(first)
    name = flows.name_of(first) or flows.name_of(flows.makers.origin(first))
    if others and name.endswith(".grad"):
        return f"reads {headlines.of_values(filter(None, map(value_of, item.tagged)))}"
    if reader and first in (reads := flows.reads.get(reader, [])):
        name = variables.of_operand(reader, reads.index(first)) or name
    if not name:
        name = "gradient" if maker.phase == "backward" else maker.name
    more = f" +{len(others)}" if others else ""
    return f"reads {headlines.shorten(name.rpartition('.')[2], 20)}{more}"
