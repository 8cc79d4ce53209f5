"""Decides how a stage runs: by a backend, by a backend under an autograd node, or call by call."""

from __future__ import annotations

from graphtap.graph import Node, Value
from graphtap.lowering import Segment, can_lower
from graphtap.lowering.calls import is_about_numbers
from graphtap.monitor import Recording
from graphtap.monitor.tensors.backward_call import runs_autograd
from graphtap.monitor.tensors.mutations import history_changed_by
from graphtap.replay.autograd_stages import is_eligible
from graphtap.replay.differentiable import result_position
from graphtap.replay.options import Options
from graphtap.replay.partition import PlannedStage, keeps_autograd
from graphtap.replay.replayable import early_calls, needs_autograd
from graphtap.replay.stages import BackendStage, DifferentiableStage
from graphtap.runtime.timesheet import Activity


class StageBackends:
    def __init__(self, recording: Recording, options: Options) -> None:
        self._recording, self._options = recording, options
        self._early = early_calls(recording)
        self._mutated = {value.root for node in recording.graph.nodes for value in node.writes}
        # The early numbers that are computed from tensors' sizes.
        self._from_sizes: set[Value] = set()
        for node in self._early:
            if any(value.is_tensor or value in self._from_sizes for value in node.inputs):
                self._from_sizes.update(node.outputs)

    def backend_for(self, stage: PlannedStage) -> BackendStage | None:
        """None if its calls are made one by one."""
        recording, options = self._recording, self._options
        if stage.placement is None or all(map(is_about_numbers, stage.nodes)):
            return None
        nodes = [*self._size_computations_for(stage.nodes), *stage.nodes]
        segment = Segment.of(nodes, stage.outputs, stage.placement, recording.graph.tensors)
        mutated = {value.root for node in stage.nodes for value in node.writes}
        written = [
            position for position, value in enumerate(segment.inputs) if value.root in mutated
        ]
        frozen = [
            position for position, value in enumerate(segment.inputs) if self._is_frozen(value)
        ]
        if not (keeps_autograd(recording, options) and _passes_on_history(segment)):
            return BackendStage(recording, segment, options, frozen, written)
        if options.backend == "reference" or stage.has_autograd_hazard or not is_eligible(segment):
            return None
        if any(value.varies or not value.is_tensor for value in segment.inputs):
            segment.differentiated = result_position(segment)
        elif segment.mode.autocast:
            return None
        return DifferentiableStage(recording, segment, options, frozen, written)

    def activity_of(self, stage: PlannedStage, backend: BackendStage | None) -> Activity | None:
        """What its time counts toward. None if it is too short to be worth a look at the clock."""
        if backend and self._options.backend != "reference":
            return Activity.NATIVE
        if all(map(is_about_numbers, stage.nodes)):
            return None
        if runs_autograd(stage.nodes[0]):
            return Activity.AUTOGRAD
        is_recorded = not self._recording.differentiates and any(map(needs_autograd, stage.nodes))
        return Activity.AUTOGRAD if is_recorded else Activity.ATEN

    def _is_frozen(self, value: Value) -> bool:
        is_state = value.node.kind in ("parameter", "constant")
        return self._options.freeze and is_state and value.root not in self._mutated

    def _size_computations_for(self, nodes: list[Node]) -> list[Node]:
        """Early nodes that a stage repeats, so that its backend sees which sizes its
        numbers are.
        """
        wanted = {value for node in nodes for value in node.inputs} & self._from_sizes
        repeated: list[Node] = []
        for node in reversed(self._early):
            if not wanted.isdisjoint(node.outputs) and can_lower(node):
                repeated.append(node)
                wanted.update(self._from_sizes.intersection(node.inputs))
        return repeated[::-1]


def _passes_on_history(segment: Segment) -> bool:
    """Whether autograd's record of these calls can matter afterwards."""
    if segment.mode.grad and any(value.requires_grad for value in segment.outputs):
        return True
    visible = {value.root for value in (*segment.inputs, *segment.outputs)}
    return any(
        value.root in visible for node in segment.nodes for value in history_changed_by(node)
    )
