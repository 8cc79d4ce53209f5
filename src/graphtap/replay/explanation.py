"""What became of a compiled program's calls, and why."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, MethodType

from graphtap.analysis.units import plural
from graphtap.graph import Varies
from graphtap.graph.printer import printable, show_leaf
from graphtap.replay import time_report
from graphtap.replay.compiled import Compiled
from graphtap.replay.inner import InnerFrame, InnerFrames
from graphtap.replay.misses import Miss, named
from graphtap.replay.names import module_paths, program_name
from graphtap.replay.replayer import Replayer
from graphtap.replay.time_report import Seconds, running_time, seconds_on
from graphtap.replay.trace import Trace
from graphtap.runtime.timesheet import Activity

_MOST_SPECIALISED = 5
_MOST_ALIKE = 3  # changes of one guard
_MOST_FRAMES = 12


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. The counts are of the program's own calls, and the seconds cover all inside it."""

    hits: int  # calls that were replayed whole
    misses: int  # calls that ran as Python
    traces: int
    seconds: dict[str, float] = field(compare=False)  # by activity, added up over threads
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def explain(compiled: object) -> Explanation:
    """Where a compiled program's time went, and whether its calls were replayed; if not, the line,
    the reason and what to do.
    """
    if isinstance(compiled, MethodType):
        compiled = compiled.__func__
    if not isinstance(compiled, Compiled):
        raise TypeError(
            f"explain() takes what graphtap.compile returned, not a {type(compiled).__name__}"
        )
    state, program = compiled._graphtap, compiled.__wrapped__
    own = [replayer for replayer in (state.replayer, state.inner.own_forward) if replayer]
    seconds = _seconds(state.inner)
    if state.is_disabled:
        lines = [f"{program_name(program)}: replay is off, because GRAPHTAP_DISABLE is set."]
    else:
        lines = _report(program, state.inner, own)
    hits = sum(replayer.statistics.hits for replayer in own)
    return Explanation(
        hits=hits,
        misses=_calls(own) - hits,
        traces=len(_traces(own)),
        seconds={activity.name.lower(): spent for activity, spent in seconds.items()},
        _text="\n".join(map(printable, lines)),
    )


def explain_frames(frames: InnerFrames) -> str:
    """Of a script, which has no calls of its own."""
    return "\n".join(map(printable, _report(None, frames, [])))


def _seconds(within: InnerFrames) -> Seconds:
    """Methods that run no model, such as one that saves it, are left out."""
    seconds = seconds_on(within.timesheet)
    for use in [*within.methods.values()]:
        if not use.calls_with_modules:
            rest = seconds[Activity.PYTHON] - use.timesheet.seconds(Activity.PYTHON)
            seconds[Activity.PYTHON] = max(rest, 0.0)
    return seconds


def _report(program: object, within: InnerFrames, own: list[Replayer]) -> list[str]:
    seconds = _seconds(within)
    frames = [frame for frame in [*within.frames.values()] if not frame.replayer.is_trivial]
    inner = [frame.replayer for frame in frames]
    backend = within.options.backend
    lines = [*time_report.summary(seconds, has_own_backend=not isinstance(backend, str))]
    lines += time_report.advice(
        seconds,
        is_compiling=any(map(_is_compiling, _traces([*own, *inner]))),
        is_native=backend == "native",
    )
    if own:
        lines += [""] if lines else []
        lines += _headlines(program_name(program), within, own)
    # A first call often sets things up, which is no reason to speak of a frame that replays now.
    refused = [replayer for replayer in inner if 2 * replayer.statistics.hits < _calls([replayer])]
    refusals = sum((replayer.statistics.refusals for replayer in own), Counter[Miss]())
    for replayer in refused:
        refusals |= replayer.statistics.refusals
    misses = sum((each.statistics.misses for each in (*own, *inner)), Counter[Miss]())
    described = [
        line for number, trace in enumerate(_traces(own), 1) for line in _describe(number, trace)
    ]
    lines += _section("Replayed inside it:", [*_inside(program, frames, running_time(seconds))])
    lines += _section("Ran as Python because:", [*_reasons(refusals)])
    lines += _section("Recorded again because:", [*_reasons(misses)])
    return lines + _section("Traces:", described)


