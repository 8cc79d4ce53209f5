"""The page of `explain`: each trace as a graph, beside what stayed in Python."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphtap.files.paths import portable_path, without_folders
from graphtap.graph import Graph, Node
from graphtap.graph.printer import printable
from graphtap.recorder.process import collecting_less
from graphtap.viewer import views
from graphtap.viewer.data import Numbering, describe
from graphtap.viewer.outline import Flows, Item, headlines, outline_of
from graphtap.viewer.page import page_of

# The keys of PLACES in report.js, and one more that only the bar of times has.
Place = Literal["python", "autograd", "aten", "backend", "native", "free", "guards"]
_PATH = re.compile(r"(?<![^\s(])/[^:\n]+(?=:\d)")  # that is followed by a line number


class Reason(NamedTuple):
    what: str
    where: str
    advice: str


@dataclass
class TracedPart:
    title: str
    graph: Graph
    notes: list[str]
    places: dict[Node, tuple[Place, str]] = field(default_factory=dict)  # each with why
    kernels: list[tuple[str, list[Node]]] = field(default_factory=list)


@dataclass
class Report:
    title: str
    summary: str
    times: list[tuple[str, Place, float]]
    remarks: list[str]
    parts: list[TracedPart]
    refusals: list[Reason]
    misses: list[Reason]


def render(report: Report) -> str:
    with collecting_less():
        graphs = [Flows(part.graph) for part in report.parts]
        traces = [_trace_box(part, flows) for part, flows in zip(report.parts, graphs)]
        refused = [_python_box(reason) for reason in report.refusals]
        root = Item("call", report.title)
        if traces or refused:
            root.adopt([*refused, *traces])
        numbering = Numbering(root)
        data = describe(numbering, graphs, views.first_view(root))
        return page_of(report.title, data | {"report": _data(report, numbering, traces, refused)})


def _trace_box(part: TracedPart, flows: Flows) -> Item:
    box = outline_of(flows)
    box.headline = headlines.shorten(_without_path(part.title), 60)
    return box


def _python_box(reason: Reason) -> Item:
    line = _without_path(reason.where).partition(",")[0]
    return Item("python", headlines.shorten(_shown(reason.what), 60), line)


def _data(
    report: Report, numbering: Numbering, traces: list[Item], refused: list[Item]
) -> dict[str, object]:
    """The `Report` of report.js."""
    calls = numbering.calls
    python = [(numbering.items[box], reason) for box, reason in zip(refused, report.refusals)]
    places = [
        (calls[node], place, _shown(why))
        for part in report.parts
        for node, (place, why) in part.places.items()
        if node in calls
    ]
    notes = [(item, _shown(text)) for item, reason in python for text in reason if text]
    for box, part in zip(traces, report.parts):
        notes += [(numbering.items[box], _shown(note)) for note in part.notes]
    return {
        "summary": _shown(report.summary),
        "times": report.times,
        "remarks": [_shown(remark) for remark in report.remarks],
        "reasons": [
            ("Ran as Python because", [(*map(_shown, reason), item) for item, reason in python]),
            ("Recorded again because", [(*map(_shown, reason), 0) for reason in report.misses]),
        ],
        "places": [*((item, "python", "") for item, _ in python), *places],
        "kernels": [
            (printable(name), [calls[node] for node in nodes if node in calls])
            for part in report.parts
            for name, nodes in part.kernels
        ],
        "notes": notes,
    }


def _without_path(text: str) -> str:
    return printable(_PATH.sub(lambda path: path[0].rpartition("/")[2], text))


def _shown(text: str) -> str:
    """A page is for sharing, so it names no folders of this machine."""
    return printable(_PATH.sub(lambda path: portable_path(path[0]), without_folders(text)))
