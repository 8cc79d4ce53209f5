"""Where a NaN or an infinity is born, from the statistics of each value."""

import math
from collections.abc import Iterable, Iterator

from graphtap.errors import GraphtapError
from graphtap.graph import Graph, Node, Value
from graphtap.graph.signatures import short_name
from graphtap.graph.trees import leaves

_NAN, _HIGH, _LOW = _KINDS = ("NaN", "+inf", "-inf")
_UNINITIALISED = frozenset("empty empty_like empty_strided new_empty new_empty_strided new".split())
_FLIPS_SIGNS = frozenset("neg abs mul rmul sub rsub div truediv mul_ sub_ neg_".split())
_TAKES_MASKS = (
    "softmax",
    "attention",
    "logsumexp",
    "cross_entropy",
    "topk",
    "argmax",
    "multinomial",
)


def first_nan(graph: Graph) -> Node | None:
    if not has_statistics(graph):
        remedy = "Capture or record it with values=True, on a device that holds data."
        raise GraphtapError("the graph has no statistics of its values", remedy=remedy)
    return next(_births(graph), None)


def has_statistics(graph: Graph) -> bool:
    return any(value.stats for node in graph.nodes for value in node.outputs)


def trail(graph: Graph) -> Iterator[tuple[Node, str]]:
    """The first birth, and each later node whose results are not finite."""
    if culprit := first_nan(graph):
        yield culprit, f"{' and '.join(_new_kinds(culprit))} born here"
        for node in graph.nodes[graph.nodes.index(culprit) + 1 :]:
            if kinds := [
                kind for kind in _kinds(_made(node)) if kind != _LOW or _LOW in _new_kinds(culprit)
            ]:
                yield node, "holds " + " and ".join(kinds)


def not_finite(node: Node) -> list[tuple[Value, list[str]]]:
    """Those of its results and writes that hold a NaN or an infinity, and which they hold."""
    return [(value, kinds) for value in _made(node) if (kinds := _kinds([value]))]


def _births(graph: Graph) -> Iterator[Node]:
    readers: dict[object, list[Node]] = {}
    for node in graph.nodes:
        for read in (*node.inputs, *node.after):
            readers.setdefault(read, []).append(node)
    for node in graph.nodes:
        if (kinds := _new_kinds(node)) and not _is_absorbed(node, kinds, readers):
            yield node


def _new_kinds(node: Node) -> list[str]:
    kinds = _kinds(_made(node))
    if not kinds or node.target is None:  # a mask may come from outside
        return [kind for kind in kinds if kind != _LOW]
    given = _kinds([*node.inputs, *(value for writer in node.after for value in _made(writer))])
    if _NAN in given:
        return []
    is_meant = any(math.isinf(number) for number in leaves((node.args, node.kwargs), float))
    if is_meant or (given and short_name(node.target) in _FLIPS_SIGNS):
        given += _HIGH, _LOW
    return [kind for kind in kinds if kind not in given]


def _is_absorbed(birth: Node, kinds: list[str], readers: dict[object, list[Node]]) -> bool:
    """A -inf that ends in a softmax is a mask.

    A gradient's formula may make a NaN and then mask it out itself.
    """
    if kinds != [_LOW] and birth.forward is None:
        return False
    pending, seen = [birth], {birth}
    while pending:
        node = pending.pop()
        following = [reader for made in (node, *_made(node)) for reader in readers.get(made, ())]
        if not following:
            return False
        for reader in following:
            is_same_formula = birth.forward is not None and reader.forward is birth.forward
            is_clean = reader.kind != "output" and not _kinds(_made(reader))
            if is_clean and not (
                is_same_formula or any(word in short_name(reader.target) for word in _TAKES_MASKS)
            ):
                return False
            if not is_clean and reader not in seen:
                seen.add(reader)
                pending.append(reader)
    return True


def _made(node: Node) -> list[Value]:
    """Its results, and what it wrote in place."""
    written = {value.root for value in node.writes}
    inner = (
        [value for op in node.walk() if op.writes for value in op.outputs if value.base in written]
        if written
        else []
    )
    return [*node.outputs, *inner]


def _kinds(values: Iterable[Value]) -> list[str]:
    counts = [
        value.stats[4:]
        for value in values
        if value.stats and any(value.stats[4:]) and not _is_garbage(value)
    ]
    return [kind for kind, found in zip(_KINDS, zip(*counts)) if any(found)]


def _is_garbage(value: Value) -> bool:
    """Memory from `torch.empty` holds anything until all of it is written.

    A NaN put there is blamed on its reader.
    """
    first = value.root
    return first in first.node.outputs and short_name(first.node.target) in _UNINITIALISED
