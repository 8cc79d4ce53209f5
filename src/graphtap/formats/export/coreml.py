"""Core ML, by way of coremltools."""

from __future__ import annotations

import itertools
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from graphtap.errors import ExportError
from graphtap.formats.export import coreml_ops, decompositions, naming, standins
from graphtap.formats.export.dimensions import Dimensions
from graphtap.formats.export.hooks import Lowering
from graphtap.formats.export.interface import Interface, identifiers
from graphtap.formats.export.pipeline import Format, export
from graphtap.formats.export.report import ExportReport
from graphtap.formats.export.verification import NotRunnableError, Runner
from graphtap.graph import Graph, Node, Value
from graphtap.graph.signatures import full_name, short_name

_HAS_RUNTIME = sys.platform == "darwin"
_LAYERS = itertools.count()
# Core ML wants a greatest size for each dynamic dimension. Where the program sets none, it is the larger of these.
GREATEST_SIZE, GREATEST_GROWTH = 4096, 4


def write(graph: Graph, path: Path, *, precision: str = "float32", **options: Any) -> ExportReport:
    if precision not in ("float32", "float16"):
        raise ExportError(f"Core ML has no precision {precision!r}", remedy='Pass "float32" or "float16".')
    return export(CoreML(is_half=precision == "float16"), graph, path, **options)


