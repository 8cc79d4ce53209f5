"""Groups a graph's calls by phase, module and Python function."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile

from graphtap.analysis import costs, units
from graphtap.graph import Graph, Node, Scope, Value
from graphtap.graph.ir import Phase
from graphtap.graph.signatures import short_name
from graphtap.graph.trees import leaves, named_leaves
from graphtap.viewer.outline import headlines
from graphtap.viewer.outline.flows import Flows
from graphtap.viewer.outline.items import Flow, Item, Look, maker_of
from graphtap.viewer.outline.regions import Enclosure, Junction
from graphtap.viewer.outline.repeats import arrange
from graphtap.viewer.outline.tags import place_states
from graphtap.viewer.outline.wiring import wire

MOST_LEVELS = 48  # scopes nested deeper, as by recursion, are not groups of their own
_MOST_ENDS = 6  # inputs, or outputs, drawn one by one
_DECORATOR = re.compile(r"<locals>\.\w*(wrap|decorat|inner)\w*$")
_LOOKS: dict[str, Look] = {
    "op": "op",
    "extension": "extension",
    "function": "function",
    "check": "check",
}


@dataclass(eq=False)
class _Stretch:
    """One backward pass, or one step of an optimizer."""

    phase: Phase


# A node here groups the backward ops that differentiate it.
_Path = tuple[Scope | _Stretch | Node, ...]


def outline(graph: Graph) -> Item:
    return outline_of(Flows(graph))


def outline_of(flows: Flows) -> Item:
    return _Builder(flows).root()


class _Builder:
    def __init__(self, flows: Flows) -> None:
        self._flows = flows
        self._graph = graph = flows.graph
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._chains: dict[Scope | None, tuple[Scope, ...]] = {None: ()}

    def root(self) -> Item:
        body = self._items(list(self._paths()), 0)
        while len(body) == 1 and body[0].look in ("module", "call") and not body[0].node:
            body = body[0].children
        root = Item("call", self._graph.name or "recording")
        if children := [*self._inputs(), *body, *self._outputs()]:
            place_states(root.adopt(children), self._flows)
            wire(root, self._flows)
        return root

    def _chain(self, scope: Scope | None) -> tuple[Scope, ...]:
        unknown = []
        while scope and scope not in self._chains:
            unknown.append(scope)
            scope = scope.parent
        chain = self._chains[scope]
        for inner in reversed(unknown):
            is_decorator = inner.kind == "function" and _DECORATOR.search(inner.name)
            is_shown = len(chain) < MOST_LEVELS and not is_decorator
            chain = self._chains[inner] = (*chain, inner) if is_shown else chain
        return chain

    def _paths(self) -> Iterator[tuple[Node, _Path]]:
        calls = [n for n in self._graph.nodes if n.target is not None and not self._is_silent(n)]
        for phase, stretch in groupby(calls, key=lambda node: node.phase):
            if phase == "forward":
                yield from ((node, self._chain(node.scope)) for node in stretch)
            else:
                yield from self._phase_paths(list(stretch))

    def _is_silent(self, node: Node) -> bool:
        """A question about a size whose answer no node uses, or a parameter's first appearance."""
        if node.kind != "op" or node.inner or not node.outputs:
            return False
        if node.outputs[0].is_tensor:
            return node.outputs[0].same is None and costs.is_held(node.outputs[0])
        is_query = short_name(node.target) in ("size", "getattr", "len", "numel", "stride", "dim")
        return is_query and not self._used([*node.outputs])

    def _phase_paths(self, nodes: list[Node]) -> Iterator[tuple[Node, _Path]]:
        """A backward op has its forward op's scope, but belongs where `backward` was called."""
        caller = self._chain(nodes[0].scope)
        if nodes[0].forward:
            caller = tuple(takewhile(lambda scope: scope.kind == "function", caller))
        path: _Path = (*caller, _Stretch(nodes[0].phase))
        base = path
        for node in nodes:
            # Any other stores the gradient that was just computed.
            if node.forward or node.phase == "optimizer":
                chain = self._chain(node.scope)
                shared = sum(
                    1 for _ in takewhile(lambda pair: pair[0] is pair[1], zip(caller, chain))
                )
                path = (*base, *chain[shared:], *([node.forward] if node.forward else []))
            yield node, path

    def _items(self, paths: list[tuple[Node, _Path]], depth: int) -> list[Item]:
        items: list[Item] = []
        for owner, run in groupby(
            paths, key=lambda pair: pair[1][depth] if depth < len(pair[1]) else None
        ):
            if owner is None:
                items += (self._call(node) for node, _ in run)
            else:
                items.append(_group(owner, self._items(list(run), depth + 1)))
        return arrange(items)

    def _call(self, node: Node) -> Item:
        item, inputs = _op(node, headlines.of_node(node)), node.inputs
        item.name, item.end, item.calls = node.name, self._positions[node], 1
        item.needs, item.states = self._flows.needs[node], self._flows.states.get(node, {})
        item.gives = self._used([*item.gives, node])
        if node.phase == "forward" and not self._is_setup(node):
            item.weights = frozenset(v.first for v in inputs if costs.is_weight(self._graph, v))
        item.forward = node.forward
        if node.phase == "optimizer":
            item.parameter = self._parameter_for([*inputs, *node.outputs])
        elif node.phase == "backward" and len(node.outputs) == 1 and node.outputs[0].label:
            item.detail = headlines.last_words(node.outputs[0].label)
        if isinstance(node, Junction):
            item.look, item.headline, item.detail = "junction", node.headline, node.detail
            item.memory = 0
        elif node.writes and not item.states:
            item.tags.append("writes in place")
        item.tags += sorted(node.marks & {"failed", "escape"})
        target = short_name(node.target)
        item.key = (target, node.source, node.phase)
        item.form = hash((target, tuple(sorted(value.shape for value in item.weights))))
        item.exact = hash(
            (item.form, _literals((node.args, node.kwargs)), tuple(v.shape for v in node.outputs))
        )
        return item

    def _is_setup(self, node: Node) -> bool:
        """Making, filling and loading a model compute nothing from its parameters.

        They only touch them, and stand-ins for them.
        """
        if self._flows.outermost_module(node.scope) or (node.scope is None and not node.writes):
            return False
        is_like = short_name(node.target).endswith("_like")
        return bool(node.writes) or not costs.memory(node) or is_like

    def _parameter_for(self, values: list[Value]) -> str:
        """The one parameter among these, or whose gradient or optimizer state they are."""
        names = set()
        for value in values:
            if costs.is_weight(self._graph, value):
                names.add(value.first.node.name)
            elif value.first in self._flows.labels or costs.is_held(value):
                names.add(self._flows.name_of(value).rpartition(".")[0])
        return names.pop() if len(names) == 1 else ""

    def _used(self, flows: list[Flow]) -> dict[Flow, int]:
        return {flow: self._flows.last_use[flow] for flow in flows if flow in self._flows.last_use}

    def _inputs(self) -> Iterator[Item]:
        """The arguments, and in a recorded block the tensors from outside it."""
        named = [
            (node.name if node.kind == "input" else "tensors", node.outputs[0])
            for node in self._graph.nodes
            if node.kind == "input"
            or (node.kind == "constant" and node.outputs[0] in self._flows.last_use)
        ]
        for name, values in _bundle(named, "inputs"):
            if values[0].node.kind == "input":
                yield self._input(name, "" if name.startswith("input") else "input", values)
            elif len(values) > 3:
                yield self._input("tensors", "from outside", values)
            else:
                yield from (self._input("tensor", "from outside", [value]) for value in values)

    def _input(self, headline: str, detail: str, values: list[Value]) -> Item:
        item = Item("input", headline, detail)
        item.gives = {value: self._flows.last_use.get(value, 0) for value in values}
        if len(values) == 1:
            item.node = node = values[0].node
            item.name = node.name if node.kind == "input" else ""
        return item

    def _outputs(self) -> Iterator[Item]:
        if self._graph.output is None:
            return
        node = self._graph.nodes[-1]
        for name, values in _bundle(list(named_leaves(self._graph.output, Value)), "outputs"):
            headline = name if name and not name[0].isdigit() else f"output {name}".rstrip()
            item = Item(
                "output",
                headline,
                ("output" if not headline.startswith("output") else ""),
                node.name,
            )
            tensors, memory = {v.first for v in values}, {v.root for v in values}
            item.needs = {
                flow: None
                for flow in self._flows.needs[node]
                if (isinstance(flow, Value) and flow.first in tensors)
                or any(written.root in memory for written in maker_of(flow).writes)
            }
            item.end = self._positions[node]
            yield item


