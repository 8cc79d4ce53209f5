"""Aligns two graphs by module and op, and says where they part."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby
from pathlib import PurePath
from typing import Literal

from graphtap.analysis import units
from graphtap.graph import Graph, Node, Stats, Value
from graphtap.graph.printer import printable, show_tree, show_type
from graphtap.graph.signatures import full_name
from graphtap.graph.trees import map_tree

_WINDOW = 2000  # nodes aligned at a time, since the matcher is quadratic
_MOST_LINES = 8


@dataclass(frozen=True)
class Difference:
    kind: Literal["structure", "arguments", "shapes", "values"]
    a: Node | None  # None where only the other graph has the node
    b: Node | None
    text: str

    @property
    def node(self) -> Node:
        node = self.b or self.a
        assert node is not None
        return node

    def __str__(self) -> str:
        source = self.node.source
        place = f" ({PurePath(source.file).name}:{source.line})" if source else ""
        return printable(f"{self.node.name}{place}: {self.text}")


@dataclass(frozen=True, repr=False)
class Diff:
    """True if the graphs differ. `differences` are in the order that the program met them."""

    a: Graph
    b: Graph
    differences: list[Difference]

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    def __bool__(self) -> bool:
        return bool(self.differences)

    def __repr__(self) -> str:
        if not self.differences:
            return "The graphs are the same."
        alike: dict[str, list[Difference]] = {}
        for difference in self.differences[1:]:
            follows = difference.kind in ("values", "shapes")
            alike.setdefault(difference.kind if follows else difference.text, []).append(difference)
        lines = [f"The graphs first part at {self.first}"]
        lines += (
            [f"Then, in {units.plural(len(self.differences) - 1, 'more place')}:"] if alike else []
        )
        for first, *rest in list(alike.values())[:_MOST_LINES]:
            lines.append(f"  {first}" + (f" (and {len(rest):,} like it)" if rest else ""))
        return "\n".join(lines + (["  ..."] if len(alike) > _MOST_LINES else []))


def diff(a: Graph, b: Graph, *, rtol: float = 1e-5) -> Diff:
    """Compare structure, arguments and shapes.

    If both graphs have statistics, compare values too, to within `rtol` of their scale.
    """
    for graph in (a, b):
        if not isinstance(graph, Graph):
            raise TypeError(
                f"expected two graphs, not {type(graph).__name__}. Capture or load each first."
            )
    pairs = list(_align(a.nodes, b.nodes))
    twins = {x: y for x, y in pairs if x and y}
    twins |= {y: x for x, y in twins.items()}
    found = [difference for x, y in pairs for difference in _compare(x, y, twins, rtol)]
    # Within one module, a changed argument is the reason for the ops that come and go.
    runs = groupby(found, key=lambda difference: difference.node.module or difference.node)
    return Diff(
        a, b, [d for _, run in runs for d in sorted(run, key=lambda d: d.kind != "arguments")]
    )


def _key(node: Node) -> Hashable:
    if node.target is None:
        return node.kind, node.name if node.kind == "parameter" else ""
    return node.phase, node.module, full_name(node.target)


def _align(a: Sequence[Node], b: Sequence[Node]) -> Iterator[tuple[Node | None, Node | None]]:
    keys_a, keys_b = [_key(node) for node in a], [_key(node) for node in b]
    i = j = 0
    while i < len(a) or j < len(b):
        if i < len(a) and j < len(b) and keys_a[i] == keys_b[j]:
            yield a[i], b[j]
            i, j = i + 1, j + 1
            continue
        steps = SequenceMatcher(
            None, keys_a[i : i + _WINDOW], keys_b[j : j + _WINDOW], autojunk=False
        ).get_opcodes()
        # What ends a window unmatched may match in the next.
        last = max(
            (number for number, step in enumerate(steps) if step[0] == "equal"),
            default=len(steps) - 1,
        )
        for tag, i1, i2, j1, j2 in steps[: last + 1]:
            xs, ys = a[i + i1 : i + i2], b[j + j1 : j + j2]
            yield from zip(xs, ys) if tag == "equal" else _unmatched(xs, ys)
        i, j = i + steps[last][2], j + steps[last][4]


def _unmatched(xs: Sequence[Node], ys: Sequence[Node]) -> list[tuple[Node | None, Node | None]]:
    if len(xs) == len(ys) and all(
        x.target is not None and y.target is not None for x, y in zip(xs, ys)
    ):
        return list(zip(xs, ys))
    return [*((x, None) for x in xs), *((None, y) for y in ys)]


def _compare(
    x: Node | None, y: Node | None, twins: dict[Node, Node], rtol: float
) -> Iterator[Difference]:
    if x is None or y is None:
        node = x or y
        if node and node.kind not in ("parameter", "constant"):  # the call that uses it tells more
            yield Difference(
                "structure",
                x,
                y,
                f"{_what(node)} is only in the {'first' if x else 'second'} graph",
            )
    elif _key(x) != _key(y):
        is_moved = _what(x) == _what(y)
        yield Difference(
            "structure", x, y, f"{x.name} -> {y.name}" if is_moved else f"{_what(x)} -> {_what(y)}"
        )
    elif changes := list(_changed_arguments(x, y, twins)):
        yield Difference("arguments", x, y, ", ".join(changes))
    elif (types := _types(x)) != _types(y):
        yield Difference("shapes", x, y, f"{types} -> {_types(y)}")
    elif changes := [
        text
        for u, v in zip(_measured(x), _measured(y))
        for text in _changed(u.stats, v.stats, rtol)
    ]:
        yield Difference("values", x, y, ", ".join(changes[:3]))


def _what(node: Node) -> str:
    return node.kind if node.target is None else full_name(node.target)


def _types(node: Node) -> str:
    return ", ".join(map(show_type, node.outputs))


def _measured(node: Node) -> list[Value]:
    return [*node.outputs] or [value for op in node.inner if op.writes for value in op.outputs]


class _Tensor:
    def __repr__(self) -> str:
        return "tensor"


def _plain(tree: object) -> object:
    return map_tree(lambda leaf: _Tensor() if type(leaf) is Value else leaf, tree)


def _changed_arguments(x: Node, y: Node, twins: dict[Node, Node]) -> Iterator[str]:
    if x.target is None:
        return
    if repr(_plain((x.args, x.kwargs))) != repr(_plain((y.args, y.kwargs))):
        before, after = (
            {k: show_tree(_plain(tree)) for k, tree in node.arguments.items()} for node in (x, y)
        )
        for name in before | after:
            if before.get(name) != after.get(name):
                yield f"{name}: {before.get(name, 'not given')} -> {after.get(name, 'not given')}"
        return
    for u, v in zip(x.inputs, y.inputs):
        if u.node in twins and v.node in twins and twins[u.node] is not v.node:
            yield f"reads {u.name} -> {v.name}"


def _changed(before: Stats | None, after: Stats | None, rtol: float) -> Iterator[str]:
    if before is None or after is None or before == after:
        return
    scale = max(abs(number or 0) for number in (*before[:2], *after[:2]))
    for name in (*Stats._fields[4:], "mean", "std", "min", "max"):
        old, new = getattr(before, name), getattr(after, name)
        is_count = name in Stats._fields[4:] or old is None or new is None
        if old != new and (is_count or not math.isclose(old, new, rel_tol=0, abs_tol=rtol * scale)):
            yield f"{name.replace('_', ' ')}: " + (
                f"{old} -> {new}" if is_count else f"{old:.6g} -> {new:.6g}"
            )
