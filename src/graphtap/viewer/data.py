"""The page's data: the outline in columns, a layout for each distinct group, and overlays."""

from collections.abc import Hashable, Iterator
from typing import Any

from graphtap.analysis import nans
from graphtap.analysis.diff import Diff
from graphtap.analysis.profile import Profile
from graphtap.errors import GraphtapError
from graphtap.files.paths import portable_path
from graphtap.graph import Graph, Node, Source
from graphtap.graph.printer import printable
from graphtap.viewer import views
from graphtap.viewer.facts import Facts
from graphtap.viewer.layout import Layout, caption, lay_out
from graphtap.viewer.outline import FRAME, Item, headlines, outline


class _Pool(dict[Hashable, int]):
    """Numbers what it is given. Most of a large graph repeats, and is stored once."""

    def __missing__(self, thing: Hashable) -> int:
        self[thing] = len(self)
        return self[thing]


def describe(
    graph: Graph, depth: int | None, profile: Profile | None, diff: Diff | None
) -> dict[str, object]:
    """The `Data` of model.js."""
    root = outline(graph)
    items = [root]
    for item in items:  # breadth first, so that each item's children are numbered in a row
        items += item.children
    numbers = {item: number for number, item in enumerate(items)}
    calls = {
        item.node: number for item, number in numbers.items() if item.node and item.look != "aten"
    }
    layouts = dict(_layouts(root, [], []))
    pool, facts = _Pool(), Facts()
    pooled: dict[str, list[Any]] = {
        "look": [item.look for item in items],
        "phase": [item.phase for item in items],
        "headline": [printable(item.headline) for item in items],
        "caption": [printable(caption(item)) for item in items],
        "name": [printable(item.name) for item in items],
        "label": [printable(item.label) for item in items],
        "tags": [tuple(map(printable, item.tags)) for item in items],
        "odd": [item.odd for item in items],
        "source": [item.source and item.source[:2] for item in items],
        "facts": [facts.of(item) for item in items],
        "view": [_view(item, layouts[item]) if item in layouts else None for item in items],
    }
    columns = {key: [pool[cell] for cell in cells] for key, cells in pooled.items()}
    places = [Source(*place) for place in set(pooled["source"]) if place]
    paths = {file: portable_path(file) for file in {place.file for place in places}}
    sources = {pool[place[:2]]: _excerpt(place, paths[place.file]) for place in places}
    columns |= {
        "children": [len(item.children) for item in items],
        "calls": [item.calls for item in items],
        "flops": [item.flops for item in items],
        "memory": [item.memory for item in items],
        "forward": [
            calls.get(item.node.forward, 0) if item.node and item.node.forward else 0
            for item in items
        ],
    }
    opened = views.open_groups(root, depth)
    return {
        "pool": [sources.get(number, thing) for thing, number in pool.items()],
        "columns": columns,
        "open": sorted(numbers[item] for item in opened),
        "parameters": root.parameters,
        "complete": graph.complete,
        **_overlays(graph, calls, profile, diff),
    }


def _excerpt(source: Source, path: str) -> tuple[str, int, str]:
    return (
        printable(path),
        source.line,
        printable(headlines.shorten(headlines.line_of(source).strip(), 300)),
    )


def _layouts(
    group: Item, order_in: list[int], order_out: list[int]
) -> Iterator[tuple[Item, Layout]]:
    if group.look == "repeat":
        for instance in group.children:
            yield from _layouts(instance, order_in, order_out)
    elif group.children:
        layout = lay_out(group, order_in, order_out)
        yield group, layout
        ins: list[dict[int, int]] = [{} for _ in group.children]
        outs: list[dict[int, int]] = [{} for _ in group.children]
        for edge, route in zip(group.edges, layout.routes):
            start = (
                dict(layout.ways_in)[edge.source_port]
                if edge.source == FRAME
                else layout.centres[edge.source]
            )
            end = (
                dict(layout.ways_out)[edge.target_port]
                if edge.target == FRAME
                else layout.centres[edge.target]
            )
            if edge.target != FRAME:
                ins[edge.target][edge.target_port] = (start, *route)[-1]
            if edge.source != FRAME:
                outs[edge.source][edge.source_port] = (*route, end)[0]
        for child, *sides in zip(group.children, ins, outs):
            yield from _layouts(
                child, *(sorted(side.keys() - {FRAME}, key=side.__getitem__) for side in sides)
            )


def _view(group: Item, layout: Layout) -> Hashable:
    """The `View` of model.js.

    An edge that stops at an open group's border needs a label of its own.
    """
    edges = tuple(
        (*edge[:4], edge.access, route, printable(edge.label) if stops else "")
        for edge, route in zip(group.edges, layout.routes)
        for stops in [edge.source_port == FRAME]
    )
    return layout.rows, layout.centres, layout.ways_in, layout.ways_out, edges


def _overlays(
    graph: Graph, calls: dict[Node, int], profile: Profile | None, diff: Diff | None
) -> dict[str, object]:
    """Each is a list of (item, what to say of it), with the one to look at first in front."""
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
    found: dict[str, list[tuple[Node | None, object]] | None] = dict.fromkeys(
        ["times", "nans", "differences"]
    )
    if profile and profile.runs:
        found["times"] = [
            (node, profile.nodes[node.name].seconds)
            for node in graph.nodes
            if node.name in profile.nodes
        ]
    if nans.has_statistics(graph):
        found["nans"] = list(nans.trail(graph))
    if diff is not None:
        found["differences"] = [
            (d.b if graph is diff.b else d.a, printable(d.text)) for d in diff.differences
        ]
    return {
        key: None
        if rows is None
        else [(calls.get(node, 0) if node else 0, what) for node, what in rows]
        for key, rows in found.items()
    }
