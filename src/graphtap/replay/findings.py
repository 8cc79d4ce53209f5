"""The facts that `explain` reports, as text and as a page."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from graphtap.analysis.units import plural
from graphtap.graph import Varies
from graphtap.graph.printer import show_leaf
from graphtap.replay import time_report
from graphtap.replay.inner import InnerFrame, InnerFrames
from graphtap.replay.misses import Miss, named
from graphtap.replay.names import module_paths, program_name
from graphtap.replay.replayer import Replayer
from graphtap.replay.time_report import Seconds, running_time, seconds_on
from graphtap.replay.trace import Trace
from graphtap.runtime.timesheet import Activity

_MOST_SPECIALISED = 5


class InnerPart(NamedTuple):
    """A module or a function that is replayed on its own, or several layers that are alike."""

    name: str
    summary: str
    replayers: list[Replayer]


class Findings:
    """`own` has the replayers of the program's own calls. A script has none."""

    def __init__(self, program: object, within: InnerFrames, own: list[Replayer]) -> None:
        self.program, self.options, self.own = program, within.options, own
        self.seconds = _seconds(within)
        self._within = within
        self._frames = [each for each in [*within.frames.values()] if not each.replayer.is_trivial]
        inner = [frame.replayer for frame in self._frames]
        self._replayers = [*own, *inner]
        self.refusals = sum((replayer.statistics.refusals for replayer in own), Counter[Miss]())
        for replayer in inner:
            # A first call often sets things up, which is no reason to list a frame.
            if 2 * replayer.statistics.hits < calls_of([replayer]):
                self.refusals |= replayer.statistics.refusals
        self.misses = sum((each.statistics.misses for each in self._replayers), Counter[Miss]())

    @property
    def has_own_backend(self) -> bool:
        return not isinstance(self.options.backend, str)

    def time_summary(self) -> Iterator[str]:
        return time_report.summary(self.seconds, has_own_backend=self.has_own_backend)

    def advice(self) -> Iterator[str]:
        return time_report.advice(
            self.seconds,
            is_compiling=any(map(_is_compiling, traces_of(self._replayers))),
            is_native=self.options.backend == "native",
        )

    def headlines(self) -> Iterator[str]:
        name, own = program_name(self.program), self.own
        methods = {
            method: use.calls_with_modules
            for method, use in [*self._within.methods.items()]
            if method and use.calls_with_modules
        }
        for method, calls in methods.items():
            how = "as Python around the modules it calls"
            yield f"{name}.{method}: {plural(calls, 'call')}, {how}."
        if calls_of(own) or not methods:
            yield f"{name}: {counts(own)}."
        for replayer in own:
            statistics, has_traces = replayer.statistics, bool(replayer.cache.roots)
            if has_traces and not statistics.hits and statistics.recordings == 1:
                yield "The first call is recorded; the next one like it will be replayed."
            if has_traces and replayer.budget.is_spent(statistics.hits):
                yield "Too many recordings had no hit, so calls that miss now run as Python."

    def inner_parts(self) -> list[InnerPart]:
        """Those that took the most time come first."""
        paths, total = module_paths(self.program), running_time(self.seconds)
        alike: dict[str, dict[Replayer, str]] = {}
        for frame in self._frames:
            if frame.replayer.statistics.hits:
                name = _name(frame, paths)
                pattern = re.sub(r"(?<![^.])\d+(?=[. ])", "*", name)
                alike.setdefault(pattern, {})[frame.replayer] = name
        rows = []
        for pattern, members in alike.items():
            spent = sum(running_time(seconds_on(each.statistics.timesheet)) for each in members)
            name, *other_names = set(members.values())
            share = f", {min(spent / total, 1):.0%} of the time" if total else ""
            summary = counts([*members]) + share
            rows.append((spent, InnerPart(pattern if other_names else name, summary, [*members])))
        rows.sort(key=lambda row: (row[0], row[1].name), reverse=True)
        return [part for _, part in rows]


def calls_of(replayers: Sequence[Replayer]) -> int:
    statistics = (replayer.statistics for replayer in replayers)
    return sum(each.hits + each.recordings + each.python_runs for each in statistics)


def traces_of(replayers: Sequence[Replayer]) -> list[Trace]:
    return [trace for replayer in replayers for trace in replayer.cache.all_traces()]


def counts(replayers: Sequence[Replayer]) -> str:
    hits = sum(replayer.statistics.hits for replayer in replayers)
    calls, traces = plural(calls_of(replayers), "call"), plural(len(traces_of(replayers)), "trace")
    return f"{hits:,} of {calls} replayed, {traces}"


def describe_trace(trace: Trace) -> Iterator[str]:
    """Its counts, and then any remarks."""
    recording = trace.recording
    nodes = recording.graph.nodes
    checks = [node for node in nodes if node.kind == "check"]
    numbers = [
        (trace.hits, "hit"),
        (sum(node.kind in ("op", "extension", "function") for node in nodes), "call"),
        (len(recording.guards), "guard"),
        (len(checks), "check"),
        (len(recording.effects), "effect"),
    ]
    branch = f", a branch from {nodes[trace.start].source}" if trace.parent else ""
    yield ", ".join(plural(*number) for number in numbers) + branch
    specialised = [
        node
        for node in checks
        if node.args[0].varies is Varies.WITH_INPUTS and type(node.args[1]) in (int, float)
    ]
    for node in specialised[:_MOST_SPECIALISED]:
        yield f"{named(node.args[0])} is specialised to {show_leaf(node.args[1])} at {node.source}"
    if executable := trace.wiring.executable:
        yield from executable.notes


def _seconds(within: InnerFrames) -> Seconds:
    """Methods that run no model, such as one that saves it, are left out."""
    seconds = seconds_on(within.timesheet)
    for use in [*within.methods.values()]:
        if not use.calls_with_modules:
            rest = seconds[Activity.PYTHON] - use.timesheet.seconds(Activity.PYTHON)
            seconds[Activity.PYTHON] = max(rest, 0.0)
    return seconds


def _name(frame: InnerFrame, paths: dict[int, str]) -> str:
    owner = frame.owner
    if isinstance(owner, CodeType):
        name = frame.name.rpartition("<locals>.")[2]
        return f"{name} ({owner.co_filename}:{owner.co_firstlineno})"
    path, cls = paths.get(id(owner)), type(owner).__name__
    return f"{path} ({cls})" if path else cls


def _is_compiling(trace: Trace) -> bool:
    executable = trace.wiring.executable
    return executable is not None and executable.is_compiling()
