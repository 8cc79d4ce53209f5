"""The records that make up an outline."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Literal, NamedTuple

from graphtap.graph import Node, Scope, Source, Value
from graphtap.graph.ir import Phase
from graphtap.viewer.outline import headlines

Look = Literal[
    # One call, or no call.
    "input", "output", "state", "op", "aten", "extension", "function", "check",
    # Groups: a module's call, a function's, a phase, a stretch of a long list.
    "module", "call", "phase", "part",
    # A cond or a loop holds its regions, arms or a body, and the junctions where paths meet.
    "branch", "loop", "region", "junction",
    # A repeat's children are its instances; a round is an instance that has no scope of its own.
    "repeat", "round",
    # On the page of `explain`: code that was not replayed.
    "python",
]  # fmt: skip
Flow = Value | Node  # what an edge carries; a node stands for the memory that it wrote

# As an edge's end, the border of the group; as a port, none: the edge stops at the child's border.
FRAME = -1
READS, WRITES = 1, 2


@dataclass(eq=False)
class State:
    """Tensors that a call changes and that outlive it, such as a KV cache or a momentum."""

    name: str
    # The tensors that each member has been. There are several if the program replaces it.
    members: dict[Hashable, list[Value]] = field(default_factory=dict)
    # What its members are called, where they differ.
    fields: dict[str, None] = field(default_factory=dict)


class Edge(NamedTuple):
    """Between children of one group, by index.

    A port is one of a group's numbered ways in, or out.
    """

    source: int
    source_port: int
    target: int
    target_port: int
    flows: tuple[Flow, ...] = ()
    access: int = 0  # READS and WRITES, where the target is state

    @property
    def label(self) -> str:
        return headlines.of_values(filter(None, map(value_of, self.flows)))


@dataclass(eq=False, slots=True)
class Item:
    """One box in a picture. It covers calls that ran one after another."""

    look: Look
    headline: str
    detail: str = ""
    name: str = ""  # the node's name, or the module's whole path
    phase: Phase = "forward"
    source: Source | None = None
    node: Node | None = None
    scope: Scope | None = None
    forward: Node | Scope | None = None  # in a backward pass: the call that it differentiates
    parameter: str = ""  # in an optimizer's step: the name of the one parameter that it is for
    children: list[Item] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    # What it reads and writes with no edge to show for it.
    tags: list[str] = field(default_factory=list)
    tagged: tuple[Flow, ...] = ()  # those of its needs that have a tag, and no edge
    label: str = ""  # the shape and dtype of what leaves it
    odd: tuple[int, ...] = ()  # of a repeat: the instances that differ from most
    key: Hashable = None  # equal for items that could be instances of one repeat
    form: int = 0  # a hash of its ops and the shapes of its parameters
    exact: int = 0  # and of all shapes and arguments
    needs: dict[Flow, None] = field(default_factory=dict)  # from outside it
    # What it gives to later items, with the position of the last use.
    gives: dict[Flow, int] = field(default_factory=dict)
    states: dict[State, int] = field(default_factory=dict)
    weights: frozenset[Value] = frozenset()
    end: int = 0  # the position of its last call
    calls: int = 0
    flops: int = 0
    memory: int = 0

    @property
    def parameters(self) -> int:
        return sum(prod(value.shape) for value in self.weights)

    @property
    def typical(self) -> int:
        """Of a repeat: the instance to show first."""
        return next(index for index in range(len(self.children)) if index not in self.odd)

    @property
    def shown(self) -> Item:
        """The group whose children appear when this one opens."""
        return self.children[self.typical] if self.look == "repeat" else self

    def walk(self) -> Iterator[Item]:
        pending = [self]
        while pending:
            yield (item := pending.pop())
            pending += reversed(item.children)

    def first_reader(self, flow: Flow) -> Node | None:
        item: Item | None = self
        while item and not item.node:
            item = next((child for child in item.children if flow in child.needs), None)
        return item.node if item else None

    def adopt(self, children: list[Item]) -> Item:
        """Take these children, and their totals."""
        self.children = children
        self.end = max(child.end for child in children)
        made: dict[Flow, int] = {}
        for child in children:
            self.needs.update({flow: None for flow in child.needs if flow not in made})
            made |= child.gives
            for state, access in child.states.items():
                self.states[state] = self.states.get(state, 0) | access
            self.calls += child.calls
            self.flops += child.flops
            self.memory += child.memory
        if self.phase == "optimizer":
            names = {child.parameter for child in children if child.states or child.parameter}
            self.parameter = names.pop() if len(names) == 1 else ""
        self.gives = {flow: last for flow, last in made.items() if last > self.end}
        self.weights = frozenset().union(*(child.weights for child in children))
        self.form = hash(tuple(child.form for child in children))
        self.exact = hash(tuple(child.exact for child in children))
        return self


def maker_of(flow: Flow) -> Node:
    return flow.node if isinstance(flow, Value) else flow


def value_of(flow: Flow) -> Value | None:
    return flow if isinstance(flow, Value) else next(iter(flow.writes), None)
