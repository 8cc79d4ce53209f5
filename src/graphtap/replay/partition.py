"""Divides a recording into stages, and works out what each has to hand on.

It runs and compiles nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from graphtap.graph import Node, Value
from graphtap.graph.devices import meets_the_host
from graphtap.graph.ir import values_made, values_used
from graphtap.lowering import can_lower
from graphtap.monitor import Recording
from graphtap.monitor.state.steps import values_in
from graphtap.monitor.tensors.backward_call import runs_autograd
from graphtap.monitor.tensors.in_order import InOrder
from graphtap.monitor.tensors.mutations import history_changed_by
from graphtap.replay.aliases import cut_before_aliased_writes
from graphtap.replay.autograd_stages import cut, hidden_writes
from graphtap.replay.calls import mode_at_replay
from graphtap.replay.layers import cut_between_layers
from graphtap.replay.options import Options
from graphtap.replay.recomputation import recomputation_starts
from graphtap.replay.replayable import calls_to_make, early_calls, needs_autograd
from graphtap.replay.schedule import Placement, Stage, schedule
from graphtap.replay.timing import timed_results, used_clock_reads


@dataclass(eq=False)
class PlannedStage:
    placement: Placement
    nodes: list[Node]
    position: int  # how many of the graph's nodes are sure to have run before it
    outputs: set[Value]  # what later stages, effects, branches or the result need
    # What it would save for backward is stale by the end of the call.
    has_autograd_hazard: bool = False


def keeps_autograd(recording: Recording, options: Options) -> bool:
    """Whether the replay has to leave autograd's history on its results."""
    return not recording.differentiates and options.level != "module"


def partition(
    recording: Recording,
    options: Options,
    start: int,
    forks: Collection[Node],
    for_branches: Iterable[Value],
) -> list[PlannedStage]:
    """The stages of the nodes from number `start` on.

    Each check in `forks` is a stage of its own.
    """
    final = values_in([recording.result, *(effect.step for effect in recording.effects)])
    placer = _Placer(recording, options, final)
    cuts_stages = keeps_autograd(recording, options) and options.backend != "reference"
    shares_layers = options.backend == "native" and options.level == "aten" and not options.passes
    needed = {value.first for value in (*final, *for_branches, *timed_results(recording))}
    planned: list[PlannedStage] = []
    for stage, position in reversed(list(_scheduled(recording, placer, start, forks, needed))):
        layers = [stage.nodes]
        if stage.placement and shares_layers:
            layers = cut_between_layers(stage.nodes, keeps_autograd=cuts_stages)
        for layer in reversed(layers):
            pieces = [layer]
            if stage.placement and recording.differentiates:
                pieces = list(cut_before_aliased_writes(layer))
            elif stage.placement and cuts_stages and _count_differentiable(layer, needed) > 1:
                pieces = list(cut(layer, needed))
            for nodes in reversed(pieces):
                outputs = _outputs(nodes, needed)
                planned.append(PlannedStage(stage.placement, nodes, position, outputs))
                needed |= {value.first for node in nodes for value in values_used(node)}
    planned.reverse()
    _mark_autograd_hazards(planned)
    return planned


class _Placer:
    """Says which calls a backend may take, and which have to keep their order."""

    def __init__(self, recording: Recording, options: Options, final: Sequence[Value]) -> None:
        self._recording = recording
        self._keeps_autograd = keeps_autograd(recording, options)
        self._differentiable_results = {value.node for value in final if value.requires_grad}
        self._hidden_writes = (
            hidden_writes(recording.graph.nodes) if self._keeps_autograd else set()
        )

    def place(self, node: Node) -> Placement:
        if self._keeps_autograd:
            # A view of a leaf requires grad even so.
            if node in self._differentiable_results and not node.mode.grad:
                return None
            if node.kind == "function" and needs_autograd(node):
                return None
            # A backend's write would be one that autograd sees.
            if node in self._hidden_writes and node.mode.grad:
                return None
        return mode_at_replay(self._recording, node) if can_lower(node) else None

    def is_ordered(self, node: Node) -> bool:
        """Draws are, and so is what autograd records: it adds up gradients in the order in which it
        did.
        """
        return "random" in node.marks or (
            not self._recording.differentiates and needs_autograd(node)
        )


