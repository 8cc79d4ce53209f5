"""Turns what `explain` found into the viewer's report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphtap.analysis.units import plural
from graphtap.replay import time_report
from graphtap.replay.findings import Findings, counts, describe_trace, traces_of
from graphtap.replay.misses import Miss
from graphtap.replay.names import program_name
from graphtap.replay.placement import add_places
from graphtap.replay.trace import Trace
from graphtap.runtime.timesheet import Activity
from graphtap.viewer import report
from graphtap.viewer.report import Place, Reason, Report, TracedPart

_PLACES: dict[Activity, Place] = {
    Activity.NATIVE: "native",
    Activity.ATEN: "aten",
    Activity.AUTOGRAD: "autograd",
    Activity.PYTHON: "python",
    Activity.GUARDS: "guards",
}


def render(findings: Findings) -> str:
    labels = time_report.labels(has_own_backend=findings.has_own_backend)
    remarks = [*findings.headlines(), *time_report.warming(findings.seconds), *findings.advice()]
    return report.render(
        Report(
            title=program_name(findings.program),
            summary=counts(findings.own),
            times=[(labels[key], place, findings.seconds[key]) for key, place in _PLACES.items()],
            remarks=remarks,
            parts=list(_parts(findings)),
            refusals=_reasons(findings.refusals),
            misses=_reasons(findings.misses),
        )
    )


def _parts(findings: Findings) -> Iterator[TracedPart]:
    def part(title: str, trace: Trace, notes: list[str]) -> TracedPart:
        notes = [*notes, *describe_trace(trace)]
        made = TracedPart(title, trace.recording.graph, notes)
        add_places(made, trace, findings.options)
        return made

    for number, trace in enumerate(traces_of(findings.own), 1):
        yield part(f"trace {number}, {plural(trace.hits, 'hit')}", trace, [])
    for inner in findings.inner_parts():
        notes = [f"{inner.name}: {inner.summary}"]
        if len(inner.replayers) > 1:
            notes.append(f"The first of {len(inner.replayers)} is drawn.")
        traces = traces_of(inner.replayers[:1])
        for number, trace in enumerate(traces, 1):
            yield part(inner.name + (f", trace {number}" if len(traces) > 1 else ""), trace, notes)


def _reasons(reasons: Counter[Miss]) -> list[Reason]:
    return [
        Reason(
            miss.what + (f" ({count} times)" if count > 1 else ""),
            str(miss.source or ""),
            miss.advice,
        )
        for miss, count in reasons.items()
    ]