class CoreML(Format):
    name, title, suffix = "coreml", "Core ML", ".mlpackage"
    runtime = "Apple's Core ML runtime" if _HAS_RUNTIME else "evaluating the saved MIL program (not Apple's runtime)"
    packages = ("coremltools",)
    is_pure = True
    has_recurrent_ops = False
    calls = coreml_ops.CALLS

    def __init__(self, *, is_half: bool) -> None:
        self.is_half = is_half
        self._stand_ins: list[standins.StandIn] = []

    def hooked(self, node: Node, lowering: Lowering, arguments: dict[str, Any]) -> list[Tensor]:
        self._stand_ins.append(standins.StandIn(node, lowering, arguments))
        return self._stand_ins[-1].trace()

    def example(self, tensor: Tensor) -> Tensor:
        """Core ML's inputs are contiguous arrays of float32 or int32, with a dimension at least."""
        dtype = torch.float32 if tensor.is_floating_point() else torch.int32
        return (tensor if tensor.dim() else tensor[None]).contiguous().to(dtype)

    def entering(self, tensor: Tensor, value: Value) -> Tensor:
        tensor = tensor if value.shape else tensor.reshape(())
        return tensor != 0 if value.dtype is torch.bool else tensor.to(value.dtype)

    def leaving(self, tensor: Tensor) -> Tensor:
        """Each output needs an op of its own, which has the output's name."""
        output: Tensor = coreml_ops.OUTPUT(self.example(tensor))
        return output

    def names(self, inputs: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
        names = identifiers([*inputs, *outputs], coreml_ops.RESERVED)
        return names[: len(inputs)], names[len(inputs) :]

    def write(self, exported: ExportedProgram, interface: Interface, report: ExportReport, path: Path) -> None:
        import coremltools as ct

        _teach_coremltools()
        inputs = _input_types(exported, interface, report)
        options: dict[str, Any] = {"convert_to": "neuralnetwork"}  # the only kind in which Apple runs custom layers
        if not self._custom_layers():
            precision = ct.precision.FLOAT16 if self.is_half else ct.precision.FLOAT32
            options = {"minimum_deployment_target": ct.target.iOS18, "compute_precision": precision}
        elif self.is_half:
            raise ExportError("a model with a custom layer cannot be float16", remedy="Leave precision= out.")

        def convert(decomposed: ExportedProgram) -> Any:
            coreml_ops.tidy(decomposed, report.inputs, report.outputs)
            return ct.convert(decomposed, inputs=inputs, skip_model_load=True, **options)

        model = decompositions.converted(exported, coreml_ops.table(), convert, coreml_ops.culprit, "coremltools")
        model.user_defined_metadata.update(naming.metadata(interface, report.assumptions))
        model.save(str(path))

    def _custom_layers(self) -> list[str]:
        return [short_name(each.node.target) for each in self._stand_ins if not callable(each.lowering)]

    def load(self, path: Path, interface: Interface, report: ExportReport) -> Runner:
        import coremltools as ct

        from graphtap.formats.export import mil

        custom = self._custom_layers()
        model = ct.models.MLModel(
            str(path), compute_units=ct.ComputeUnit.CPU_ONLY, skip_model_load=bool(custom) or not _HAS_RUNTIME
        )
        if custom:
            raise NotRunnableError(f"only your app has the custom layer {custom[0]}")
        predict = model.predict if _HAS_RUNTIME else mil.Program(model).predict

        def run(inputs: list[Tensor]) -> list[Tensor]:
            results = predict({name: self.example(x).numpy(force=True) for name, x in zip(report.inputs, inputs)})
            return [torch.from_numpy(np.array(results[name])) for name in report.outputs]

        return run


def _input_types(exported: ExportedProgram, interface: Interface, report: ExportReport) -> list[Any]:
    import coremltools as ct

    dimensions = Dimensions(interface, exported)
    names, ranges, types = dimensions.names, {}, []
    for name, value, sizes in zip(report.inputs, interface.inputs.values(), dimensions.shapes):
        for size, example in zip(sizes, value.shape):
            if size in names and size not in ranges:
                least, greatest = dimensions.bounds(size)
                greatest = greatest or max(GREATEST_SIZE, GREATEST_GROWTH * example)
                report.dimensions[names[size]] = least, greatest
                ranges[size] = ct.RangeDim(least, greatest, default=example)
        dtype = np.float32 if value.dtype and value.dtype.is_floating_point else np.int32
        types.append(ct.TensorType(name, shape=[ranges.get(size, size) for size in sizes], dtype=dtype))
    return types


@cache
def _teach_coremltools() -> None:
    from coremltools.converters.mil import Builder
    from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY, register_torch_op

    def translate(make: Any, context: Any, node: Any) -> None:
        operands = [context[operand] if isinstance(operand, str) else operand for operand in node.inputs]
        context.add(make(*operands), node.name)

    def real(number: Any) -> Any:
        return Builder.cast(x=number, dtype="fp32")

    on_sizes: dict[str, Any] = {
        "sym_float": real,
        "sym_int": lambda x: Builder.cast(x=x, dtype="int32"),
        "sym_sqrt": lambda x: Builder.sqrt(x=real(x)),
        "sym_max": lambda x, y: Builder.maximum(x=x, y=y),
        "sym_min": lambda x, y: Builder.minimum(x=x, y=y),
        "truediv": lambda x, y: Builder.real_div(x=real(x), y=real(y)),
        "mod": lambda x, y: Builder.mod(x=x, y=y),
    }
    for name, make in on_sizes.items():
        if _TORCH_OPS_REGISTRY.get_func(name) is None:
            _TORCH_OPS_REGISTRY.set_func_by_name(partial(translate, make), name)

    @register_torch_op(torch_alias=["graphtap::output"])  # type: ignore[untyped-decorator]
    def graphtap_output(context: Any, node: Any) -> None:
        context.add(Builder.identity(x=context[node.inputs[0]], name=node.name))

    @register_torch_op(torch_alias=["graphtap::stand_in"])  # type: ignore[untyped-decorator]
    def graphtap_stand_in(context: Any, node: Any) -> None:
        stand_in, tensors = standins.numbered(node.inputs[1]), [context[name] for name in node.inputs[0]]
        lowering = stand_in.lowering
        results = lowering(**stand_in.arguments_with(tensors)) if callable(lowering) else _layer(stand_in, tensors)
        context.add(list(results) if isinstance(results, (tuple, list)) else [results], node.name)


def _layer(stand_in: standins.StandIn, tensors: list[Any]) -> Any:
    """A custom layer has the Function's class name, its tensors as inputs and its scalars as parameters."""
    from coremltools.converters.mil import Builder
    from coremltools.converters.mil.mil import Operation, types
    from coremltools.converters.mil.mil.input_type import InputSpec, TensorInputType
    from coremltools.converters.mil.mil.ops.defs._op_reqs import register_op

    node, domains = stand_in.node, {bool: types.bool, int: types.int32, float: types.fp32, str: types.str}
    scalars = {name: scalar for name, scalar in stand_in.arguments.items() if naming.is_scalar(scalar)}
    scalars = {name: scalar if type(scalar) in domains else str(list(scalar)) for name, scalar in scalars.items()}
    inputs = dict(zip(identifiers([f"input{i}" for i in range(len(tensors))], scalars), tensors))
    specs = {name: TensorInputType(type_domain=tensor.dtype) for name, tensor in inputs.items()}
    specs |= {name: TensorInputType(const=True, type_domain=domains[type(scalar)]) for name, scalar in scalars.items()}
    results = tuple(
        types.tensor(types.fp32 if value.dtype and value.dtype.is_floating_point else types.int32, shape)
        for value, shape in zip(node.outputs, stand_in.shapes(tensors))
    )
    bindings = {"class_name": short_name(node.target), "description": full_name(node.target)}
    members = {
        "input_spec": InputSpec(**specs),
        "bindings": bindings | {"input_order": list(inputs), "parameters": list(scalars)},
        "type_inference": lambda self: results,
    }
    register_op(is_custom_op=True)(type(name := f"graphtap_layer{next(_LAYERS)}", (Operation,), members))
    return getattr(Builder, name)(**inputs, **scalars)
