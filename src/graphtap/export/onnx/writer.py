"""ONNX, by way of torch.onnx, run by onnxruntime."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram

from graphtap import torch_details
from graphtap.errors import ExportError
from graphtap.export import decompositions, naming, standins
from graphtap.export.dimensions import Dimensions
from graphtap.export.format import Format, NotRunnableError, Runner
from graphtap.export.formulas import table_for
from graphtap.export.hooks import Lowering
from graphtap.export.interface import Interface
from graphtap.export.pipeline import export
from graphtap.export.renaming import Names
from graphtap.export.report import ExportReport
from graphtap.graph import Graph, Node
from graphtap.graph.signatures import short_name
from graphtap.graph.trees import leaves

DOMAIN = "graphtap"
OLDEST, OLDEST_WRITTEN = 13, 18  # opsets. torch.onnx writes none before the second.
LARGEST_SINGLE_FILE = 1536 << 20  # bytes of weights; protobuf stops at 2 GiB


def write(
    graph: Graph,
    path: Path,
    *,
    opset_version: int | None = None,
    input_names: Names = None,
    output_names: Names = None,
    **options: Any,
) -> ExportReport:
    if opset_version is not None and (type(opset_version) is not int or opset_version < OLDEST):
        remedy = f"Give a whole number, {OLDEST} or more."
        raise ExportError(f"opset_version is {opset_version!r}", remedy=remedy)
    return export(Onnx(opset_version), graph, path, (input_names, output_names), **options)


class Onnx(Format):
    name, title, suffix, runtime = "onnx", "ONNX", ".onnx", "onnxruntime"
    packages = ("onnx", "onnxscript", "onnxruntime")
    is_pure = True

    def __init__(self, opset: int | None = None) -> None:
        super().__init__()
        self._opset = opset

    def leaving(self, tensor: Tensor) -> Tensor:
        """Each output needs an op of its own, to which checks can be tied."""
        return tensor.clone()

    def converts(self, op: str) -> bool:
        return op in self._translated

    @cached_property
    def _translated(self) -> set[str]:
        return torch_details.onnx_translated_names()

    def hooked(self, node: Node, lowering: Lowering, arguments: dict[str, object]) -> list[Tensor]:
        if callable(lowering):
            return super().hooked(node, lowering, arguments)
        self.stand_ins.append(stand_in := standins.StandIn(node, lowering, arguments))
        tensors, attributes = leaves(arguments, Tensor), naming.scalars(arguments)
        dtypes: list[Any] = [value.dtype for value in node.outputs]
        name = f"{DOMAIN}::{short_name(node.target)}"
        shapes = stand_in.shapes(tensors)
        return list(
            torch.onnx.ops.symbolic_multi_out(
                name, tensors, attributes, dtypes=dtypes, shapes=shapes, version=1
            )
        )

    def write(
        self, exported: ExportedProgram, interface: Interface, report: ExportReport, path: Path
    ) -> None:
        from graphtap.export.onnx import checks as onnx_checks
        from graphtap.export.onnx import nesting
        from graphtap.export.onnx import numbers as onnx_numbers

        translations = (
            {standins.OP: _lower_stand_in} | onnx_checks.TRANSLATIONS | onnx_numbers.TRANSLATIONS
        )

        def convert(decomposed: ExportedProgram) -> Any:
            is_ready = interface.body is not None and self._can_translate(decomposed, translations)
            with (
                torch_details.onnx_assertions_left_to(onnx_checks.keep_assertions),
                torch_details.onnx_without_decomposing() if is_ready else nullcontext(),
            ):
                return torch.onnx.export(
                    decomposed,
                    custom_translation_table=translations,
                    opset_version=self._opset and max(self._opset, OLDEST_WRITTEN),
                    optimize=False,
                    verbose=False,
                )

        program = decompositions.converted(
            exported, _decompositions(), convert, _culprit, "torch.onnx"
        )
        dimensions = Dimensions(interface, exported)  # taking ops apart may have added conditions
        report.dimensions = dimensions.all_bounds()
        if interface.body:
            nesting.nest(
                program, interface.body, partial(Dimensions, interface, exported), _optimize
            )
        else:
            onnx_checks.enforce(program.model.graph, dimensions)
            _optimize(program)
        model = program.model
        if self._opset:
            _convert_to_opset(model, self._opset)
        _name_values(model.graph, report.inputs, report.outputs)
        _name_dimensions(model.graph, {str(size): name for size, name in dimensions.names.items()})
        _default_unread_state(model.graph, interface)
        model.metadata_props.update(naming.metadata(interface, report.assumptions))
        size = sum(
            value.const_value.nbytes
            for value in model.graph.initializers.values()
            if value.const_value
        )
        program.save(path, external_data=size > LARGEST_SINGLE_FILE)

    def _can_translate(self, exported: ExportedProgram, own: dict[Any, Any]) -> bool:
        """Whether none of its ops has to be taken apart."""
        targets = {op.target for op in exported.graph.nodes} - own.keys()
        names = {target.name() for target in targets if isinstance(target, OpOverload)}
        return names - {"aten::_assert_tensor_metadata"} <= self._translated

    def load(self, path: Path, interface: Interface, report: ExportReport) -> Runner:
        import onnx
        import onnxruntime

        if custom := self.custom_calls():
            onnx.checker.check_model(path)
            raise NotRunnableError(
                f"onnxruntime has no kernel for the custom op {DOMAIN}::{custom[0]}"
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

        def run(inputs: list[Tensor]) -> list[Tensor]:
            feeds = {
                name: tensor.numpy(force=True)
                for name, tensor in zip(report.inputs, self.feeds(interface, inputs))
            }
            return [torch.as_tensor(result) for result in session.run(report.outputs, feeds)]

        return run


@cache
def _decompositions() -> dict[Any, Any]:
    """With those that torch.onnx would apply later, so that the formulas get to see the parts."""
    from graphtap.export.onnx import checks as onnx_checks
    from graphtap.export.onnx import numbers as onnx_numbers

    translated = onnx_checks.TRANSLATIONS | onnx_numbers.TRANSLATIONS
    later = {
        op: parts
        for op, parts in torch_details.onnx_decompositions().items()
        if op not in translated
    }
    return later | table_for("onnx")


def _lower_stand_in(tensors: Sequence[object], number: int) -> list[Any]:
    stand_in = standins.numbered(number)
    assert callable(stand_in.lowering)
    results = stand_in.lowering(**stand_in.arguments_with(list(tensors)))
    return list(results) if isinstance(results, (tuple, list)) else [results]


def _optimize(program: Any) -> None:
    """onnxscript rounds constants within 1e-8 of 0 or 1e-5 of 1, and would drop `+ eps`."""
    from onnxscript import rewriter
    from onnxscript.rewriter.rules.common import _no_op

    inexact = set(_no_op.rules) - {_no_op.dropout_zero_rule, _no_op.dropout_inference_rule}
    exact = tuple(rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in inexact)
    with mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", exact):
        program.optimize()


def _convert_to_opset(model: Any, opset: int) -> None:
    """Going down comes last, since it may lose the marks by which assertions are found."""
    from onnxscript import version_converter

    if opset < OLDEST_WRITTEN:
        version_converter.convert_version(model, opset, fallback=True)
    if (written := model.opset_imports[""]) != opset:  # a converter that fails only logs it
        cause = f"ONNX's converter cannot bring this model's ops to opset {opset}"
        raise ExportError(cause, remedy=f"Use opset_version={written}.")


def _name_values(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """A value inside the graph gives way if it has the name of an input or an output."""
    names = dict(zip(graph.inputs, inputs)) | dict(zip(graph.outputs, outputs))
    inner = [
        *graph.initializers.values(),
        *(value for node in graph.all_nodes() for value in node.outputs),
    ]
    taken = {*names.values(), *(value.name for value in inner)}
    for value in inner:
        if value not in names and value.name in (*inputs, *outputs):
            value.name = next(
                name for i in itertools.count(1) if (name := f"{value.name}_{i}") not in taken
            )
            taken.add(value.name)
    for value, name in names.items():
        value.name = name


def _default_unread_state(graph: Any, interface: Interface) -> None:
    """State that no result depends on need not be passed in.

    Batch norm's statistics in training are an example.
    """
    from onnxscript import ir

    from graphtap.export.onnx.nesting import sources_of

    read = sources_of(graph.outputs[: len(interface.results)])
    slots = graph.inputs[len(interface.inputs) :]
    for slot, tensor in zip(slots, interface.carried_state()):
        if slot not in read:
            slot.const_value = ir.tensor(tensor, name=slot.name)
            graph.register_initializer(slot)


def _name_dimensions(graph: Any, names: dict[str, str]) -> None:
    def rename(text: str) -> str:
        return names.get(text) or re.sub(
            r"\bs\d+\b", lambda found: names.get(found[0], found[0]), text
        )

    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if names and value.shape is not None and not value.shape.is_static():
            value.shape = type(value.shape)(
                [d if type(d) is int else d.value and rename(d.value) for d in value.shape]
            )


def _culprit(exported: ExportedProgram, error: BaseException | None) -> torch.fx.Node | None:
    """torch.onnx quotes the node that it failed on."""
    texts = ""
    while error:
        texts, error = texts + str(error), error.__cause__
    named = re.findall(r"target=torch\.ops\.([\w.]+)", texts)
    named += map(".".join, re.findall(r"op='([\w.]+)', overload='(\w+)'", texts))
    return next((op for op in exported.graph.nodes if str(op.target) in named[:1]), None)
