"""A graph as text, one line a node."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING

from graphtap.graph import signatures, trees

if TYPE_CHECKING:
    from graphtap.graph.ir import Graph, Node, Value

_LONGEST_LITERAL = 60
REGION_TITLES = {"cond": ("then", "else"), "loop": ("body",)}


def show_graph(graph: Graph) -> str:
    lines = [
        f"graph {printable(graph.name)}".rstrip() + ":",
        *_lines(graph.nodes, "  "),
    ]
    return "\n".join(
        lines if graph.complete else [*lines, "  ... (recording stopped at its limit)"]
    )


def _lines(nodes: Iterable[Node], indent: str) -> Iterator[str]:
    for node in nodes:
        yield indent + show_node(node)
        for title, region in zip(REGION_TITLES.get(node.kind, ()), node.regions):
            parameters = ", ".join(f"{value!r}: {show_type(value)}" for value in region.parameters)
            yield printable(
                f"{indent}  {title}({parameters}):" if parameters else f"{indent}  {title}:"
            )
            yield from _lines(region.nodes, f"{indent}    ")
            yield printable(
                f"{indent}    yield {', '.join(map(show_tree, region.results))}".rstrip()
            )


def show_node(node: Node) -> str:
    if node.kind == "output":
        return printable(f"return {show_tree(node.args[0])}")
    made = f": {', '.join(map(show_type, node.outputs))}" if node.outputs else ""
    call = ""
    if node.regions:  # what it captures shows in its regions
        call = ", ".join(map(show_tree, node.args[:-1]))
    elif node.target is not None:
        arguments = [
            *map(show_tree, node.args),
            *(f"{key}={show_tree(item)}" for key, item in node.kwargs.items()),
        ]
        call = f"{signatures.full_name(node.target)}({', '.join(arguments)})"
    what = call if node.kind == "op" else f"{node.kind} {call}".rstrip()
    notes = ", ".join(_notes(node))
    return printable(f"%{node.name}{made} = {what}" + (f"  # {notes}" if notes else ""))


def _notes(node: Node) -> list[str]:
    notes = [f"writes {value!r}" for value in node.writes] + [
        f"after %{other.name}" for other in node.after
    ]
    notes += [f"is {value.label}" for value in node.outputs if value.label]
    notes += sorted(node.marks & {"escape", "failed"})
    if node.phase != "forward":
        notes.append(node.phase + (f" of %{node.forward.name}" if node.forward else ""))
    if node.source and node.target is not None:
        notes.append(f"{PurePath(node.source.file).name}:{node.source.line}")
    return notes


def show_type(value: Value) -> str:
    """`float32[2, 7]`, with the device unless it is the CPU."""
    if not value.is_tensor:
        return (
            type(value.sample).__name__ if isinstance(value.sample, (int, float, str)) else "object"
        )
    sizes = [name or size for name, size in zip(value.dims, value.shape)] or value.shape
    device = "" if value.device is None or value.device.type == "cpu" else f"@{value.device}"
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, sizes))}]{device}"


def show_tree(tree: object) -> str:
    if isinstance(tree, trees.Record):
        fields = (
            f"{key}={show_tree(item)}" for key, item in (tree.attributes | tree.entries).items()
        )
        return f"{tree.cls.__name__}({', '.join(fields)})"
    if isinstance(tree, (tuple, list)):
        items = ", ".join([*map(show_tree, tree[:32]), *(["..."] if len(tree) > 32 else [])])
        return (
            f"[{items}]" if isinstance(tree, list) else f"({items}{',' if len(tree) == 1 else ''})"
        )
    if type(tree) is dict:
        return "{" + ", ".join(f"{key!r}: {show_tree(item)}" for key, item in tree.items()) + "}"
    if isinstance(tree, slice):
        parts = (tree.start, tree.stop) if tree.step is None else (tree.start, tree.stop, tree.step)
        return ":".join("" if part is None else show_tree(part) for part in parts)
    return "..." if tree is ... else show_leaf(tree)


def show_leaf(leaf: object) -> str:
    """Its repr on one short line, without the addresses that would make two runs differ."""
    text = re.sub(r" (object )?at 0x[0-9a-f]+|\n\s*", "", repr(leaf))
    return (
        text
        if len(text) <= _LONGEST_LITERAL or text[0] == "%"
        else text[: _LONGEST_LITERAL - 3] + "..."
    )


def printable(text: str) -> str:
    """Users' names may hold terminal escapes."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )
