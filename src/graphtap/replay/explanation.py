"""What became of a compiled program's calls, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, MethodType

from graphtap.analysis.units import plural
from graphtap.graph import Varies
from graphtap.graph.printer import printable, show_leaf
from graphtap.replay.compiled import Compiled
from graphtap.replay.misses import Miss, named
from graphtap.replay.replayer import Replayer
from graphtap.replay.trace import Trace

_MOST_SPECIALISED = 5
_MOST_ALIKE = 3  # changes of one guard


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. The counts are of the program's own calls, not of frames inside it."""

    hits: int  # calls that were replayed whole
    misses: int  # calls that ran as Python
    traces: int
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def explain(compiled: object) -> Explanation:
    """Whether the calls of a compiled program were replayed; if not, the line, the reason and what
    to do.
    """
    if isinstance(compiled, MethodType):
        compiled = compiled.__func__
    if not isinstance(compiled, Compiled):
        raise TypeError(
            f"explain() takes what graphtap.compile returned, not a {type(compiled).__name__}"
        )
    state, program = compiled._graphtap, compiled.__wrapped__
    name = getattr(program, "__qualname__", type(program).__name__)
    if state.is_disabled:
        lines = [f"{name}: replay is off, because GRAPHTAP_DISABLE is set."]
    else:
        lines = list(_report(name, state.replayer))
    inside = [
        f"  {_name(frame.owner)}: {_counts(frame.replayer)}"
        for frame in [*state.inner.frames.values()]
        if frame.replayer.statistics.hits
    ]
    lines += _section("Replayed inside it:", inside)
    own = [replayer for replayer in (state.replayer, state.inner.own_forward) if replayer]
    return Explanation(
        hits=sum(replayer.statistics.hits for replayer in own),
        misses=sum(each.statistics.recordings + each.statistics.python_runs for each in own),
        traces=sum(len(replayer.cache.all_traces()) for replayer in own),
        _text="\n".join(map(printable, lines)),
    )


def _name(key: object) -> str:
    if isinstance(key, CodeType):
        return f"{key.co_qualname} ({key.co_filename}:{key.co_firstlineno})"
    return type(key).__name__


def _counts(replayer: Replayer) -> str:
    statistics = replayer.statistics
    calls = plural(statistics.hits + statistics.recordings + statistics.python_runs, "call")
    traces = plural(len(replayer.cache.all_traces()), "trace")
    return f"{statistics.hits:,} of {calls} replayed, {traces}"


def _report(name: str, replayer: Replayer) -> Iterator[str]:
    statistics, traces = replayer.statistics, replayer.cache.all_traces()
    yield f"{name}: {_counts(replayer)}."
    if traces and not statistics.hits and statistics.recordings == 1:
        yield "The first call is recorded; the next one like it will be replayed."
    if traces and replayer.budget.is_spent(statistics.hits):
        yield "Too many recordings had no hit, so calls that miss now run as Python."
    yield from _section("Ran as Python because:", list(_reasons(statistics.refusals)))
    yield from _section("Recorded again because:", list(_reasons(statistics.misses)))
    described = [
        line for number, trace in enumerate(traces, 1) for line in _describe(number, trace)
    ]
    yield from _section("Traces:", described)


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