def _headlines(name: str, within: InnerFrames, own: list[Replayer]) -> Iterator[str]:
    methods = {
        method: use.calls_with_modules
        for method, use in [*within.methods.items()]
        if method and use.calls_with_modules
    }
    for method, calls in methods.items():
        yield f"{name}.{method}: {plural(calls, 'call')}, as Python around the modules it calls."
    if _calls(own) or not methods:
        yield f"{name}: {_counts(own)}."
    for replayer in own:
        statistics, has_traces = replayer.statistics, bool(replayer.cache.roots)
        if has_traces and not statistics.hits and statistics.recordings == 1:
            yield "The first call is recorded; the next one like it will be replayed."
        if has_traces and replayer.budget.is_spent(statistics.hits):
            yield "Too many recordings had no hit, so calls that miss now run as Python."


def _inside(program: object, frames: list[InnerFrame], total: float) -> Iterator[str]:
    """Repeated layers share a line. Those that took the most time come first."""
    paths = module_paths(program)
    named_frames = [(_name(f, paths), f.replayer) for f in frames if f.replayer.statistics.hits]
    alike: dict[str, dict[Replayer, str]] = {}
    for name, replayer in named_frames:
        alike.setdefault(re.sub(r"(?<![^.])\d+(?=[. ])", "*", name), {})[replayer] = name
    rows = []
    for pattern, members in alike.items():
        spent = sum(running_time(seconds_on(each.statistics.timesheet)) for each in members)
        name, *other_names = set(members.values())
        share = f", {min(spent / total, 1):.0%} of the time" if total else ""
        rows.append((spent, f"  {pattern if other_names else name}: {_counts([*members])}{share}"))
    rows.sort(reverse=True)
    yield from (line for _, line in rows[:_MOST_FRAMES])
    if len(rows) > _MOST_FRAMES:
        yield f"  and {len(rows) - _MOST_FRAMES:,} more"


def _name(frame: InnerFrame, paths: dict[int, str]) -> str:
    owner = frame.owner
    if isinstance(owner, CodeType):
        name = frame.name.rpartition("<locals>.")[2]
        return f"{name} ({owner.co_filename}:{owner.co_firstlineno})"
    path, cls = paths.get(id(owner)), type(owner).__name__
    return f"{path} ({cls})" if path else cls


def _calls(replayers: Sequence[Replayer]) -> int:
    counts = (replayer.statistics for replayer in replayers)
    return sum(each.hits + each.recordings + each.python_runs for each in counts)


def _traces(replayers: Sequence[Replayer]) -> list[Trace]:
    return [trace for replayer in replayers for trace in replayer.cache.all_traces()]


def _counts(replayers: Sequence[Replayer]) -> str:
    hits = sum(replayer.statistics.hits for replayer in replayers)
    calls, traces = plural(_calls(replayers), "call"), plural(len(_traces(replayers)), "trace")
    return f"{hits:,} of {calls} replayed, {traces}"


def _is_compiling(trace: Trace) -> bool:
    executable = trace.wiring.executable
    return executable is not None and executable.is_compiling()


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *lines] if lines else []


def _reasons(reasons: Counter[Miss]) -> Iterator[str]:
    alike: dict[tuple[object, str, str], list[str]] = {}
    for reason, count in [*reasons.items()]:
        subject = reason.what.partition(": ")[0]
        line = f"  {reason.what} ({count} times)" if count > 1 else f"  {reason.what}"
        alike.setdefault((reason.source, reason.advice, subject), []).append(line)
    for (source, advice, _), lines in alike.items():
        yield from lines[:_MOST_ALIKE]
        if len(lines) > _MOST_ALIKE:
            yield f"  and {plural(len(lines) - _MOST_ALIKE, 'more change')} like these"
        if source:
            yield f"    at {source}"
        if advice:
            yield f"    {advice}"


def _describe(number: int, trace: Trace) -> Iterator[str]:
    recording = trace.recording
    nodes = recording.graph.nodes
    checks = [node for node in nodes if node.kind == "check"]
    counts = [
        (trace.hits, "hit"),
        (sum(node.kind in ("op", "extension", "function") for node in nodes), "call"),
    ]
    counts += [
        (len(recording.guards), "guard"),
        (len(checks), "check"),
        (len(recording.effects), "effect"),
    ]
    branch = f", a branch from {nodes[trace.start].source}" if trace.parent else ""
    yield f"  {number}: {', '.join(plural(*count) for count in counts)}{branch}"
    specialised = [
        node
        for node in checks
        if node.args[0].varies is Varies.WITH_INPUTS and type(node.args[1]) in (int, float)
    ]
    for node in specialised[:_MOST_SPECIALISED]:
        yield (
            f"     {named(node.args[0])} is specialised to "
            f"{show_leaf(node.args[1])} at {node.source}"
        )
    if executable := trace.wiring.executable:
        for note in executable.notes:
            yield f"     some calls are made one by one: {note}"
