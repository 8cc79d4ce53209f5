"""One view of a graph as DOT, and as the SVG or PNG that Graphviz draws from it."""

import html
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from graphtap.errors import GraphtapError
from graphtap.graph import Graph
from graphtap.graph.printer import printable
from graphtap.viewer import views
from graphtap.viewer.layout import caption
from graphtap.viewer.outline import FRAME, Edge, Item, outline
from graphtap.viewer.outline.items import READS, WRITES

MOST_BOXES = 5000  # Graphviz takes minutes beyond this
_LONGEST_SIDE = 100  # inches, which keeps a PNG within what its library can hold

_SANS, _MONO = "Helvetica,Arial,sans-serif", "Menlo,Consolas,DejaVu Sans Mono,monospace"
_INK, _QUIET, _WIRE, _STATE = "#1b2130", "#5d667a", "#8b94a7", "#8a4bd6"
# The border, the fill of a closed group and the fill of an open one: by look, or else by phase.
_COLOURS = {
    "forward": ("#82a1ea", "#e5ebfb", "#f8fafe"),
    "backward": ("#e79d71", "#faeae1", "#fefaf8"),
    "optimizer": ("#6cb599", "#e0f0ea", "#f8fbfa"),
    "state": ("#b68fe6", "#f0e8fa", ""),
    "extension": ("#68b3bd", "#dfeff1", "#f8fbfc"),
    "function": ("#68b3bd", "#dfeff1", "#f8fbfc"),
    **dict.fromkeys(["check", "branch", "loop", "junction"], ("#bea267", "#f7f3eb", "#fdfcf9")),
    "input": (_INK, _INK, ""),
    "output": (_INK, _INK, ""),
}
_SHAPES = {
    "op": "style=filled fillcolor=white",
    "aten": f'style=filled fillcolor=white color="{_WIRE}"',
    "extension": "shape=component style=filled",
    "function": "style=filled peripheries=2",
    "check": "shape=cds style=filled height=0.55",
    "junction": "style=filled",
    "state": "shape=cylinder style=filled",
    "repeat": "shape=box3d style=filled",
    "part": 'style="filled,rounded,dashed"',
}
_DIRECTIONS = {READS: "back", WRITES: "forward", READS | WRITES: "both"}


def write(graph: Graph, path: Path, *, depth: int | None = None) -> None:
    root = outline(graph)
    drawing = _Drawing(views.open_groups(root, depth))
    text = "\n".join(drawing.lines(root)) + "\n"
    if path.suffix.lower() == ".dot":
        path.write_text(text, encoding="utf-8")
        return
    if len(drawing.names) > MOST_BOXES:
        cause = f"this view has {len(drawing.names):,} boxes, and a drawing may have {MOST_BOXES:,}"
        raise GraphtapError(
            cause, place=path.name, remedy="Give a smaller depth, or save a page (.html)."
        )
    import pygraphviz

    _load_fonts()
    picture = pygraphviz.AGraph(string=text)
    if path.suffix.lower() == ".png":
        picture.graph_attr.update(dpi="144", size=f"{_LONGEST_SIDE},{_LONGEST_SIDE}")
    path.write_bytes(picture.draw(format=path.suffix.lower()[1:], prog="dot"))


@cache
def _load_fonts() -> None:
    """The Fontconfig that comes with Graphviz complains once of a newer system's settings."""
    import pygraphviz

    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as before:
        os.dup2(nowhere.fileno(), 2)
        try:
            pygraphviz.AGraph(string='digraph { a [fontname="no such font"] }').layout("dot")
        finally:
            os.dup2(before.fileno(), 2)


