"""What became of a compiled program's calls, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, MethodType
from typing import Any

from graphtap.analysis.units import plural
from graphtap.graph import Varies
from graphtap.graph.printer import printable, show_leaf
from graphtap.replay.compiled import Compiled
from graphtap.replay.misses import Miss, named
from graphtap.replay.site import Site
from graphtap.replay.trace import Trace

_MOST_PINS = 5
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


def explain(compiled: Any) -> Explanation:
    """Whether the calls of a compiled program were replayed; if not, the line, the reason and what to do."""
    compiled = compiled.__func__ if isinstance(compiled, MethodType) else compiled
    if not isinstance(compiled, Compiled):
        raise TypeError(f"explain() takes what graphtap.compile returned, not a {type(compiled).__name__}")
    site, inner = compiled._graphtap
    program = compiled.__wrapped__
    lines = list(_report(getattr(program, "__qualname__", type(program).__name__), site))
    if used := [(key, part) for key, part in [*inner.sites.values()] if part.hits]:
        lines += ["", "Replayed inside it:"]
        lines += [f"  {_name(key)}: {_counts(part)}" for key, part in used]
    text = "\n".join(map(printable, lines))
    return Explanation(site.hits, site.recordings + site.plain_runs, len(site.all_traces()), text)


def _name(key: Any) -> str:
    return (
        f"{key.co_qualname} ({key.co_filename}:{key.co_firstlineno})"
        if isinstance(key, CodeType)
        else type(key).__name__
    )


def _counts(site: Site) -> str:
    calls = site.hits + site.recordings + site.plain_runs
    return f"{site.hits:,} of {plural(calls, 'call')} replayed, {plural(len(site.all_traces()), 'trace')}"


def _report(name: str, site: Site) -> Iterator[str]:
    if site.is_disabled:
        yield f"{name}: replay is off, because GRAPHTAP_DISABLE is set."
        return
    yield f"{name}: {_counts(site)}."
    if site.traces and not site.hits and site.recordings == 1:
        yield "The first call is recorded; the next one like it will be replayed."
    if site.traces and site.is_out_of_credit:
        yield "Too many recordings had no hit, so calls that miss now run as Python."
    yield from _section("Ran as Python because:", site.refusals)
    yield from _section("Recorded again because:", site.misses)
    for number, trace in enumerate(site.all_traces(), 1):
        yield from ["", "Traces:"] * (number == 1)
        yield from _describe(number, trace)


def _section(title: str, reasons: Counter[Miss]) -> Iterator[str]:
    yield from ["", title] * bool(reasons)
    alike: dict[tuple[object, ...], list[str]] = {}
    for reason, count in [*reasons.items()]:
        lines = alike.setdefault((reason.source, reason.advice, reason.what.partition(": ")[0]), [])
        lines.append(f"  {reason.what}" + f" ({count} times)" * (count > 1))
    for (source, advice, _), lines in alike.items():
        yield from lines[:_MOST_ALIKE]
        yield from [f"  and {plural(len(lines) - _MOST_ALIKE, 'more change')} like these"] * (len(lines) > _MOST_ALIKE)
        yield from [f"    at {source}"] * bool(source) + [f"    {advice}"] * bool(advice)


def _describe(number: int, trace: Trace) -> Iterator[str]:
    recording = trace.recording
    nodes = recording.graph.nodes
    checks = [node for node in nodes if node.kind == "check"]
    counts = [(trace.hits, "hit"), (sum(node.kind in ("op", "extension", "function") for node in nodes), "call")]
    counts += [(len(recording.guards), "guard"), (len(checks), "check"), (len(recording.effects), "effect")]
    branch = f", a branch from {nodes[trace.start].source}" if trace.parent else ""
    yield f"  {number}: {', '.join(plural(*count) for count in counts)}{branch}"
    pins = [node for node in checks if node.args[0].varies is Varies.WITH_INPUTS and type(node.args[1]) in (int, float)]
    for node in pins[:_MOST_PINS]:
        yield f"     {named(node.args[0])} is pinned to {show_leaf(node.args[1])} at {node.source}"
    for note in plan.notes if (plan := trace.wiring.plan) else ():
        yield f"     some calls are made one by one: {note}"
