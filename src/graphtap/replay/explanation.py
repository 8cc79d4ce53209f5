"""What became of a compiled program's calls, and why."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import MethodType

from graphtap.analysis.units import plural
from graphtap.errors import GraphtapError
from graphtap.files.atomic import staged
from graphtap.graph.printer import printable
from graphtap.replay.compiled import Compiled
from graphtap.replay.findings import Findings, calls_of, describe_trace, traces_of
from graphtap.replay.inner import InnerFrames
from graphtap.replay.misses import Miss
from graphtap.replay.names import program_name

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
    _render: Callable[[], str] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self._text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page that draws each trace, with where its calls run and which are fused."""
        path = Path(path).expanduser()
        if path.suffix.lower() != ".html":
            cause = "an explanation can only be saved as a page"
            raise GraphtapError(cause, place=path, remedy="End the name in .html.")
        with staged(path) as scratch:
            scratch.write_text(self._page(), encoding="utf-8")

    def show(self) -> None:
        """Open that page in a browser, or inline in a notebook."""
        from graphtap.viewer import page

        page.show(self._page(), self._text)

    def _page(self) -> str:
        if self._render is None:
            remedy = "Save it in the process that ran the program."
            raise GraphtapError("an explanation that was pickled has no page", remedy=remedy)
        return self._render()

    def __getstate__(self) -> dict[str, object]:
        """The page is made from the program's own traces."""
        return vars(self) | {"_render": None}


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
    findings = Findings(program, state.inner, own)
    if state.is_disabled:
        lines = [f"{program_name(program)}: replay is off, because GRAPHTAP_DISABLE is set."]
    else:
        lines = _report(findings)
    hits = sum(replayer.statistics.hits for replayer in own)
    return Explanation(
        hits=hits,
        misses=calls_of(own) - hits,
        traces=len(traces_of(own)),
        seconds={activity.name.lower(): spent for activity, spent in findings.seconds.items()},
        _text="\n".join(map(printable, lines)),
        _render=lambda: _render_page(findings),
    )


def explain_frames(frames: InnerFrames) -> str:
    """Of a script, which has no calls of its own."""
    return "\n".join(map(printable, _report(Findings(None, frames, []))))


def _render_page(findings: Findings) -> str:
    from graphtap.replay.explanation_page import render

    return render(findings)


def _report(findings: Findings) -> list[str]:
    lines = [*findings.time_summary(), *findings.advice()]
    if findings.own:
        lines += [""] if lines else []
        lines += findings.headlines()
    described = []
    for number, trace in enumerate(traces_of(findings.own), 1):
        first, *notes = describe_trace(trace)
        described += [f"  {number}: {first}", *(f"     {note}" for note in notes)]
    inside = [f"  {part.name}: {part.summary}" for part in findings.inner_parts()]
    if len(inside) > _MOST_FRAMES:
        inside[_MOST_FRAMES:] = [f"  and {len(inside) - _MOST_FRAMES:,} more"]
    lines += _section("Replayed inside it:", inside)
    lines += _section("Ran as Python because:", [*_reasons(findings.refusals)])
    lines += _section("Recorded again because:", [*_reasons(findings.misses)])
    return lines + _section("Traces:", described)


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
