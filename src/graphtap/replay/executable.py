"""The one routine that replays a trace: its stages and checks, what it takes to undo them, its
effects and result.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.graph import Node, Value
from graphtap.monitor import Recording, Step
from graphtap.monitor.state.gradients import discard_gradient
from graphtap.monitor.state.steps import PROGRAM
from graphtap.replay.calls import Emitter, PartlyDoneError, placeholder
from graphtap.replay.failures import can_fail
from graphtap.replay.journal import Journal, versions_after
from graphtap.replay.options import Options
from graphtap.replay.other_threads import branch_after_change, require_lone_thread
from graphtap.replay.partition import PlannedStage, partition
from graphtap.replay.replayable import calls_to_make, early_calls
from graphtap.replay.routine import Registers, apply_anyway, assemble, in_order
from graphtap.replay.stage_backends import StageBackends
from graphtap.replay.stages import BackendStage
from graphtap.replay.subclass_versions import SubclassVersions
from graphtap.runtime import spares
from graphtap.runtime.memory import release_free_heap
from graphtap.runtime.timesheet import Activity

Forks = Mapping[Node, Sequence[Value]]


@dataclass(slots=True)
class Failure:
    """A replay that stopped before its commit point.

    At a fork, `carried` is what a branch needs to go on.
    """

    node: Node | None
    error: BaseException | None
    carried: list[object] | None = None


class Executable:
    """Replays a recording from node number `start`.

    `run` takes a Journal, the objects that the guards loaded, and those for the `carried` values.
    At each check in `forks`, everything before it has run and nothing after, and the values named
    there are at hand.
    """

    def __init__(
        self,
        recording: Recording,
        options: Options,
        start: int,
        carried: Sequence[Value],
        forks: Forks,
    ) -> None:
        self._recording, self._forks = recording, forks
        for_branches = [value for values in forks.values() for value in values]
        stages = partition(recording, options, start, forks, for_branches)
        self._steps = _StepWriter(recording, options, carried, forks)
        self._steps.write(stages, is_branch=start > 0)
        self.run = self._assemble(is_settled=False)
        self.is_settled = not self._steps.backends

    @property
    def notes(self) -> list[str]:
        stages = self._steps.backends.values()
        notes = [f"some calls are made one by one: {stage.note}" for stage in stages if stage.note]
        return [*notes, *dict.fromkeys(note for stage in stages for note in stage.backend_notes)]

    @property
    def stages(self) -> list[tuple[list[Node], BackendStage | None, Activity | None]]:
        """Each stage's calls, its backend if it has one, and what its time counts toward."""
        return self._steps.stages

    def is_compiling(self) -> bool:
        return any(backend.is_compiling() for backend in self._steps.backends.values())

    def settle(self) -> None:
        """Once the stages have their plans, the routine can call those directly."""
        if not all(backend.is_settled for backend in self._steps.backends.values()):
            return
        for step, backend in self._steps.backends.items():
            step.function = backend.shortcut
        if self._steps.emit.trims:
            release_free_heap()
        self.run, self.is_settled = self._assemble(is_settled=True), True

    def _assemble(self, *, is_settled: bool) -> _C.Routine:
        written, forks, effects = self._steps, self._forks, self._recording.effects
        emit = written.emit
        undoable = set(in_order(emit.steps[: written.undoable_count], written.inputs, emit.env))

        def fail(step: Step, error: BaseException | None, read: Registers) -> Failure:
            node = emit.nodes.get(step)
            is_undoable = step in undoable
            if isinstance(error, PartlyDoneError):
                is_undoable, error = False, error.error
            if not is_undoable:
                position = written.positions.get(step, -1)
                apply_anyway([effect.step for effect in effects if effect.after <= position], read)
                cause = "a call gave a result of another form than before"
                raise error or NotReplayableError(cause, place=node and node.source)
            if node and error is None and step in written.kept_at_forks:
                return Failure(node, None, [read(value) for value in forks[node]])
            return Failure(node, error)

        result = self._recording.result
        steps = [step for step in emit.steps if step not in emit.trims or not is_settled]
        return assemble(written.inputs, steps, result, fail, emit.env, written.kept_at_forks)


