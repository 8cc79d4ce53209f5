"""What the side panel says about an item."""

from collections.abc import Iterable

from graphtap.analysis import costs, units
from graphtap.files.paths import without_folders
from graphtap.graph import Node, Stats, Value
from graphtap.graph.printer import printable, show_tree, show_type
from graphtap.graph.signatures import NameCache
from graphtap.graph.trees import map_tree
from graphtap.viewer.outline import Item
from graphtap.viewer.outline.headlines import of_op, shorten
from graphtap.viewer.outline.items import value_of

Rows = tuple[tuple[str, str], ...]
Sections = tuple[tuple[str, Rows], ...]

_MOST_ROWS = 12


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


class Facts:
    def __init__(self) -> None:
        self._names = NameCache()

    def of(self, item: Item) -> Sections:
        sections = self._of_call(item.node) if item.node else _of_group(item)
        if item.weights:
            sections["Tensors" if item.look == "state" else "Parameters"] = _weights(item)
        return tuple((title, rows) for title, rows in sections.items() if rows)

    def _of_call(self, node: Node) -> dict[str, Rows]:
        if node.target is None:
            return {"Tensor": _values(node.outputs)}
        call = [("calls", of_op(node))] + [
            ("runs", of_op(op)) for op in node.inner[:1] if len(node.inner) == 1
        ]
        call += [
            ("marked", ", ".join(sorted(marks))) for marks in [node.marks - {"unpacked"}] if marks
        ]
        return {
            "Call": tuple(call),
            "Arguments": tuple(
                (name, _argument(tree)) for name, tree in self._arguments(node).items()
            ),
            "Result": _values(node.outputs),
            "Writes": tuple(
                (_name(value).removeprefix(f"{node.module}."), _type(value))
                for value in node.writes[:_MOST_ROWS]
            ),
        }

    def _arguments(self, node: Node) -> dict[str, object]:
        return (
            node.arguments
            if node.kind == "function"
            else dict(zip(self._names.of(node), node.args)) | node.kwargs
        )


def _of_group(item: Item) -> dict[str, Rows]:
    if item.look == "state":
        return {}
    takes, gives = (
        [value for value in map(value_of, flows) if value] for flows in (item.needs, item.gives)
    )
    return {"Takes": _values(takes), "Gives": _values(gives)}


def _argument(tree: object) -> str:
    def leaf(thing: object) -> object:
        if type(thing) is not Value:
            return thing
        return _Text(_type(thing) if thing.is_tensor else repr(thing.sample))

    return shorten(printable(without_folders(show_tree(map_tree(leaf, tree)))), 200)


def _type(value: Value) -> str:
    return printable(show_type(value)).removesuffix("@meta")


def _name(value: Value) -> str:
    return printable(value.label or (value.first.name if costs.is_held(value) else ""))


def _values(values: Iterable[Value]) -> Rows:
    values = list(values)
    rows = []
    for value in values[:_MOST_ROWS]:
        rows.append((_name(value), _type(value) if value.is_tensor else _argument(value)))
        rows += [("", show_stats(value.stats))] if value.stats else []
    return _capped(rows, len(values))


def _weights(item: Item) -> Rows:
    if len(item.weights) > _MOST_ROWS and item.look != "state":
        return (("", f"{item.parameters:,} in {units.plural(len(item.weights), 'tensor')}"),)
    prefix = item.name + "."
    rows = sorted(
        (printable((v.label or v.name).removeprefix(prefix)), _type(v)) for v in item.weights
    )
    return _capped(rows[:_MOST_ROWS], len(rows))


def _capped(rows: list[tuple[str, str]], total: int) -> Rows:
    return (*rows, ("", f"and {total - _MOST_ROWS:,} more")) if total > _MOST_ROWS else tuple(rows)


def show_stats(stats: Stats) -> str:
    parts = (
        []
        if stats.min is None
        else [f"{stats.min:.3g} to {stats.max:.3g}, mean {stats.mean:.3g} ± {stats.std:.3g}"]
    )
    counts = zip(stats[4:], ("NaN", "+inf", "-inf"))
    return ", ".join(parts + [f"{count:,} {kind}" for count, kind in counts if count]) or "empty"