def _bundle(named: list[tuple[str, Value]], everything: str) -> list[tuple[str, list[Value]]]:
    """The tensors of one argument, or of one field of the result, are drawn as one."""
    bundles: dict[str, list[tuple[str, Value]]] = {}
    for path, value in named:
        bundles.setdefault(path.partition(".")[0], []).append((path, value))
    if len(bundles) > _MOST_ENDS:
        return [(everything, [value for _, value in named])]
    return [
        (name if len(part) > 1 else part[0][0], [value for _, value in part])
        for name, part in bundles.items()
    ]


def _literals(tree: object) -> Hashable:
    return tuple(repr(leaf) for kind in (int, float, str) for leaf in leaves(tree, kind))


def _op(node: Node, headline: str) -> Item:
    """A call, which opens to what it ran unless that is a single op."""
    item = Item(_LOOKS[node.kind], headline, phase=node.phase, source=node.source, node=node)
    item.needs = dict.fromkeys(node.inputs)
    made = [value for op in node.walk() for value in op.outputs]
    item.gives = dict.fromkeys([*made, *node.outputs], 1)
    item.memory, item.flops = costs.memory(node), costs.flops(node)
    inner = [op for op in node.inner if op.target is not None]
    if node.kind in ("extension", "function"):
        item.detail = "extension" if node.kind == "extension" else "autograd.Function"
        item.headline = headlines.shorten(
            headlines.of_op(node) if node.kind == "extension" else node.target.__name__
        )
    elif len(inner) == 1 and short_name(inner[0].target) not in headline:
        item.detail = headlines.of_op(inner[0])
    if len(inner) > 1 or (inner and node.kind != "op"):
        _open_to_ops(item, inner)
    return item


