"""Turns a recording into the one routine that replays it: stages, checks, undo records, effects and the result."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.graph import Node, Value, Varies
from graphtap.graph.ir import values_made, values_used
from graphtap.lowering import Segment, can_lower
from graphtap.lowering.calls import is_about_numbers
from graphtap.monitor import Recording, Step
from graphtap.monitor.steps import PROGRAM, values_in
from graphtap.monitor.tensors import history_changed_by
from graphtap.replay.autograd_stages import cut, hidden_writes, is_eligible
from graphtap.replay.calls import Emitter, placeholder
from graphtap.replay.journal import Journal, versions_after
from graphtap.replay.options import Options
from graphtap.replay.other_threads import branch_after_change, require_lone_thread
from graphtap.replay.routine import Registers, apply_anyway, assemble, in_order
from graphtap.replay.schedule import Placement, Stage, early_numbers, schedule
from graphtap.replay.stages import BackendStage, DifferentiableStage

_FOR_BACKWARD = (torch.Tensor.retain_grad, torch.Tensor.register_hook)  # done with, once backward is in the graph


@dataclass(slots=True)
class Failure:
    """A replay that stopped before its commit point. At a fork, `carried` is what a branch needs to go on."""

    node: Node | None
    error: BaseException | None
    carried: list[Any] | None = None


class FixedSizesNeededError(NotReplayableError):
    """The same program could be replayed if no size were left open."""


def needs_autograd(node: Node) -> bool:
    values = (*node.outputs, *(node.inputs if node.writes or not node.outputs else ()))
    return node.mode.grad and any(value.requires_grad for value in values)


def runnable(recording: Recording, nodes: Sequence[Node]) -> Iterator[Node]:
    """The calls among the nodes. Where autograd has no use for a Function, its forward's calls take its place."""
    for node in nodes:
        is_inlined = recording.differentiates or not needs_autograd(node)
        if node.kind == "function" and is_inlined and "failed" not in node.marks:
            yield from runnable(recording, node.inner)
        elif node.target is not None and not (recording.differentiates and node.target in _FOR_BACKWARD):
            yield node


def vet(recording: Recording) -> None:
    """Raise if a recording, sound as far as Python goes, still cannot be replayed."""
    nodes = list(runnable(recording, recording.graph.nodes))
    early, commit = set(early_numbers(nodes)), None
    for node in nodes:
        calls = (node, *node.walk())
        if "irreversible" in node.marks:
            commit = commit or node
        check = next((call for call in calls if call.kind == "check" or "failed" in call.marks), None)
        if commit and check and node not in early:
            cause = f"the program depends on a value that is known only after {commit.name}, which cannot be undone"
            raise _refusal(check.inputs, cause, check, "Compile the parts before and after it separately.")
        if "unpacked" in node.marks or (node.phase == "backward" and not node.inner):
            if any(value.varies for value in (*node.inputs, *node.outputs) if value.is_tensor):
                remedy = "Multiply by a mask rather than select with it, or call backward outside."
                raise _refusal((*node.inputs, *node.outputs), "backward's sizes depend on the data", node, remedy)
            if node.inner and ("opaque" in node.marks or (node.kind == "function")):
                raise _refusal((), f"the program uses what {node.name} computed on the way", node, "")


def _refusal(values: Sequence[Value], cause: str, node: Node, remedy: str) -> NotReplayableError:
    is_about_sizes = max((value.varies for value in values), default=Varies.NEVER) is Varies.WITH_INPUTS
    return (FixedSizesNeededError if is_about_sizes else NotReplayableError)(cause, place=node.source, remedy=remedy)


