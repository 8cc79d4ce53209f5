"""The page's data for the overlays that need more than the graph: time, NaNs and differences."""

from collections.abc import Iterator
from functools import cached_property

from graphtap.analysis import nans
from graphtap.analysis.diff import Diff
from graphtap.analysis.profile import Profile
from graphtap.errors import GraphtapError
from graphtap.graph import Graph, Node, Value
from graphtap.graph.printer import printable
from graphtap.viewer.data import Numbering
from graphtap.viewer.outline import Flows
from graphtap.viewer.outline.items import maker_of


def require_match(graph: Graph, profile: Profile | None, diff: Diff | None) -> None:
    if not isinstance(profile, Profile | None) or not isinstance(diff, Diff | None):
        raise TypeError(
            "profile= takes what graphtap.profile returned, and diff= what graphtap.diff did"
        )
    if profile and profile.graph is not graph:
        raise GraphtapError(
            "the profile is of another graph", remedy="Save or show `profile.graph`."
        )
    if diff is not None and graph not in (diff.a, diff.b):
        raise GraphtapError(
            "the diff is of two other graphs",
            remedy="Save or show one of the two that it compares.",
        )


def overlays(
    flows: Flows, numbering: Numbering, profile: Profile | None, diff: Diff | None
) -> dict[str, object]:
    """Each is a list of (item, what to say of it), with the one to look at first in front."""
    graph, calls = flows.graph, numbering.calls
    places = _Places(flows, calls)
    found: dict[str, object] = {}
    if profile and profile.runs:
        found["times"] = [
            (calls.get(node, 0), profile.nodes[node.name].seconds)
            for node in graph.nodes
            if node.name in profile.nodes
        ]
    if nans.has_statistics(graph):
        trail = list(nans.trail(graph))
        found["nans"] = [
            *(places.note(node, note) for node, note in trail),
            *_spoiled_state(flows, numbering, [node for node, _ in trail]),
        ]
    if diff is not None:
        is_second = flows.original is diff.b
        drawn = {node.name: node for node in graph.nodes}
        found["drawn"] = "second" if is_second else "first"
        found["differences"] = [
            places.note(drawn.get(node.name, node), d.text) if node else (0, str(d))
            for d in diff.differences
            for node in [d.b if is_second else d.a]
        ]
    return found


class _Places:
    def __init__(self, flows: Flows, calls: dict[Node, int]) -> None:
        self._flows, self._calls = flows, calls

    def note(self, node: Node, text: str) -> tuple[int, str]:
        """A parameter has no box, so a note about one goes on its first reader."""
        if node in self._calls:
            return self._calls[node], printable(text)
        return self._first_readers.get(node, 0), printable(f"{node.name}: {text}")

    @cached_property
    def _first_readers(self) -> dict[Node, int]:
        return {
            maker_of(flow): self._calls[reader]
            for reader, reads in reversed(self._flows.reads.items())
            if reader in self._calls
            for flow in reads
        }


def _spoiled_state(
    flows: Flows, numbering: Numbering, trail: list[Node]
) -> Iterator[tuple[int, str]]:
    """A note for each member of a state that stops being finite."""
    boxes: dict[Value, tuple[int, object]] = {
        value.root: (number, member)
        for item, number in numbering.items.items()
        if item.look == "state"
        for state in item.states
        for member, versions in state.members.items()
        for value in versions
    }
    seen = set()
    for node in trail:
        for value, kinds in nans.not_finite(node):
            if (place := boxes.get(value.root)) and place not in seen:
                seen.add(place)
                name = flows.name_of(value) or flows.name_of(value.root)
                yield place[0], printable(f"{name} gets {' and '.join(kinds)} at {node.name}")
