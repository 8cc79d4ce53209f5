"""Moves checks ahead of a backward that reduces gradients, after which a replay cannot give up.

An optimizer's checks are about its step counts, and have nothing to do with that backward.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphtap.graph import Node, Value
from graphtap.graph.ir import values_made, values_used
from graphtap.lowering.calls import is_about_numbers
from graphtap.monitor import Recording
from graphtap.monitor.state.steps import Effect
from graphtap.monitor.tensors.backward_call import RunBackward
from graphtap.replay.failures import can_fail
from graphtap.replay.replayable import early_calls, needs_autograd


def move_checks_before_reduction(recording: Recording) -> None:
    """Each check is taken in turn, so that traces which part at one agree in all before it."""
    nodes = recording.graph.nodes
    commit = next((i for i, node in enumerate(nodes) if "irreversible" in node.marks), None)
    later = [] if commit is None else nodes[commit:]
    # Any other call that cannot be undone could change anything.
    others = [n for n in later if "irreversible" in n.marks and type(n.target) is not RunBackward]
    if commit is None or others:
        return
    needs = _dependencies(later)
    # Backward may read any of this, and the nodes after it may read what it makes.
    touched = {value.root for node in nodes[: commit + 1] for value in _tensors_of(node)}
    moved: dict[Node, None] = {}
    early = set(early_calls(recording))  # which come first anyway
    for check in (node for node in later if node.kind == "check" and node not in early):
        wanted = _closure(check, needs, moved)
        if not all(_can_move(node, touched, recording) for node in wanted):
            return
        moved.update(dict.fromkeys(wanted))
    written_early = _written_early(later, moved)
    if _passes_a_failure(later[1:], moved) or written_early is None:
        return
    recording.written_early = written_early
    stayed = [node for node in later if node not in moved]
    places = [commit]  # where each place between the later nodes is now
    count = commit + len(moved)
    for node in later:
        count += node not in moved
        places.append(count)
    nodes[commit:] = [*moved, *stayed]
    recording.effects[:] = [
        effect if effect.after <= commit else Effect(places[effect.after - commit], effect.step)
        for effect in recording.effects
    ]


def _written_early(nodes: Sequence[Node], moved: dict[Node, None]) -> dict[Node, set[Value]] | None:
    """What has to be restored if each backward fails. None if that would undo too much."""
    found: dict[Node, set[Value]] = {}
    pending: set[Value] = set()
    for node in reversed(nodes):
        if type(node.target) is RunBackward:
            found[node] = set(pending)
        elif node in moved:
            written = {value.root for value in node.writes}
            if any(written & restored for restored in found.values()):
                return None
            pending |= written
    return found


def _passes_a_failure(nodes: Sequence[Node], moved: dict[Node, None]) -> bool:
    """Whether a write would come before a call whose error, in eager, prevents it."""
    numbers = {value for node in nodes for value in node.outputs if not value.is_tensor}
    last = max((i for i, node in enumerate(nodes) if node.writes and node in moved), default=0)
    passed = (node for node in nodes[:last] if node.target is not None and node not in moved)
    return any(can_fail(node, numbers) for node in passed if not is_about_numbers(node))


def _tensors_of(node: Node) -> list[Value]:
    if node.target is None:
        return []
    return [value for value in (*values_used(node), *values_made(node)) if value.is_tensor]


def _dependencies(nodes: Sequence[Node]) -> dict[Node, tuple[int, set[Node]]]:
    """Each node's position, and the earlier ones that it has to follow."""
    makers: dict[Value, Node] = {}
    users: dict[Value, Node] = {}  # the latest, by memory
    needs = {}
    for position, node in enumerate(nodes):
        memories = {value.root for value in _tensors_of(node)}
        before = {makers.get(value) for value in values_used(node)} | {*map(users.get, memories)}
        needs[node] = position, {other for other in before if other}
        makers.update(dict.fromkeys(values_made(node), node))
        users.update(dict.fromkeys(memories, node))
    return needs


def _closure(
    check: Node, needs: dict[Node, tuple[int, set[Node]]], moved: dict[Node, None]
) -> list[Node]:
    found, pending = set(), [check]
    while pending:
        if (node := pending.pop()) not in found and node not in moved:
            found.add(node)
            pending += needs[node][1]
    return sorted(found, key=lambda node: needs[node][0])


def _can_move(node: Node, touched: set[Value], recording: Recording) -> bool:
    if node.marks - {"opaque"} or needs_autograd(node) or node in recording.clock_reads:
        return False
    return touched.isdisjoint(value.root for value in _tensors_of(node))
