"""Lays out the children of one closed group in rows. Graphviz orders and spaces each row."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from graphtap.analysis import costs, units
from graphtap.viewer.outline import FRAME, Item
from graphtap.viewer.outline.items import value_of

ROW = 28  # pixels: the height of a closed box
GAP = 25  # between rows
HEADER = 30  # of an open group
_SPACE = 22  # between boxes in a row
_GRAIN = 40  # widths are rounded to this, so that groups that are nearly alike share a layout

_Link = tuple[int, int, int, int]  # an edge's source and target, with their ports
_Point = tuple[str, int, int, int]


class Layout(NamedTuple):
    """Horizontal positions, in pixels from the left."""

    rows: tuple[int, ...]  # of each child
    centres: tuple[int, ...]
    routes: tuple[tuple[int, ...], ...]  # of each edge: where it crosses each row between its ends
    ways_in: tuple[tuple[int, int], ...]  # each port, with its position
    ways_out: tuple[tuple[int, int], ...]
    width: int


def caption(item: Item) -> str:
    """The quieter text after the headline."""
    count = units.count(item.parameters) if item.weights and item.look != "state" else ""
    return " · ".join(filter(None, [item.detail, count]))


def width_of(item: Item) -> int:
    """A guess: the page measures its own text, and stretches the layout to suit."""
    text = (
        7.4 * len(item.headline)
        + 6.2 * len(caption(item))
        + sum(6 * len(tag) + 16 for tag in item.tags)
    )
    return int(text) + 40


def lay_out(group: Item, order_in: Sequence[int] = (), order_out: Sequence[int] = ()) -> Layout:
    """The ports stand in the given orders, which the layout around the group decided."""
    widths = tuple(max(1, round(width_of(child) / _GRAIN)) * _GRAIN for child in group.children)
    links = tuple(edge[:4] for edge in group.edges)
    return _lay_out(widths, links, _main_edges(group), tuple(order_in), tuple(order_out))


def _main_edges(group: Item) -> frozenset[int]:
    """The edge that brings each child its largest tensor is the one to keep straight."""
    best: dict[int, tuple[tuple[int, ...], int]] = {}
    arriving = Counter([edge.target for edge in group.edges])
    for number, edge in enumerate(group.edges):
        if edge.target_port != FRAME and arriving[edge.target] == 1:
            best[edge.target] = (), number
        elif edge.target_port != FRAME:
            size = max(costs.nbytes(value) if value else 0 for value in map(value_of, edge.flows))
            # What is fed by something is no mere weight.
            is_fed = edge.source == FRAME or bool(group.children[edge.source].needs)
            best[edge.target] = max(
                best.get(edge.target, ((), 0)), ((is_fed, size, edge.source), number)
            )
    return frozenset(number for _, number in best.values())


def rows_of(count: int, links: Sequence[_Link]) -> list[int]:
    """Each child is as high as its inputs allow.

    One that feeds more than it takes then sinks toward its readers.
    """
    above: list[set[int]] = [set() for _ in range(count)]
    below: list[set[int]] = [set() for _ in range(count)]
    entered = {target for source, _, target, _ in links if source == FRAME}
    for source, _, target, _ in links:
        if FRAME not in (source, target):
            above[target].add(source)
            below[source].add(target)
    rows = [0] * count
    for child in range(count):
        rows[child] = max((rows[source] + 1 for source in above[child]), default=0)
    for child in reversed(range(count)):
        if below[child] and not above[child] and child not in entered:
            rows[child] = min(rows[target] for target in below[child]) - 1
    return _wrap(
        rows,
        [child for child in range(count) if not (above[child] or below[child] or child in entered)],
    )


def _wrap(rows: list[int], loose: list[int]) -> list[int]:
    """Children with no edges go three to a row, in the order they ran."""
    for position, child in enumerate(loose):
        rows[child] = position // 3 if len(loose) < len(rows) or len(rows) > 8 else position
    return rows


@lru_cache(maxsize=4096)
def _lay_out(
    widths: tuple[int, ...],
    links: tuple[_Link, ...],
    main: frozenset[int],
    order_in: tuple[int, ...],
    order_out: tuple[int, ...],
) -> Layout:
    rows = rows_of(len(widths), links)
    paths = [_path(link, rows) for link in links]
    boxes = {("box", child, 0, row): widths[child] for child, row in enumerate(rows)}
    sizes: dict[_Point, int] = {point: 0 for path in paths for point in path} | boxes
    ports = [
        [point for port in order for point in sizes if point[:2] == (side, port)]
        for side, order in (("in", order_in), ("out", order_out))
    ]
    is_column = len({point[3] for point in sizes}) == len(sizes)
    found = dict.fromkeys(sizes, 0) if is_column else _place(sizes, _pulls(paths, main), ports)
    left = min(found[point] - size // 2 for point, size in sizes.items())
    xs = {point: x - left for point, x in found.items()}
    return Layout(
        tuple(rows),
        tuple(xs[point] for point in boxes),
        tuple(tuple(xs[point] for point in path[1:-1]) for path in paths),
        tuple((point[1], x) for point, x in xs.items() if point[0] == "in"),
        tuple((point[1], x) for point, x in xs.items() if point[0] == "out"),
        max(xs[point] + size // 2 for point, size in sizes.items()),
    )


def _path(link: _Link, rows: list[int]) -> list[_Point]:
    """A point in each row.

    Edges that leave by the same port run together until they have to part.
    """
    source, source_port, target, target_port = link
    start = ("in", source_port, 0, -1) if source == FRAME else ("box", source, 0, rows[source])
    end = (
        ("out", target_port, 0, max(rows) + 1)
        if target == FRAME
        else ("box", target, 0, rows[target])
    )
    trunk = ("via", source, source_port) if source_port != FRAME else ("into", target, target_port)
    return [start, *((*trunk, row) for row in range(start[3] + 1, end[3])), end]


def _pulls(paths: list[list[_Point]], main: frozenset[int]) -> dict[tuple[_Point, _Point], int]:
    """How hard each step of an edge pulls its ends into one column.

    A long edge should not wiggle.
    """
    pulls: dict[tuple[_Point, _Point], int] = {}
    leaving, arriving = (Counter(path[end] for path in paths) for end in (0, -1))
    for number, path in enumerate(paths):
        is_chain = leaving[path[0]] == arriving[path[-1]] == 1
        for step in pairwise(path):
            bends = sum(
                point[0] != "box" and max(leaving[point], arriving[point]) < 2 for point in step
            )
            pulls[step] = max(
                pulls.get(step, 0), (3, 1, 30)[bends] * (1 + 4 * (number in main) + 10 * is_chain)
            )
    return pulls


def _place(
    sizes: dict[_Point, int], pulls: dict[tuple[_Point, _Point], int], ports: list[list[_Point]]
) -> dict[_Point, int]:
    import pygraphviz

    names = {point: f"n{number}" for number, point in enumerate(sizes)}
    levels = sorted({point[3] for point in sizes})
    lines = [
        (
            "digraph "
            f"{{ splines=none nodesep={_SPACE / 72:.3f} "
            'node [shape=box fixedsize=true label="" width=0]'
        )
    ]
    lines += [f"{names[point]} [width={size / 72:.2f}]" for point, size in sizes.items()]
    # A column of nothing holds the rows in place where no edge joins them.
    lines.append(" -> ".join(f"r{row + 1}" for row in levels) + " [weight=0]")
    lines += [
        f"{{rank=same r{row + 1} {' '.join(names[p] for p in sizes if p[3] == row)}}}"
        for row in levels
    ]
    lines += [
        " -> ".join(names[point] for point in side) + " [weight=1]"
        for side in ports
        if len(side) > 1
    ]
    lines += [
        f"{names[start]} -> {names[end]} [weight={pull}]" for (start, end), pull in pulls.items()
    ]
    drawing = pygraphviz.AGraph(string="\n".join([*lines, "}"]))
    drawing.layout("dot")
    return {
        point: round(float(drawing.get_node(name).attr["pos"].split(",")[0]))
        for point, name in names.items()
    }
