"""What the side panel says about a call."""

from typing import NamedTuple

from graphtap.files.paths import without_folders
from graphtap.graph import Node, Value
from graphtap.graph.printer import printable, show_tree
from graphtap.graph.signatures import NameCache, short_name
from graphtap.graph.trees import leaves, map_tree
from graphtap.viewer.outline.headlines import of_op, of_type, shorten


class Call(NamedTuple):
    """The `Call` of model.js. A number is a position among the tensors that the call reads."""

    op: str
    function: str
    runs: str  # the ATen op, if there is just one
    marks: str
    arguments: tuple[tuple[str, str | int], ...]
    writes: tuple[int, ...]
    gives_tensor: bool


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


class Facts:
    def __init__(self) -> None:
        self._names = NameCache()
        self._targets: dict[int, tuple[str, str]] = {}  # by id; the graph keeps them alive

    def of(self, node: Node) -> Call:
        inputs = node.inputs
        return Call(
            *self._target(node),
            self._target(node.inner[0])[1] if len(node.inner) == 1 else "",
            ", ".join(sorted(node.marks - {"unpacked"})) if node.marks else "",
            tuple(
                (printable(name), inputs.index(tree) if type(tree) is Value else _argument(tree))
                for name, tree in self._arguments(node).items()
            ),
            tuple(inputs.index(value) for value in node.writes if value in inputs),
            any(value.is_tensor for value in node.outputs),
        )

    def _target(self, node: Node) -> tuple[str, str]:
        key = id(node.target)
        if key not in self._targets:
            self._targets[key] = printable(short_name(node.target)), printable(of_op(node))
        return self._targets[key]

    def _arguments(self, node: Node) -> dict[str, object]:
        return (
            node.arguments
            if node.kind == "function"
            else dict(zip(self._names.of(node), node.args)) | node.kwargs
        )


def _argument(tree: object) -> str:
    is_sizes = isinstance(tree, list) and all(type(size) is int for size in tree)
    if tree is None or type(tree) in (int, float, bool) or is_sizes:
        return shorten(repr(tree), 200)
    if leaves(tree, Value):
        tree = map_tree(lambda leaf: _Text(of_type(leaf)) if type(leaf) is Value else leaf, tree)
    return shorten(printable(without_folders(show_tree(tree))), 200)