class _StepWriter:
    """Writes the steps of the stages, with those that save what an undo would need."""

    def __init__(
        self, recording: Recording, options: Options, carried: Sequence[Value], forks: Forks
    ) -> None:
        self._recording, self._options, self._forks = recording, options, forks
        self._stage_backends = StageBackends(recording, options)
        self._saved: set[Value] = set()
        self._is_committed = False
        self.emit = Emitter(recording, recording.graph.mode)
        self.emit.env |= recording.sources
        self.inputs = [self.emit.journal, *loaded_by_guards(recording)]
        for value in carried:
            self.inputs.append(placeholder())
            self.emit.bind(value, self.inputs[-1])
        self.undoable_count = 0  # how many steps come before the commit point
        # How many of the graph's nodes have run when a step does.
        self.positions: dict[Step, int] = {}
        self.backends: dict[Step, BackendStage] = {}
        self.stages: list[tuple[list[Node], BackendStage | None, Activity | None]] = []
        self.kept_at_forks: dict[Step, Sequence[Value]] = {}

    def write(self, stages: list[PlannedStage], *, is_branch: bool) -> None:
        emit = self.emit
        emit.run(early_calls(self._recording))
        if self._options.freeze and self._recording.subclasses:
            emit.add(SubclassVersions().pass_on, *self._recording.subclasses)
        if risk := branch_after_change(node for stage in stages for node in stage.nodes):
            emit.add(require_lone_thread, *risk)
        discarded = _discarded_at_once(self._recording)
        if discarded and not is_branch:  # that cannot be undone, so Ctrl-C waits for the call's end
            emit.add(_C.hold_interrupts, True)
            emit.add(Journal.empty_gradients, emit.journal, *discarded)
            if self._options.backend != "native":  # no other takes them
                emit.add(spares.drop)
        past_failure = _past_failure(stages)
        first_to_draw = next((stage for stage in stages if _draws(stage.nodes)), None)
        for stage in stages:
            if stage is first_to_draw and not self._is_committed:
                self._save_generators()
            first = len(emit.steps)
            if "irreversible" in stage.nodes[0].marks:
                self._commit_for_good()
            self._write_stage(stage, may_commit=stage in past_failure, is_last=stage is stages[-1])
            self.positions.update(dict.fromkeys(emit.steps[first:], stage.position))
        emit.switch(emit.ambient)
        self._commit()
        if discarded:
            emit.add(spares.drop)
        emit.steps += [effect.step for effect in self._recording.effects]

    def _commit(self) -> None:
        if not self._is_committed:
            self._is_committed, self.undoable_count = True, len(self.emit.steps)

    def _commit_for_good(self) -> None:
        """The next call may wait for another process, so Ctrl-C must not wait for it."""
        if not self._is_committed:
            self._commit()
            self.emit.add(_C.hold_interrupts, False)

    def _write_stage(self, stage: PlannedStage, *, may_commit: bool, is_last: bool) -> None:
        backend = self._stage_backends.backend_for(stage)
        if (activity := self._stage_backends.activity_of(stage, backend)) is not None:
            self.emit.add(_C.spend_time_on, activity)
        self.stages.append((stage.nodes, backend, activity))
        if not self._is_committed:
            is_functional = self._options.backend != "reference" and self._options.level == "aten"
            if backend and is_functional and may_commit and self._written_by(stage):
                backend.is_final = True  # it writes only once nothing can fail
                self._hold_interrupts(is_last=is_last)
            else:
                self._save_written_tensors(stage)
        if backend:
            self._write_backend_call(backend)
            if backend.is_final:
                self._commit()
            return
        if memories := self._recording.written_early.get(stage.nodes[0]):
            self.emit.add(Journal.restore_on_error, self.emit.journal, *self._outside(memories))
        self.emit.run(stage.nodes)
        if memories:
            self.emit.add(Journal.restore_on_error, self.emit.journal)
        if stage.nodes[0] in self._forks:
            self.kept_at_forks[self.emit.steps[-1]] = self._forks[stage.nodes[0]]

    def _hold_interrupts(self, *, is_last: bool) -> None:
        """The final stage cannot be undone, so whatever else the call changes has to follow."""
        recording = self._recording
        changes_more = recording.effects or self._saved or _draws(recording.graph.nodes)
        if changes_more or not is_last:
            self.emit.add(_C.hold_interrupts, True)

    def _save_written_tensors(self, stage: PlannedStage) -> None:
        if tensors := [value for value in self._written_by(stage) if value not in self._saved]:
            self._saved.update(tensors)
            self.emit.add(Journal.save_tensors, self.emit.journal, *tensors)

    def _written_by(self, stage: PlannedStage) -> list[Value]:
        return self._outside({value.root for node in stage.nodes for value in node.writes})

    def _outside(self, memories: set[Value]) -> list[Value]:
        """A write through a view counts for every outside tensor on that memory."""
        return [x for x in self._recording.sources if x.is_tensor and x.root in memories]

    def _save_generators(self) -> None:
        drawing = [node for node in self._recording.graph.nodes if "random" in node.marks]
        devices = {value.device for node in drawing for value in (*node.outputs, *node.writes)}
        generators: list[object] = []
        for device in devices:
            if device and device.type != "meta":
                generators.append(torch.default_generator if device.type == "cpu" else device)
        generators += self._recording.generators
        if generators:
            self.emit.add(Journal.save_generators, self.emit.journal, *generators)

    def _write_backend_call(self, backend: BackendStage) -> None:
        emit, segment = self.emit, backend.segment
        emit.switch(segment.mode)
        # A backend writes each input once, and eager may move a version counter by another amount.
        bumps: Counter[Value] = Counter()
        for node in segment.nodes:
            bumps.update(self._recording.bumps.get(node, ()))
        uneven = {value: count for value, count in bumps.items() if count != 1}
        tensors = Step(_C.make_tuple, tuple(uneven))
        versions = emit.add(versions_after, tuple(uneven.values()), tensors) if uneven else None
        emit.make_room_for(segment.outputs)
        step = emit.add(backend.run, *segment.inputs)
        if versions:
            emit.add(torch._C._autograd._unsafe_set_version_counter, tensors, versions)
        self.backends[step] = backend
        for index, value in enumerate(segment.outputs):
            emit.bind(value, emit.add(operator.getitem, step, index))


