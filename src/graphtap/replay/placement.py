"""Where each call of a trace runs, for the page of `explain`."""

from __future__ import annotations

from graphtap.backends.cpu import toolchain
from graphtap.backends.cpu.attribution import plan_steps
from graphtap.errors import GraphtapError
from graphtap.replay.options import Options
from graphtap.replay.stages import BackendStage, DifferentiableStage
from graphtap.replay.trace import Trace
from graphtap.runtime.exclusion import exclusively
from graphtap.runtime.timesheet import Activity
from graphtap.viewer.report import Place, TracedPart

_IN_NO_STEP = "It is a view, or its result is a constant, known already or never used."


def add_places(part: TracedPart, trace: Trace, options: Options) -> None:
    """A branch has the first calls of its parent, which runs them."""
    if trace.parent:
        _add_parents_places(part, trace, trace.parent, options)
    executable = trace.wiring.executable
    if executable is None:
        part.notes.append("It has not been replayed yet.")
        return
    for nodes, stage, activity in executable.stages:
        is_native = options.backend == "native" and toolchain.is_available()
        if stage and stage.has_plan and is_native and options.passes:
            why = "Its kernels cannot be listed, since passes have changed its graph."
            part.places |= dict.fromkeys(nodes, ("native", why))
        elif stage and stage.has_plan and is_native:
            _add_plan(part, stage)
        else:
            part.places |= dict.fromkeys(nodes, _place(stage, activity, options))
    for node in trace.recording.graph.nodes:
        if node.kind == "check" or (node.target is not None and node not in part.places):
            part.places[node] = "free", ""


def _add_parents_places(part: TracedPart, branch: Trace, parent: Trace, options: Options) -> None:
    trunk = TracedPart("", parent.recording.graph, [])
    add_places(trunk, parent, options)
    twins = dict(zip(trunk.graph.nodes[: branch.start], part.graph.nodes))
    part.places |= {twins[node]: place for node, place in trunk.places.items() if node in twins}
    for name, nodes in trunk.kernels:
        if shared := [twins[node] for node in nodes if node in twins]:
            part.kernels.append((name, shared))


def _place(
    stage: BackendStage | None, activity: Activity | None, options: Options
) -> tuple[Place, str]:
    if stage is None or options.backend == "reference":
        if activity is None:
            return "free", ""
        place: Place = "autograd" if activity is Activity.AUTOGRAD else "aten"
        return place, "It is made as a call of its own, as in eager."
    if stage.has_plan and options.backend != "native":
        return "backend", ""
    place = "autograd" if isinstance(stage, DifferentiableStage) else "aten"
    if stage.note:
        return place, f"Its stage is made call by call: {stage.note}"
    return place, "Its stage has no kernels yet."


def _add_plan(part: TracedPart, stage: BackendStage) -> None:
    nodes = {node.name: node for node in stage.segment.nodes}
    try:
        with exclusively():
            steps = plan_steps(stage.segment, stage.frozen)
    except GraphtapError as error:  # it was compiled for other sizes than the recorded ones
        why = f"Its kernels cannot be listed: {error.cause}"
        part.places |= dict.fromkeys(nodes.values(), ("native", why))
        return
    part.places |= dict.fromkeys(nodes.values(), ("free", _IN_NO_STEP))
    for step in sorted(steps, key=lambda step: not step.is_kernel):
        calls = [nodes[name] for name in step.calls if name in nodes]
        if not step.is_kernel:
            why = f"The plan calls ATen for {step.name}, for which it has no kernel."
            part.places |= dict.fromkeys(calls, ("aten", why))
            continue
        part.places |= dict.fromkeys(calls, ("native", ""))
        # A plan that saves values for backward may be fused in another way.
        if calls and not isinstance(stage, DifferentiableStage):
            part.kernels.append((step.name, calls))
