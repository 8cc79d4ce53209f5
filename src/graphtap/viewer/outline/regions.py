"""Turns a graph with branches and loops into one list of calls, which can be drawn but not run.

A cond becomes a scope that holds a scope for each arm, and then a call that takes both arms'
results. A loop becomes a scope that holds its body between two such calls.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from graphtap.graph import Graph, Node, Region, Scope, Source, Value, outward
from graphtap.graph.ir import all_nodes, values_made
from graphtap.graph.printer import REGION_TITLES
from graphtap.graph.signatures import short_name
from graphtap.graph.trees import map_tree
from graphtap.viewer.outline import headlines

# Exploring adds calls of these, to start a counter or to ask which way the program went.
_ADDED = (int, float, bool, operator.eq, operator.contains, operator.not_)


@dataclass(eq=False, slots=True)
class Enclosure(Scope):
    """A cond or a loop, or one of its regions. Nothing called it, so it has no `source`."""

    look: Literal["branch", "loop", "region"] = "region"
    headline: str = ""
    place: Source | None = None


@dataclass(eq=False, slots=True, repr=False)
class Junction(Node):
    """Where paths meet. It computes nothing, and passes on the values of one of them."""

    headline: str = ""
    detail: str = ""


def flattened(graph: Graph) -> Graph:
    if not graph.has_regions:
        return graph
    flattener = _Flattener(graph)
    flattener.add(graph.nodes, None, [])
    tensors = {flattener.copied(value): tensor for value, tensor in graph.tensors.items()}
    return Graph(flattener.nodes, graph.name, tensors=tensors, complete=graph.complete)


class _Flattener:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._values: dict[Value, Value] = {}
        # Those on the path that is being added, by the first value on each memory.
        self._writers: dict[Value, tuple[Node, ...]] = {}
        self._writes_before: dict[Value, int] = {}  # how many its memory had when it was made
        self._users_places: set[Source | None] = set()  # of the calls that exploring did not add
        for node in all_nodes(graph.nodes):
            parameters = (value for region in node.regions for value in region.parameters)
            self._values |= {value: replace(value) for value in (*values_made(node), *parameters)}
            if not node.regions and node.target not in _ADDED:
                self._users_places.add(node.source)
        for value in self._values.values():
            value.base, value.same = self.copied((value.base, value.same))

    def copied(self, tree: object) -> Any:
        return map_tree(lambda leaf: self._values[leaf] if type(leaf) is Value else leaf, tree)

    def add(self, nodes: list[Node], parent: Scope | None, outside: list[Scope]) -> None:
        """`parent` stands for the region, and for the scopes `outside` it."""
        originals: list[Scope] = []  # the scopes of the last node that are inside the region
        copies = [parent]
        for node in nodes:
            chain = list(outward(node.scope))[::-1]
            own = chain[_shared_length(chain, outside) :]
            kept = _shared_length(own, originals)
            originals, copies = own, copies[: kept + 1]
            for scope in own[kept:]:
                copies.append(replace(scope, parent=copies[-1], call=None))
            if node.kind == "cond":
                self._add_cond(node, copies[-1], chain)
            elif node.kind == "loop":
                self._add_loop(node, copies[-1], chain)
            else:
                self._append(self._copy(node, copies[-1]))

    def _add_cond(self, node: Node, parent: Scope | None, chain: list[Scope]) -> None:
        predicate = self.copied(node.args[0])
        headline = f"if {_condition(predicate)}".rstrip()
        scope = _enclosure("branch", headline, node, parent)
        before, results = self._writers, {}
        writers: list[Node] = []
        for title, arm in zip(REGION_TITLES["cond"], node.regions):
            self._writers = before.copy()  # neither arm sees what the other writes
            results[title] = self._add_region(arm, title, node, scope, chain)
            writers += self._writers_of(self.copied(node.writes))
        self._writers = before
        end = self._junction(node, scope, "end if", predicate=predicate, **results)
        end.after = tuple(dict.fromkeys(writers))
        self._append(end)

    def _add_loop(self, node: Node, parent: Scope | None, chain: list[Scope]) -> None:
        (body,), (predicate, initial) = node.regions, self.copied(node.args[:2])
        condition = _condition(predicate)
        scope = _enclosure("loop", f"while {condition}" if condition else "loop", node, parent)
        start = self._junction(node, scope, "start of pass", predicate=predicate, initial=initial)
        start.name = f"{node.name}:start"
        start.result = start.outputs = self.copied(body.parameters)
        self._append(start)
        goes_on, *carried = self._add_region(body, "body", node, scope, chain)
        end = self._junction(node, scope, "end of pass", predicate=goes_on, carried=tuple(carried))
        end.detail = "again, or leave"
        self._append(end)

    def _add_region(
        self, region: Region, title: str, owner: Node, scope: Scope, chain: list[Scope]
    ) -> Any:
        """Returns its results. A region with no calls is one box, which they pass through."""
        results = self.copied(region.results)
        if region.nodes:
            self.add(region.nodes, _enclosure("region", title, owner, scope), chain)
            return results
        empty = self._junction(owner, scope, title, results=results)
        empty.name, empty.detail, empty.writes = f"{owner.name}:{title}", "makes no calls", ()
        passed = {value: replace(value, same=None, base=None) for value in empty.inputs}
        empty.result = empty.outputs = tuple(passed.values())
        self._append(empty)
        given = (*results, *self.copied(owner.writes))
        return tuple(passed[each] if type(each) is Value else each for each in given)

    def _junction(self, owner: Node, scope: Scope, headline: str, **arguments: object) -> Junction:
        """It stands for the writes in the regions, as their owner does."""
        outputs, writes = self.copied((owner.outputs, owner.writes))
        junction = Junction(owner.name, "op", owner.target, headline=headline)
        junction.args, junction.names = tuple(arguments.values()), tuple(arguments)
        if writes:
            junction.kwargs = {"written": writes}
        junction.result, junction.outputs, junction.writes = outputs, outputs, writes
        junction.scope, junction.source = scope, owner.source
        return junction

    def _append(self, node: Node) -> None:
        """The recorded `after`s hold only for the path that one run took."""
        node.after = tuple(dict.fromkeys([*node.after, *self._writers_of(node.inputs)]))
        for root in {value.root for value in node.writes}:
            self._writers[root] = (*self._writers.get(root, ()), node)
        for value in values_made(node):
            value.node, self._writes_before[value] = node, len(self._writers.get(value.root, ()))
        self.nodes.append(node)

    def _writers_of(self, values: Iterable[Value]) -> Iterator[Node]:
        """The last to write each tensor since it was made, and the last to write its memory."""
        for value in values:
            later = self._writers.get(value.root, ())[self._writes_before.get(value, 0) :]
            yield from [writer for writer in later if value in writer.writes][-1:]
            yield from later[-1:]

    def _copy(self, node: Node, scope: Scope | None) -> Node:
        fields = ("args", "kwargs", "result", "outputs", "writes")
        trees = {name: self.copied(getattr(node, name)) for name in fields}
        inner = tuple(self._copy(part, scope) for part in node.inner)
        copy = replace(node, scope=scope, inner=inner, after=(), forward=None, **trees)
        if node.target in _ADDED and node.source and node.source in self._users_places:
            copy.source = node.source._replace(span=None)  # that text is another call's
        return copy


def _enclosure(look: Any, headline: str, owner: Node, parent: Scope | None) -> Enclosure:
    return Enclosure("function", "", parent, look=look, headline=headline, place=owner.source)


def _condition(predicate: object) -> str:
    """The expression that gave it, or an empty string."""
    if not isinstance(predicate, Value):
        return ""
    maker = predicate.node
    if short_name(maker.target) == "bool" and maker.inputs:
        maker = maker.inputs[0].node
    if maker.target is None:
        return maker.name
    text = "" if isinstance(maker, Junction) else headlines.of_node(maker)
    if text == short_name(maker.target):
        return ""
    return f"…{text}" if text.startswith(".") else text


def _shared_length(chain: list[Scope], other: list[Scope]) -> int:
    """Each run of the program has scopes of its own for the same calls."""
    is_one_run = bool(chain and other) and _root(chain[0]) is _root(other[0])
    for i, (a, b) in enumerate(zip(chain, other)):
        if not (a is b if is_one_run else (a.name, a.source) == (b.name, b.source)):
            return i
    return min(len(chain), len(other))


def _root(scope: Scope) -> Scope:
    return list(outward(scope))[-1]
