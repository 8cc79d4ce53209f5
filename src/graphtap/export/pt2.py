"""torch.export's own format."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from graphtap.export import naming, pt2_keywords, pt2_nesting
from graphtap.export.format import Format, Runner
from graphtap.export.interface import Interface, identifiers
from graphtap.export.pipeline import export
from graphtap.export.report import ExportReport
from graphtap.graph import Graph
from graphtap.graph.trees import leaves


def write(graph: Graph, path: Path, **options: Any) -> ExportReport:
    return export(Pt2(graph.keywords), graph, path, **options)


class Pt2(Format):
    title = suffix = ".pt2"
    runtime = "torch.export.load"

    def __init__(self, keywords: tuple[str, ...]) -> None:
        super().__init__()
        self._keywords = keywords

    def names(self, inputs: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
        return identifiers(inputs, ["self"]), [
            name for name in outputs if not name.startswith("updated.")
        ]

    def write(
        self, exported: ExportedProgram, interface: Interface, report: ExportReport, path: Path
    ) -> None:
        _replace_floor_and_ceil(exported)
        pt2_nesting.nest(exported, interface)
        # The examples are the user's data. Without any, the loaded module would not test the sizes
        # of its inputs.
        exported.example_inputs = tuple(map(torch.zeros_like, interface.examples())), {}
        pt2_keywords.take(exported, interface, self._keywords)
        torch.export.save(
            exported, path, extra_files=naming.metadata(interface, report.assumptions)
        )

    def load(self, path: Path, interface: Interface, report: ExportReport) -> Runner:
        module = torch.export.load(path).module()
        state = {
            value: module.get_buffer(interface.keys[value]) for value in interface.carried.values()
        }
        saved = {value: tensor.clone() for value, tensor in state.items()}

        @torch.no_grad()
        def run(inputs: list[Tensor]) -> list[Tensor]:
            for value, tensor in saved.items():
                state[value].copy_(tensor)
            args, kwargs = pt2_keywords.split(inputs, interface, self._keywords)
            results = leaves(module(*args, **kwargs), Tensor)
            tensors = state | dict(zip(interface.inputs.values(), inputs))
            return [
                tensor.clone()
                for tensor in (*results, *(tensors[value] for value in interface.written))
            ]

        return run


def _replace_floor_and_ceil(exported: ExportedProgram) -> None:
    """Of the ways to round a number, the format has only `math.trunc`."""
    graph = exported.graph

    def call(function: Callable[..., object], *args: Any) -> fx.Node:
        made: fx.Node = graph.call_function(function, args)
        made.meta["val"] = function(
            *(arg.meta["val"] if isinstance(arg, fx.Node) else arg for arg in args)
        )
        return made

    for op in [op for op in graph.nodes if op.target in (math.floor, math.ceil)]:
        overshoots, step = (operator.gt, -1) if op.target is math.floor else (operator.lt, 1)
        with graph.inserting_before(op):
            whole = call(math.trunc, op.args[0])
            op.args = call(overshoots, whole, op.args[0]), call(operator.add, whole, step), whole
        op.target = torch.sym_ite