def _past_failure(stages: Sequence[PlannedStage]) -> set[PlannedStage]:
    """The stages after which nothing can fail. Reading a loss with `item`, for one, cannot."""
    found: set[PlannedStage] = set()
    for stage in reversed(stages):
        found.add(stage)
        if any(map(can_fail, stage.nodes)):
            break
    return found


def _discarded_at_once(recording: Recording) -> list[object]:
    """The tensors whose gradients the program discards before any call that can fail.

    It would get that far again after an undo, so it would never miss what they held.
    """
    discards = [effect for effect in recording.effects if effect.step.function is discard_gradient]
    if not discards:
        return []
    early, nodes, safe = set(early_calls(recording)), recording.graph.nodes, 0
    while safe < discards[-1].after:
        calls = calls_to_make(recording, [nodes[safe]])
        if any(can_fail(call) for call in calls if call not in early):
            break
        safe += 1
    return [effect.step.args[0] for effect in discards if effect.after <= safe]


def _draws(nodes: Sequence[Node]) -> bool:
    return any("random" in node.marks for node in nodes)


def loaded_by_guards(recording: Recording) -> list[Step]:
    """The guards whose results the replay needs."""
    guards = set(recording.guards)
    found: dict[Step, None] = {}
    seen: set[Step] = set()
    pending = [recording.result, *recording.sources.values(), *recording.generators]
    pending += recording.subclasses
    pending += [effect.step for effect in recording.effects]
    while pending:
        step = pending.pop()
        if type(step) is not Step or step in seen:
            continue
        seen.add(step)
        if step in guards or step is PROGRAM:
            found[step] = None
        else:
            pending += step.args
    return list(found)
