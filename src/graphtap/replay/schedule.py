"""Divides a trace's nodes into stages: those that a backend takes in one piece, and calls made one
by one.

Nodes are reordered, as far as their data, memory and random numbers allow, so that few stages are
needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from graphtap.graph import Mode, Node, Value
from graphtap.graph.ir import values_made, values_used
from graphtap.lowering.calls import is_about_numbers

Placement = Mode | None  # the mode in which a backend may take a node; None if it has to be called


@dataclass(eq=False)
class Stage:
    placement: Placement
    nodes: list[Node]


@dataclass(eq=False)
class _Unit:
    """A call, with the questions about its results and the checks on them."""

    nodes: list[Node]
    index: int
    followers: set[_Unit] = field(default_factory=set)


def early_numbers(nodes: Iterable[Node]) -> list[Node]:
    """The arithmetic and checks that need only a call's inputs, and so can come before everything
    else.
    """
    early: list[Node] = []
    known: set[Value] = set()
    for node in nodes:
        is_ready = all(value in known or value.node.kind == "input" for value in node.inputs)
        if is_ready and is_about_numbers(node) and not node.marks:
            early.append(node)
            known.update(node.outputs)
    return early


def schedule(
    nodes: Sequence[Node], place: Callable[[Node], Placement], ordered: Callable[[Node], bool]
) -> list[Stage]:
    """Each node goes as late as it can, so that checks come before the work that they would waste.

    Nodes for which `ordered` is true keep their order among themselves.
    """
    units = _units(nodes)
    _link(units, ordered)
    placements: list[Placement] = [None]  # from the last stage to the first
    where: dict[_Unit, int] = {}
    for unit in reversed(units):
        wanted = {place(node) for node in unit.nodes}
        placement = wanted.pop() if len(wanted) == 1 else None
        earliest = max((where[follower] for follower in unit.followers), default=0)
        if any(node.kind == "check" for node in unit.nodes) and len(placements) > 1:
            earliest = max(earliest, 1)
        index = next(
            (i for i in range(earliest, len(placements)) if placements[i] == placement),
            len(placements),
        )
        placements[index : index + 1] = [placement]
        where[unit] = index
    stages = [Stage(placement, []) for placement in placements]
    for unit in units:
        stages[where[unit]].nodes += unit.nodes
    return [stage for stage in reversed(stages) if stage.nodes]


def _units(nodes: Sequence[Node]) -> list[_Unit]:
    units: list[_Unit] = []
    makers: dict[Value, _Unit] = {}
    for node in nodes:
        owners = [makers[value] for value in node.inputs if value in makers]
        if owners and is_about_numbers(node) and not node.marks:
            unit = max(owners, key=lambda owner: owner.index)
            unit.nodes.append(node)
        else:
            units.append(unit := _Unit([node], len(units)))
        makers.update(dict.fromkeys(values_made(node), unit))
    return units


def _link(units: list[_Unit], ordered: Callable[[Node], bool]) -> None:
    makers: dict[Value, _Unit] = {}
    writers: dict[Value, _Unit] = {}
    readers: dict[Value, list[_Unit]] = {}
    previous: _Unit | None = None
    for unit in units:
        used = [value for node in unit.nodes for value in values_used(node)]
        before = [makers.get(value) for value in used] + [writers.get(value.root) for value in used]
        for value in used:
            readers.setdefault(value.root, []).append(unit)
        for node in unit.nodes:
            # What an opaque call does to its arguments, such as requires_grad_(), is not among its
            # writes.
            changed = node.inputs if "opaque" in node.marks and not node.inner else node.writes
            for memory in (value.root for value in changed):
                before += readers.pop(memory, ())
                writers[memory] = unit
            makers.update(dict.fromkeys(values_made(node), unit))
        if any(map(ordered, unit.nodes)):
            before.append(previous)
            previous = unit
        for other in before:
            if other is not None and other is not unit:
                other.followers.add(unit)
