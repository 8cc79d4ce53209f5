"""The commands that look at graphs. Each takes the parsed options, and returns the exit status."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import graphtap
from graphtap import saving
from graphtap.analysis import nans, units
from graphtap.analysis.profile import COLUMNS
from graphtap.api import Graph
from graphtap.cli import inputs, models
from graphtap.cli.output import Output
from graphtap.errors import GraphtapError
from graphtap.files.atomic import staged
from graphtap.graph import Node
from graphtap.viewer import views
from graphtap.viewer.outline import Item, outline

_PICTURES = saving.suffixes("viewer")


def check_output(path: Path | None, suffixes: tuple[str, ...] = (*_PICTURES, ".json")) -> None:
    """Before the model loads, which may take minutes."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise GraphtapError(
            "this command cannot write that",
            place=path,
            remedy=f"End the name in one of {', '.join(suffixes)}.",
        )
    with staged(path.expanduser()):  # fails as the real write would
        pass


def save(graph: Any, path: Path, output: Output, **options: Any) -> None:
    with output.progress(f"Writing {path}"):
        saving.save(graph, path, **options)
    output.note(f"Wrote {path} ({units.plural(len(graph.nodes), 'node')})")


def report_nan(graph: Graph, say: Callable[[str], None]) -> Node | None:
    if not nans.has_statistics(graph):
        return None
    culprit, what = next(nans.trail(graph), (None, ""))
    say(f"{what}: {culprit!r}" if culprit else "No NaN or infinity is born in it.")
    return culprit


def show(options: Namespace, output: Output) -> int:
    check_output(options.output)
    models.refuse_unused_flags(options, options.model)
    with output.progress(f"Capturing {options.model}"):
        graph = models.graph_of(options.model, options, values=options.values)
        root = outline(graph)
    opened = views.open_groups(root, options.depth)
    totals = (
        f"{units.count(root.parameters)} parameters, "
        f"{units.flops(root.flops)}, {units.plural(root.calls, 'call')}"
    )
    output.line(f"{root.headline}: {totals}\n", "bold")
    output.table(
        ("name", "what", "gives", "parameters", "FLOPs"), list(_rows(root, opened, "")), words=3
    )
    culprit = report_nan(graph, lambda text: output.line(f"\n{text}"))
    if options.values and not nans.has_statistics(graph):
        output.note(
            "It has no values to look at: it is on the meta device, or was saved without --values."
        )
    is_picture = options.output and options.output.suffix.lower() in _PICTURES
    if options.output:
        save(graph, options.output, output, **({"depth": options.depth} if is_picture else {}))
    elif output.is_terminal and not output.as_json:
        graph.show(depth=options.depth)
    facts = {"nodes": len(graph.nodes), "file": options.output, "first_nan": _node_data(culprit)}
    output.data(_item_data(root, opened) | facts)
    return 0


def _rows(group: Item, opened: set[Item], indent: str) -> Iterator[tuple[str, ...]]:
    for item in group.shown.children:
        what = ", ".join(
            filter(
                None,
                [item.detail, *(item.tags if item not in opened or item.look == "repeat" else [])],
            )
        )
        has_count = item.weights and item.look != "state"
        costs = (
            units.count(item.parameters) if has_count else "",
            units.flops(item.flops) if item.flops else "",
        )
        yield indent + item.headline, what, item.label, *costs
        if item in opened:
            yield from _rows(item, opened, indent + "  ")


def _item_data(item: Item, opened: set[Item]) -> dict[str, object]:
    data = {"name": item.headline, "kind": item.look, "detail": item.detail, "gives": item.label}
    children = (
        [_item_data(child, opened) for child in item.shown.children] if item in opened else []
    )
    return data | {
        "parameters": item.parameters,
        "flops": item.flops,
        "calls": item.calls,
        "children": children,
    }


def _node_data(node: Node | None) -> dict[str, object] | None:
    return (
        {"name": node.name, "phase": node.phase, "source": node.source and str(node.source)}
        if node
        else None
    )


def profile(options: Namespace, output: Output) -> int:
    check_output(options.output, (".html",))
    with output.progress(f"Loading {options.model}") as advance:
        model = models.load(options.model, options)
        advance("Timing")
        with model.grad_mode():
            result = graphtap.profile(model.program, model.args, model.kwargs, runs=options.runs)
    output.line(result.summary(), "bold")
    for title, table in result.tables().items():
        output.line()
        output.table((title, *COLUMNS), result.rows(table, options.top))
    if options.output:
        save(models.forget_launcher(result.graph), options.output, output, profile=result)
    tables = {"modules": result.modules, "nodes": result.nodes}
    data = {
        title: {name: cost._asdict() for name, cost in table.items()}
        for title, table in tables.items()
    }
    output.data(
        {"runs": result.runs, **result.total._asdict(), "peak_memory": result.peak_memory, **data}
    )
    return 0


def diff(options: Namespace, output: Output) -> int:
    check_output(options.output, (".html",))
    if options.other is None and models.is_saved_graph(options.model):
        raise GraphtapError(
            "there is nothing to compare it with",
            place=options.model,
            remedy="Name a second graph.",
        )
    models.refuse_unused_flags(options, options.model, options.other or options.model)
    with output.progress("Capturing"):
        a = models.graph_of(options.model, options, values=not options.meta)
        options.train |= options.other is None
        b = models.graph_of(options.other or options.model, options, values=not options.meta)
    result = graphtap.diff(a, b, rtol=options.rtol)
    output.line(str(result))
    if options.output:
        save(b, options.output, output, diff=result)
    found = [
        {"kind": d.kind, "text": d.text, "a": _node_data(d.a), "b": _node_data(d.b)}
        for d in result.differences
    ]
    output.data({"same": not result, "differences": found})
    return int(bool(result))


def export(options: Namespace, output: Output) -> int:
    check_output(options.output, saving.suffixes("export"))
    if options.opset and options.output.suffix.lower() != ".onnx":
        raise GraphtapError("only ONNX has opsets", place=options.output, remedy="Drop --opset.")
    if options.static and options.dynamic:
        raise GraphtapError("--static and --dynamic contradict each other", remedy="Give one.")
    extra = {"opset_version": options.opset} if options.opset else {}
    dynamic = dict(map(inputs.parse_dimensions, options.dynamic))
    models.refuse_unused_flags(options, options.model)
    with output.progress(f"Capturing {options.model}") as advance:
        graph = models.graph_to_export(options.model, options, dynamic)
        report = graph.save(options.output, progress=advance, **extra)
    output.line(f"Wrote {options.output}", "bold")
    output.line(str(report))
    output.data({"file": options.output, **asdict(report)})
    return 0