class _Drawing:
    def __init__(self, opened: set[Item]) -> None:
        self.names: dict[Item, str] = {}
        self._opened = opened
        self._labelled: set[tuple[Item, str]] = set()

    def lines(self, root: Item) -> Iterator[str]:
        yield "digraph {"
        yield (
            "  graph [compound=true ranksep=0.16 nodesep=0.3 pad=0.2 "
            f'labeljust=l fontname="{_SANS}"]'
        )
        yield (
            '  node [shape=box style="filled,rounded" height=0.36 '
            f'margin="0.16,0.04" fontsize=12 fontname="{_SANS}"]'
        )
        yield (
            f'  edge [color="{_WIRE}" arrowsize=0.55 fontsize=9 '
            f'fontcolor="{_QUIET}" fontname="{_MONO}"]'
        )
        yield from self._boxes(root, "  ")
        yield from dict.fromkeys(self._edges(root))
        yield "}"

    def _boxes(self, group: Item, indent: str) -> Iterator[str]:
        for item in group.shown.children:
            name = self.names[item] = f"n{len(self.names)}"
            border, closed, opened = _COLOURS.get(item.look) or _COLOURS[item.phase]
            if item in self._opened:
                yield f"{indent}subgraph cluster_{name} {{"
                yield (
                    f"{indent}  graph [label=<{_text(item, True)}> "
                    'style="filled,rounded" fontsize=12 margin=12]'
                )
                yield f'{indent}  graph [color="{border}" fillcolor="{opened}"]'
                yield from self._boxes(item, indent + "  ")
                yield f"{indent}}}"
            else:
                shape = _SHAPES.get(item.look, "")
                yield (
                    f"{indent}{name} [label=<{_text(item, False)}> "
                    f'color="{border}" fillcolor="{closed}" {shape}]'
                )

    def _edges(self, group: Item) -> Iterator[str]:
        children = group.shown.children
        for edge in group.shown.edges:
            if FRAME not in (edge.source, edge.target):
                for source in self._ends(children[edge.source], edge.source_port, is_way_in=False):
                    for target in self._ends(
                        children[edge.target], edge.target_port, is_way_in=True
                    ):
                        yield self._edge(source, target, edge)
        for child in children:
            if child in self._opened:
                yield from self._edges(child)

    def _ends(self, item: Item, port: int, is_way_in: bool) -> Iterator[Item]:
        """The boxes that an edge reaches through a port."""
        inside = item.shown.edges if item in self._opened and port != FRAME else []
        halves = [(edge[:2], edge[2:4]) if is_way_in else (edge[2:4], edge[:2]) for edge in inside]
        reached = [far for near, far in halves if near == (FRAME, port)]
        for child, child_port in reached:
            yield from self._ends(item.shown.children[child], child_port, is_way_in)
        if not reached:
            yield item

    def _edge(self, source: Item, target: Item, edge: Edge) -> str:
        attributes, ends = [], []
        for item, side, position in ((source, "ltail", -1), (target, "lhead", 0)):
            attributes += [f"{side}=cluster_{self.names[item]}"] if item in self._opened else []
            while item in self._opened:  # an edge to a border has to aim at something inside
                item = [child for child in item.shown.children if child.look != "state"][position]
            ends.append(self.names[item])
        if edge.access:
            attributes.append(f'style=dashed color="{_STATE}" dir={_DIRECTIONS[edge.access]}')
        elif (source, label := self._label(source, edge)) not in self._labelled:
            self._labelled.add((source, label))
            attributes.append(f"label=<  {_escaped(label)}>")
        return f"  {ends[0]} -> {ends[1]} [{' '.join(attributes)}]"

    def _label(self, source: Item, edge: Edge) -> str:
        """What this box puts on the edge.

        What leaves a repeat was made by another instance than the one shown.
        """
        if source in self._opened:
            return edge.label
        return (
            edge._replace(flows=tuple(flow for flow in edge.flows if flow in source.gives)).label
            or source.label
        )


def _text(item: Item, is_open: bool) -> str:
    ink, quiet = ("white", "#c9ceda") if item.look in ("input", "output") else (_INK, _QUIET)
    headline = _escaped(item.headline) or " "
    is_code = item.look in ("op", "aten", "check", "extension")
    words = [
        (f'face="{_MONO}" point-size="11"', ink, headline)
        if is_code
        else ("", ink, f"<b>{headline}</b>")
    ]
    words.append(('point-size="11"', quiet, _escaped(caption(item))))
    words += [
        ('point-size="10"', _STATE, _escaped(tag))
        for tag in item.tags
        if not is_open or "differ" in tag
    ]
    cells = [
        f'<td><font {font} color="{colour}">{text}</font></td>'
        for font, colour, text in words
        if text
    ]
    return f'<table border="0" cellspacing="0" cellpadding="3"><tr>{"".join(cells)}</tr></table>'


def _escaped(text: str) -> str:
    """Graphviz expands `\\N` and its like even in these labels, and has trouble with brackets."""
    return (
        html.escape(printable(text))
        .replace("\\", "\\\\")
        .replace("]", "&#93;")
        .replace("&#x27;", "&#39;")
    )
