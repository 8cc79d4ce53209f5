"""The page's data: the outline in columns, and a layout for each distinct group."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from graphtap.files.paths import portable_path
from graphtap.graph import Graph, Node, Scope, Source
from graphtap.graph.printer import printable
from graphtap.viewer.facts import Call, Facts
from graphtap.viewer.layout import Layout, caption, lay_out
from graphtap.viewer.outline import FRAME, Flows, Item, headlines
from graphtap.viewer.pool import Pool
from graphtap.viewer.tensors import Tensors


class Numbering:
    """The page knows an item by its number."""

    def __init__(self, root: Item) -> None:
        items = [root]
        for item in items:  # breadth first, so that each item's children are numbered in a row
            items += item.children
        self.items = {item: number for number, item in enumerate(items)}
        self.calls = {
            item.node: number
            for item, number in self.items.items()
            if item.node and item.look != "aten"
        }


class _Form(NamedTuple):
    """The `Form` of model.js: all that an item can share with its twin in another instance."""

    look: str
    phase: str
    headline: str
    caption: str
    label: str
    tags: tuple[str, ...]
    odd: tuple[int, ...]
    source: Source | None
    type: str
    parameter: str
    call: Call | None
    view: Hashable
    children: int
    reads: int
    calls: int
    flops: int
    memory: int


def describe(numbering: Numbering, graphs: Sequence[Flows], opened: set[Item]) -> dict[str, object]:
    """The `Data` of model.js, without the overlays."""
    items = list(numbering.items)
    layouts = dict(_layouts(items[0], [], []))
    tensors, facts = Tensors(graphs, numbering.calls), Facts()
    forms, form_of, reads = Pool[_Form](), [], []
    for number, item in enumerate(items):
        tensors.add_results(item, number)
        reads += (own_reads := tensors.read_by(item))
        form = _Form(
            item.look,
            item.phase,
            item.headline,
            caption(item),
            item.label,
            tuple(item.tags),
            item.odd,
            item.source,
            item.scope.type if item.scope else "",
            item.parameter,
            facts.of(item.node) if item.node and item.node.target is not None else None,
            _view(item, layouts[item]) if item in layouts else None,
            len(item.children),
            len(own_reads),
            item.calls,
            item.flops,
            item.memory,
        )
        form_of.append(forms[form])
    pool = Pool[Hashable]()
    return {
        "forms": _columns(list(forms), pool),
        "form": form_of,
        "names": [printable(item.name) for item in items],
        "nodeNames": _node_names(numbering),
        "forward": _forward_items(numbering),
        "reads": reads,
        "bundles": [tensors.bundles(item) for item in items],
        "tensors": tensors.columns(pool),
        "pool": list(pool),
        "open": sorted(numbering.items[item] for item in opened),
        "parameters": items[0].parameters,
        "complete": all(flows.graph.complete for flows in graphs),
        "isRenumbered": any(_is_renumbered(flows.original) for flows in graphs),
    }


def _is_renumbered(graph: Graph) -> bool:
    """Arithmetic on sizes, and the calls of other paths, take names that a plain run gives out."""
    return graph.has_regions or any(value.varies for value in graph.inputs)


def _node_names(numbering: Numbering) -> dict[int, str]:
    """A module that makes one call is named by its path. Its node may have another name."""
    return {
        number: printable(item.node.name)
        for item, number in numbering.items.items()
        if item.scope and item.node and item.node.name != item.name
    }


def _columns(forms: list[_Form], pool: Pool[Hashable]) -> dict[str, list[int]]:
    path_of = cache(portable_path)

    @cache
    def excerpt(source: Source) -> tuple[str, int, str]:
        text = headlines.shorten(headlines.line_of(source).strip(), 300)
        return printable(path_of(source.file)), source.line, printable(text)

    def shown(cell: Hashable) -> Hashable:
        if isinstance(cell, Source):
            return excerpt(cell)
        return printable(cell) if isinstance(cell, str) else cell

    forms = [form._replace(tags=tuple(map(printable, form.tags))) for form in forms]
    return {
        field: [pool[shown(cell)] for cell in cells]
        for field, cells in zip(_Form._fields, zip(*forms))
    }


def _forward_items(numbering: Numbering) -> list[int]:
    """For each item of a backward pass, the item that it differentiates. Otherwise 0."""
    boxes: dict[Node | Scope | None, int] = dict(numbering.calls.items())
    repeats: dict[int, int] = {}  # by instance
    for item, number in numbering.items.items():
        if item.scope and item.phase == "forward":
            boxes.setdefault(item.scope, number)
        if item.look == "repeat":
            repeats |= {numbering.items[instance]: number for instance in item.children}
    return [
        repeats.get(boxes.get(item.children[0].forward, 0), 0)
        if item.look == "repeat"
        else boxes.get(item.forward, 0)
        for item in numbering.items
    ]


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
