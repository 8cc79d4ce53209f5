"""A graph with regions as one straight list of calls, to be drawn. It cannot be run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from graphtap.graph.ir import Graph, Node, Scope, Value, all_nodes, outward, values_made
from graphtap.graph.printer import REGION_TITLES
from graphtap.graph.trees import map_tree

G = TypeVar("G", bound=Graph)


def flattened(graph: G) -> G:
    """Each region becomes a scope. Its owner follows it, as a call that takes its results."""
    if not graph.has_regions:
        return graph
    flattener = _Flattener(graph)
    flattener.add(graph.nodes, None, [])
    return replace(
        graph,
        nodes=flattener.nodes,
        arguments=flattener.copied(graph.arguments),
        tensors={flattener.copied(value): tensor for value, tensor in graph.tensors.items()},
    )


class _Flattener:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._values: dict[Value, Value] = {}
        for node in all_nodes(graph.nodes):
            parameters = (value for region in node.regions for value in region.parameters)
            self._values |= {value: replace(value) for value in (*values_made(node), *parameters)}
        for value in self._values.values():
            value.base, value.same = self.copied((value.base, value.same))

    def copied(self, tree: object) -> Any:
        return map_tree(lambda leaf: self._values[leaf] if type(leaf) is Value else leaf, tree)

    def add(self, nodes: list[Node], parent: Scope | None, outside: list[Scope]) -> None:
        """`parent` stands for the region, and for the scopes `outside` it."""
        entered: list[tuple[Scope, Scope]] = []  # those of the last node, each with its copy
        for node in nodes:
            chain = list(outward(node.scope))[::-1]
            own = chain[_shared_length(chain, outside) :]
            del entered[_shared_length(own, [original for original, _ in entered]) :]
            copies = [copy for _, copy in entered]
            for scope in own[len(entered) :]:
                copies.append(replace(scope, parent=copies[-1] if copies else parent, call=None))
            entered = list(zip(own, copies))
            innermost = copies[-1] if copies else parent
            if node.regions:
                self._add_regions(node, innermost, chain)
            else:
                self._append(node, innermost)

    def _add_regions(self, node: Node, scope: Scope | None, chain: list[Scope]) -> None:
        call = replace(node, kind="op", regions=(), writes=())
        scope = Scope("function", "if" if node.kind == "cond" else "while", scope, "", node.source)
        if node.kind == "loop":
            parameters = node.regions[0].parameters
            start = replace(call, name=f"{node.name}:start", args=node.args[:2])
            self._append(replace(start, result=parameters, outputs=parameters), scope)
        for title, region in zip(REGION_TITLES[node.kind], node.regions):
            self.add(region.nodes, Scope("function", title, scope, "", node.source), chain)
        results = tuple(region.results for region in node.regions)
        self._append(replace(call, args=(node.args[0], results), names=None), scope)

    def _append(self, node: Node, scope: Scope | None) -> None:
        self.nodes.append(copy := self._copy(node, scope))
        for value in values_made(copy):
            value.node = copy

    def _copy(self, node: Node, scope: Scope | None) -> Node:
        fields = ("args", "kwargs", "result", "outputs", "writes")
        inner = tuple(self._copy(part, scope) for part in node.inner)
        trees = {name: self.copied(getattr(node, name)) for name in fields}
        return replace(node, scope=scope, inner=inner, after=(), **trees)


def _shared_length(chain: list[Scope], other: list[Scope]) -> int:
    """Each run of the program has scopes of its own for the same calls."""
    is_one_run = bool(chain and other) and _root(chain[0]) is _root(other[0])
    for i, (a, b) in enumerate(zip(chain, other)):
        if not (a is b if is_one_run else (a.name, a.source) == (b.name, b.source)):
            return i
    return min(len(chain), len(other))


def _root(scope: Scope) -> Scope:
    return list(outward(scope))[-1]