def _open_to_ops(item: Item, ops: list[Node]) -> None:
    for op in ops:
        is_aten = item.look != "function" and not op.inner
        child = _op(op, headlines.of_op(op) if is_aten else headlines.of_node(op))
        child.look, child.key, child.calls = (
            "aten" if is_aten else child.look,
            (child.headline, op.source),
            1,
        )
        child.tags += ["writes in place"] if op.writes else []
        item.children.append(child)
    item.children = arrange(item.children)


def _group(owner: Scope | _Stretch | Node, children: list[Item]) -> Item:
    if isinstance(owner, _Stretch):
        return _phase_group(owner.phase, children)
    if isinstance(owner, Node):
        return _gradient_group(owner, children)
    if isinstance(owner, Enclosure):
        key = (owner.headline, owner.place)
        return Item(owner.look, owner.headline, source=owner.place, key=key).adopt(children)
    return _scope_group(owner, children)


def _phase_group(phase: Phase, children: list[Item]) -> Item:
    """If it is little more than one model's pass, it opens straight to that model's parts."""
    *others, last = children
    group = Item("phase", phase, phase=phase, source=children[0].source, key=phase)
    is_model = len(others) < 3 and last.look in ("module", "call") and last.scope
    group.adopt([*others, *last.children] if is_model and not last.node else children)
    group.detail = units.plural(group.calls, "op")
    group.forward = last.forward if is_model else None
    return group


def _gradient_group(forward: Node, children: list[Item]) -> Item:
    group = Item("call", headlines.of_node(forward), "gradient", phase="backward")
    group.source, group.forward = forward.source, forward
    group.key = (short_name(forward.target), forward.source, "backward")
    return group.adopt(children)


def _scope_group(owner: Scope, children: list[Item]) -> Item:
    first, is_alone = children[0], len(children) == 1
    if owner.kind == "function":
        if is_alone and (first.look in ("module", "call") or not first.children):
            return first
        group = Item("call", headlines.of_scope(owner), headlines.class_of(owner), owner.name)
        group.key = (owner.name, owner.source, first.phase)
    else:
        headline = headlines.of_scope(owner)
        detail = "" if headline.endswith(owner.type) else owner.type
        group = Item("module", headline, detail, owner.name)
        group.key = (owner.type, re.sub(r"\d+", "", owner.name), owner.source, first.phase)
    group.phase, group.source, group.scope = first.phase, owner.source, owner
    group.forward = owner if first.phase == "backward" else None
    only_calls_a_function = is_alone and first.look == "call"
    if only_calls_a_function and first.scope and first.headline != "forward()":
        group.detail = group.detail or first.headline
    group.adopt(first.children if only_calls_a_function else children)
    if is_alone and first.look == "op" and first.node and owner.kind == "module":
        _merge(group, first, first.node)
    return group


def _merge(module: Item, call: Item, node: Node) -> None:
    """A module that makes one call is that call, and opens straight to its ATen ops."""
    module.node, module.tags, module.children = node, call.tags, call.children
    if not module.children:
        _open_to_ops(module, [op for op in node.inner if op.target is not None])