class Plan:
    """Replays a recording from node number `start`, given the objects that its guards loaded and the `carried` values.

    At each check in `forks`, everything before it has run and nothing after, and the values named there are at hand.
    """

    def __init__(
        self,
        recording: Recording,
        options: Options,
        start: int,
        carried: Sequence[Value],
        forks: Mapping[Node, Sequence[Value]],
    ) -> None:
        self._recording, self._options, self._forks = recording, options, forks
        graph = recording.graph
        emit = self._emit = Emitter(recording, graph.mode)
        emit.bindings |= recording.sources
        self.loaded = loaded_by_guards(recording)
        parameters = [placeholder() for _ in carried]
        for value, parameter in zip(carried, parameters):
            emit.bind(value, parameter)
        self._inputs = [emit.journal, *self.loaded, *parameters]
        self._final = values_in([recording.result, *(effect.step for effect in recording.effects)])
        self._views_of_leaves = {value.node for value in self._final if value.requires_grad}
        self._written = {value.root for node in graph.nodes for value in node.writes}
        self._keeps_autograd = not recording.differentiates and options.level != "module"
        self._hidden = hidden_writes(graph.nodes) if self._keeps_autograd else set()
        self._overtaken: set[Stage] = set()  # later stages write what the gradients of these depend on
        self._saved: set[Value] = set()
        self._kept: dict[Step, Sequence[Value]] = {}
        self._commit: int | None = None  # how many steps come before the commit point
        self._reached: dict[Step, int] = {}
        self._stages: dict[Step, BackendStage] = {}
        self._build(start)
        self.run = self._assemble()
        self.is_settled = not self._stages

    @property
    def notes(self) -> list[str]:
        return [stage.note for stage in self._stages.values() if stage.note]

    def settle(self) -> None:
        """Once the stages have run, the routine can call what they compiled directly."""
        for step, stage in self._stages.items():
            step.function = stage.shortcut
        self.run, self.is_settled = self._assemble(), True

    def _assemble(self) -> Any:
        emit, kept, forks = self._emit, self._kept, self._forks
        undoable = set(in_order(emit.steps[: self._commit], self._inputs, emit.bindings))
        nodes, reached, effects = emit.nodes, self._reached, self._recording.effects

        def fail(step: Step, error: BaseException | None, read: Registers) -> Failure:
            if step not in undoable:
                apply_anyway([effect.step for effect in effects if effect.after <= reached.get(step, -1)], read)
                place = nodes[step].source if step in nodes else None
                raise error or NotReplayableError("a call gave a result of another form than before", place=place)
            is_fork = step in kept and error is None
            return Failure(nodes.get(step), error, list(map(read, forks[nodes[step]])) if is_fork else None)

        return assemble(self._inputs, emit.steps, self._recording.result, fail, emit.bindings, kept)

    def _build(self, start: int) -> None:
        recording, emit = self._recording, self._emit
        self._early = early_numbers(list(runnable(recording, recording.graph.nodes)))
        emit.calls(self._early)
        stages, outputs = self._divide(start)
        if risk := branch_after_change(node for stage, _ in stages for node in stage.nodes):
            emit.add(require_lone_thread, *risk)
        drawing = next((stage for stage, _ in stages if any("random" in node.marks for node in stage.nodes)), None)
        for stage, position in stages:
            if stage is drawing and self._commit is None:
                self._save_generators()
            first = len(emit.steps)
            if self._commit is None and "irreversible" in stage.nodes[0].marks:
                self._commit = first
            self._stage(stage, outputs[stage], stage is stages[-1][0])
            self._reached.update(dict.fromkeys(emit.steps[first:], position))
        emit.switch(emit.ambient)
        self._commit = len(emit.steps) if self._commit is None else self._commit
        emit.steps += [effect.step for effect in recording.effects]

    def _divide(self, start: int) -> tuple[list[tuple[Stage, int]], dict[Stage, set[Value]]]:
        """The scheduled stages in their pieces, and what each must hand on. That is worked out from the last."""
        needed = {value.first for value in (*self._final, *(v for vs in self._forks.values() for v in vs))}
        stages: list[tuple[Stage, int]] = []
        outputs: dict[Stage, set[Value]] = {}
        later: set[Value] = set()  # the memory that later stages write
        hidden: set[Value] = set()  # the part of it that autograd is not told of
        for whole, position in reversed(list(self._schedule(start))):
            for stage in reversed(self._pieces(whole, needed)):
                outputs[stage] = _last_versions(stage.nodes, needed)
                used = {value.first for node in stage.nodes for value in values_used(node)}
                made = {value for node in stage.nodes for value in values_made(node)}
                written = {value.root for node in stage.nodes for value in node.writes}
                views = {value.root for value in outputs[stage] if value.requires_grad and value.base}
                if {value.root for value in used - made} & (later - written) or made & hidden or views & later:
                    self._overtaken.add(stage)
                needed |= used
                later |= written
                hidden.update(v.root for node in stage.nodes if not history_changed_by(node) for v in node.writes)
                stages.append((stage, position))
        return stages[::-1], outputs

    def _schedule(self, start: int) -> Iterator[tuple[Stage, int]]:
        """The stages, each with a number of nodes that have run before it.

        After a commit point no stage spans an effect, so that a failure says which effects were due.
        """
        recording, early = self._recording, set(self._early)
        due = {effect.after for effect in recording.effects}
        region, position, is_committed = list[Node](), start, False
        for index, outer in list(enumerate(recording.graph.nodes))[start:]:
            calls = [node for node in runnable(recording, [outer]) if node not in early]
            for node in [None, *calls] if is_committed and index in due else calls:
                if node and not ("irreversible" in node.marks or node in self._forks or index == start > 0):
                    region.append(node)
                    continue
                yield from ((stage, position) for stage in schedule(region, self._place, self._is_ordered))
                region, position = [], index
                if node:
                    is_committed |= "irreversible" in node.marks
                    yield Stage(None, [node]), index
        yield from ((stage, position) for stage in schedule(region, self._place, self._is_ordered))

    def _pieces(self, stage: Stage, needed: set[Value]) -> list[Stage]:
        is_for_backend = self._keeps_autograd and stage.placement and self._options.backend != "reference"
        if is_for_backend and sum(value.requires_grad for value in _last_versions(stage.nodes, needed)) > 1:
            return [Stage(stage.placement, nodes) for nodes in cut(stage.nodes, needed)]
        return [stage]

    def _place(self, node: Node) -> Placement:
        is_view_of_leaf = node in self._views_of_leaves and not node.mode.grad  # which requires grad all the same
        if self._keeps_autograd and (is_view_of_leaf or (node.kind == "function" and needs_autograd(node))):
            return None
        if node in self._hidden and node.mode.grad:  # a backend's write would be one that autograd sees
            return None
        return self._emit.mode_of(node) if can_lower(node) else None

    def _is_ordered(self, node: Node) -> bool:
        """Autograd adds up gradients in the order in which their nodes were made."""
        return "random" in node.marks or (not self._recording.differentiates and needs_autograd(node))

    def _save_generators(self) -> None:
        drawn = [node for node in self._recording.graph.nodes if "random" in node.marks]
        devices = {value.device for node in drawn for value in (*node.outputs, *node.writes) if value.device}
        defaults = [torch.default_generator if d.type == "cpu" else d for d in devices if d.type != "meta"]
        if generators := [*defaults, *self._recording.generators]:
            self._emit.add(Journal.save_generators, self._emit.journal, *generators)

    def _stage(self, stage: Stage, outputs: set[Value], is_last: bool) -> None:
        emit, nodes = self._emit, stage.nodes
        backend = self._backend_for(stage, outputs)
        writes_at_its_end = backend and self._options.backend != "reference" and self._options.level == "aten"
        if self._commit is None and not (writes_at_its_end and is_last):
            self._save_outside([value for node in nodes for value in node.writes])
        elif self._commit is None and any(node.writes for node in nodes) and self._changes_more():
            emit.add(_C.hold_interrupts, True)  # these writes cannot be undone, so the rest has to follow them
        if backend is None:
            emit.calls(nodes)
            if nodes[0] in self._forks:
                self._kept[emit.steps[-1]] = self._forks[nodes[0]]
            return
        emit.switch(backend.segment.mode)
        tensors, bumps = self._uneven_bumps(backend.segment)
        versions = emit.add(versions_after, bumps, tensors) if bumps else None
        step = emit.add(backend.run, *backend.segment.inputs)
        if versions:
            emit.add(torch._C._autograd._unsafe_set_version_counter, tensors, versions)
        self._stages[step] = backend
        for index, value in enumerate(backend.segment.outputs):
            emit.bind(value, emit.add(operator.getitem, step, index))

    def _changes_more(self) -> bool:
        recording = self._recording
        return bool(recording.effects or self._saved or any("random" in node.marks for node in recording.graph.nodes))

    def _uneven_bumps(self, segment: Segment) -> tuple[Step, tuple[int, ...]]:
        """A backend writes each input once. These are the inputs whose version eager would move by another amount."""
        total: Counter[Value] = Counter()
        for node in segment.nodes:
            total.update(self._recording.bumps.get(node, ()))
        uneven = {value: count for value, count in total.items() if count != 1}
        return Step(_C.make_tuple, tuple(uneven)), tuple(uneven.values())

    def _backend_for(self, stage: Stage, outputs: set[Value]) -> BackendStage | None:
        nodes = stage.nodes
        kind: type[BackendStage] = BackendStage
        if stage.placement is None or all(map(is_about_numbers, nodes)):
            return None
        segment = Segment.of([*self._sizes_for(nodes), *nodes], outputs, stage.placement, self._recording.graph.tensors)
        if self._keeps_autograd and _passes_on_history(segment):
            if self._options.backend == "reference" or stage in self._overtaken or not is_eligible(segment):
                return None
            kind = DifferentiableStage
        changed = {value.root for node in nodes for value in node.writes}
        written = [i for i, value in enumerate(segment.inputs) if value.root in changed]
        frozen = [i for i, value in enumerate(segment.inputs) if self._is_frozen(value)]
        return kind(self._recording, segment, self._options, frozen, written)

    def _is_frozen(self, value: Value) -> bool:
        is_state = value.node.kind in ("parameter", "constant") and value.root not in self._written
        return self._options.freeze and is_state

    def _sizes_for(self, nodes: list[Node]) -> list[Node]:
        """Early nodes that a stage repeats, so that its backend sees which sizes its numbers are."""
        from_sizes: set[Value] = set()
        for node in self._early:
            if any(value.is_tensor or value in from_sizes for value in node.inputs):
                from_sizes.update(node.outputs)
        wanted, repeated = {value for node in nodes for value in node.inputs} & from_sizes, list[Node]()
        for node in reversed(self._early):
            if not wanted.isdisjoint(node.outputs) and can_lower(node):
                repeated.append(node)
                wanted.update(from_sizes.intersection(node.inputs))
        return repeated[::-1]

    def _save_outside(self, written: list[Value]) -> None:
        """A write through a view is undone by way of every outside tensor on that memory."""
        memories = {value.root for value in written} - self._saved
        self._saved |= memories
        if tensors := [value for value in self._recording.sources if value.is_tensor and value.root in memories]:
            self._emit.add(Journal.save_tensors, self._emit.journal, *tensors)


def _passes_on_history(segment: Segment) -> bool:
    """Whether autograd's record of these calls can matter afterwards."""
    leaving = {value.root for value in (*segment.inputs, *segment.outputs)}
    is_written = any(value.root in leaving for node in segment.nodes for value in history_changed_by(node))
    return is_written or (segment.mode.grad and any(value.requires_grad for value in segment.outputs))


def loaded_by_guards(recording: Recording) -> list[Step]:
    """The guards whose results the plan needs."""
    guards, found = set(recording.guards), dict[Step, None]()
    pending = [recording.result, *recording.sources.values(), *recording.generators]
    pending += [effect.step for effect in recording.effects]
    seen = set[Step]()
    while pending:
        step = pending.pop()
        if type(step) is Step and step not in seen:
            seen.add(step)
            if step in guards or step is PROGRAM:
                found[step] = None
            else:
                pending += step.args
    return list(found)


def _last_versions(nodes: list[Node], needed: set[Value]) -> set[Value]:
    """For each needed object that these nodes make, its latest Value."""
    made = [value for node in nodes for value in values_made(node)]
    objects = needed.intersection(made)
    return set({value.first: value for value in made if value.first in objects}.values())
