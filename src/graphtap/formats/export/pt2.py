"""torch.export's own format."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from graphtap.formats.export import naming
from graphtap.formats.export.format import Format, Runner
from graphtap.formats.export.interface import Interface, identifiers
from graphtap.formats.export.pipeline import export
from graphtap.formats.export.report import ExportReport
from graphtap.graph import Graph
from graphtap.graph.trees import leaves


def write(graph: Graph, path: Path, **options: Any) -> ExportReport:
    return export(Pt2(), graph, path, **options)


class Pt2(Format):
    title = suffix = ".pt2"
    runtime = "torch.export.load"

    def names(self, inputs: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
        return identifiers(inputs, ["self"]), [name for name in outputs if not name.startswith("updated.")]

    def write(self, exported: ExportedProgram, interface: Interface, report: ExportReport, path: Path) -> None:
        # The examples are the user's data. Without any, the loaded module would not test the sizes of its inputs.
        exported.example_inputs = tuple(map(torch.zeros_like, interface.examples())), {}
        torch.export.save(exported, path, extra_files=naming.metadata(interface, report.assumptions))

    def load(self, path: Path, interface: Interface, report: ExportReport) -> Runner:
        module = torch.export.load(path).module()
        changed = [value for value in interface.written if value.node.kind != "input"]
        state = {value: module.get_buffer(interface.keys[value]) for value in changed}
        saved = {value: tensor.clone() for value, tensor in state.items()}

        @torch.no_grad()
        def run(inputs: list[Tensor]) -> list[Tensor]:
            for value, tensor in saved.items():
                state[value].copy_(tensor)
            results = leaves(module(*inputs), Tensor)
            tensors = state | dict(zip(interface.inputs.values(), inputs))
            return [tensor.clone() for tensor in (*results, *(tensors[value] for value in interface.written))]

        return run