def _scheduled(
    recording: Recording, placer: _Placer, start: int, forks: Collection[Node], needed: set[Value]
) -> Iterator[tuple[Stage, int]]:
    left_out = {*early_calls(recording), *_unused_random_states(recording, needed)}
    for nodes, position, is_barrier in _regions(recording, start, forks, left_out):
        stages = (
            [Stage(None, nodes)] if is_barrier else schedule(nodes, placer.place, placer.is_ordered)
        )
        for stage in stages:
            yield stage, position


def _unused_random_states(recording: Recording, needed: set[Value]) -> list[Node]:
    """The calls that save the generator's state for nobody. Each would end a stage."""
    calls = list(calls_to_make(recording, recording.graph.nodes))
    saves = [node for node in calls if node.target is torch.get_rng_state]
    if not saves:
        return []
    used = needed | {value.first for node in calls for value in values_used(node)}
    used.update(values_in(list(recording.contexts.values())))
    return [node for node in saves if used.isdisjoint(node.outputs)]


def _regions(
    recording: Recording, start: int, forks: Collection[Node], left_out: set[Node]
) -> Iterator[tuple[list[Node], int, bool]]:
    """Runs of calls that may be reordered, and the barriers between them, each with its position.

    After a commit point no run spans an effect, so that a failure says which effects were due.
    """
    recomputations = recomputation_starts(recording.graph.nodes)
    clocks = used_clock_reads(recording)
    effect_positions = {effect.after for effect in recording.effects}
    region: list[Node] = []
    position, is_committed = start, False
    for index, outer in enumerate(recording.graph.nodes[start:], start):
        if (is_committed and index in effect_positions) or outer in recomputations:
            yield region, position, False
            region, position = [], index
        for node in calls_to_make(recording, [outer]):
            if node in left_out:
                continue
            begins_branch = index == start and start > 0
            if _keeps_its_place(node) or node in forks or begins_branch or node in clocks:
                yield region, position, False
                yield [node], index, True
                region, position = [], index
                is_committed |= "irreversible" in node.marks
            else:
                region.append(node)
    yield region, position, False


def _keeps_its_place(node: Node) -> bool:
    if "irreversible" in node.marks or type(node.target) is InOrder:
        return True
    return runs_autograd(node) or meets_the_host(node)


def _outputs(nodes: list[Node], needed: set[Value]) -> set[Value]:
    """For each needed object that these nodes make, its latest Value."""
    made = [value for node in nodes for value in values_made(node)]
    objects = needed.intersection(made)
    return set({value.first: value for value in made if value.first in objects}.values())


def _count_differentiable(nodes: list[Node], needed: set[Value]) -> int:
    return sum(value.requires_grad for value in _outputs(nodes, needed))


def _mark_autograd_hazards(stages: list[PlannedStage]) -> None:
    mutated_later: set[Value] = set()
    mutated_without_autograd: set[Value] = set()
    for stage in reversed(stages):
        if runs_autograd(stage.nodes[0]):  # what is written after that is as if the caller had
            mutated_later, mutated_without_autograd = set(), set()
            continue
        made = {value for node in stage.nodes for value in values_made(node)}
        used = {value.first for node in stage.nodes for value in values_used(node)}
        inputs = {value.root for value in used - made}
        mutated_here = {value.root for node in stage.nodes for value in node.writes}
        differentiable_views = {
            value.root for value in stage.outputs if value.requires_grad and value.base
        }

        input_is_mutated_later = inputs & (mutated_later - mutated_here)
        result_is_mutated_untracked = made & mutated_without_autograd
        view_is_mutated_later = differentiable_views & mutated_later
        stage.has_autograd_hazard = bool(
            input_is_mutated_later or result_is_mutated_untracked or view_is_mutated_later
        )

        mutated_later |= mutated_here
        for node in stage.nodes:
            if not history_changed_by(node):
                mutated_without_autograd.update(value.root for value in node.writes)
