"""ONNX, by way of torch.onnx, run by onnxruntime."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from graphtap.formats.export import decompositions, naming, standins
from graphtap.formats.export.dimensions import Dimensions
from graphtap.formats.export.format import Format, NotRunnableError, Runner
from graphtap.formats.export.hooks import Lowering
from graphtap.formats.export.interface import Interface
from graphtap.formats.export.pipeline import export
from graphtap.formats.export.report import ExportReport
from graphtap.graph import Graph, Node
from graphtap.graph.signatures import short_name
from graphtap.graph.trees import leaves

DOMAIN = "graphtap"
LARGEST_SINGLE_FILE = 1536 << 20  # bytes of weights; protobuf stops at 2 GiB


def write(graph: Graph, path: Path, **options: Any) -> ExportReport:
    return export(Onnx(), graph, path, **options)


class Onnx(Format):
    name, title, suffix, runtime = "onnx", "ONNX", ".onnx", "onnxruntime"
    packages = ("onnx", "onnxscript", "onnxruntime")
    is_pure = True

    def hooked(self, node: Node, lowering: Lowering, arguments: dict[str, Any]) -> list[Tensor]:
        if callable(lowering):
            return super().hooked(node, lowering, arguments)
        self.stand_ins.append(stand_in := standins.StandIn(node, lowering, arguments))
        tensors, attributes = leaves(arguments, Tensor), naming.scalars(arguments)
        dtypes: list[Any] = [value.dtype for value in node.outputs]
        name = f"{DOMAIN}::{short_name(node.target)}"
        shapes = stand_in.shapes(tensors)
        return list(
            torch.onnx.ops.symbolic_multi_out(name, tensors, attributes, dtypes=dtypes, shapes=shapes, version=1)
        )

    def write(self, exported: ExportedProgram, interface: Interface, report: ExportReport, path: Path) -> None:
        dimensions = {str(size): name for size, name in Dimensions(interface, exported).names.items()}

        def convert(decomposed: ExportedProgram) -> Any:
            names: dict[str, Any] = {"input_names": report.inputs, "output_names": report.outputs}
            translations: dict[Any, Any] = {standins.OP: _lower_stand_in}
            return torch.onnx.export(decomposed, custom_translation_table=translations, verbose=False, **names)

        program = decompositions.converted(exported, {}, convert, _culprit, "torch.onnx")
        model = program.model
        for value, name in zip(model.graph.inputs, report.inputs):
            value.name = name  # torch 2.10 renames an input that is also an output
        _name_dimensions(model.graph, dimensions)
        model.metadata_props.update(naming.metadata(interface, report.assumptions))
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        program.save(path, external_data=size > LARGEST_SINGLE_FILE)

    def load(self, path: Path, interface: Interface, report: ExportReport) -> Runner:
        import onnx
        import onnxruntime

        if custom := self.custom_calls():
            onnx.checker.check_model(path)
            raise NotRunnableError(f"onnxruntime has no kernel for the custom op {DOMAIN}::{custom[0]}")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

        def run(inputs: list[Tensor]) -> list[Tensor]:
            feeds = {name: tensor.numpy(force=True) for name, tensor in zip(report.inputs, inputs)}
            return [torch.as_tensor(result) for result in session.run(report.outputs, feeds)]

        return run


def _lower_stand_in(tensors: Sequence[Any], number: int) -> list[Any]:
    stand_in = standins.numbered(number)
    assert callable(stand_in.lowering)
    results = stand_in.lowering(**stand_in.arguments_with(list(tensors)))
    return list(results) if isinstance(results, (tuple, list)) else [results]


def _name_dimensions(graph: Any, names: dict[str, str]) -> None:
    def rename(text: str) -> str:
        return names.get(text) or re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), text)

    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if names and value.shape is not None and not value.shape.is_static():
            value.shape = type(value.shape)([d if type(d) is int else d.value and rename(d.value) for d in value.shape])


def _culprit(exported: ExportedProgram, error: BaseException | None) -> torch.fx.Node | None:
    """torch.onnx quotes the node that it failed on."""
    texts = ""
    while error:
        texts, error = texts + str(error), error.__cause__
    named = re.findall(r"target=torch\.ops\.([\w.]+)", texts)
    named += map(".".join, re.findall(r"op='([\w.]+)', overload='(\w+)'", texts))
    return next((op for op in exported.graph.nodes if str(op.target) in named[:1]), None)
