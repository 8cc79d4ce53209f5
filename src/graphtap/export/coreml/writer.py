"""Core ML, by way of coremltools."""

from __future__ import annotations

import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from graphtap.errors import ExportError
from graphtap.export import decompositions, naming
from graphtap.export.blocks import Body, blocks_of
from graphtap.export.coreml import ops as coreml_ops
from graphtap.export.coreml import states
from graphtap.export.coreml.states import State
from graphtap.export.dimensions import Dimensions
from graphtap.export.format import Format, NotRunnableError, Runner
from graphtap.export.interface import Interface, identifiers
from graphtap.export.pipeline import export
from graphtap.export.renaming import Names
from graphtap.export.report import ExportReport
from graphtap.graph import Graph, Node, Value
from graphtap.graph.relations import is_relation

_HAS_RUNTIME = sys.platform == "darwin"
# Core ML wants a greatest size for each dynamic dimension. Where the program sets none, it is the
# larger of these.
GREATEST_SIZE, GREATEST_GROWTH = 4096, 4


def write(
    graph: Graph,
    path: Path,
    *,
    precision: str = "float32",
    state: bool | list[str] = False,
    input_names: Names = None,
    output_names: Names = None,
    **options: Any,
) -> ExportReport:
    if not isinstance(state, bool | list) or (type(state) is list and {*map(type, state)} - {str}):
        raise TypeError("state takes True, False or a list of names")
    if precision not in ("float32", "float16"):
        raise ExportError(
            f"Core ML has no precision {precision!r}", remedy='Pass "float32" or "float16".'
        )
    return export(CoreML(precision, state), graph, path, (input_names, output_names), **options)


class CoreML(Format):
    name, title, suffix = "coreml", "Core ML", ".mlpackage"
    runtime = (
        "Apple's Core ML runtime"
        if _HAS_RUNTIME
        else "evaluating the saved MIL program (not Apple's runtime)"
    )
    packages = ("coremltools",)
    is_pure = True
    can_fail = False
    has_recurrent_ops = False
    calls = coreml_ops.CALLS

    def __init__(self, precision: str, state: bool | list[str]) -> None:
        super().__init__()
        self._precision, self._state = precision, state
        self.is_half = precision == "float16" or bool(state)  # Core ML has no other kind of state
        self._states: list[State] = []

    def kept(self, interface: Interface) -> list[Value]:
        return states.chosen(interface, self._state)

    def keeping_nothing(self) -> Format:
        return CoreML(self._precision, False) if self._state else self

    def example(self, tensor: Tensor) -> Tensor:
        """Core ML's inputs are contiguous arrays of float32 or int32, with a dimension at least."""
        dtype = torch.float32 if tensor.is_floating_point() else torch.int32
        return (tensor if tensor.dim() else tensor[None]).contiguous().to(dtype)

    def entering(self, tensor: Tensor, value: Value) -> Tensor:
        tensor = tensor if value.shape else tensor[0]
        return tensor != 0 if value.dtype is torch.bool else tensor.to(value.dtype)

    def leaving(self, tensor: Tensor) -> Tensor:
        """Each output needs an op of its own, which has the output's name."""
        output: Tensor = coreml_ops.OUTPUT(self.example(tensor))
        return output

    def names(self, inputs: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
        spelt = [
            name if re.match("[A-Za-z]", name) else f"var_{name}" for name in (*inputs, *outputs)
        ]
        names = identifiers(spelt, coreml_ops.RESERVED)
        return names[: len(inputs)], names[len(inputs) :]

    def write(
        self, exported: ExportedProgram, interface: Interface, report: ExportReport, path: Path
    ) -> None:
        import coremltools as ct

        from graphtap.export.coreml import translations as coreml_translations
        from graphtap.export.coreml.rebuilding import rebuilt

        if not find_spec("coremltools.libmilstoragepython"):
            cause = (
                f"coremltools {ct.__version__} was installed without the "
                "compiled parts that write a model"
            )
            raise ExportError(
                cause, remedy="Export from a version of Python that it has a wheel for."
            )
        coreml_ops.refuse_wide_integers(exported)
        coreml_translations.register()
        self._states = states.states_of(interface, self._state, report.inputs)
        # The only kind in which Apple runs custom layers.
        options: dict[str, object] = {"convert_to": "neuralnetwork"}
        if not self.custom_calls():
            precision = (
                ct.precision.FLOAT16 if self._precision == "float16" else ct.precision.FLOAT32
            )
            options = {"minimum_deployment_target": ct.target.iOS18, "compute_precision": precision}
        elif self.is_half:
            raise ExportError(
                "a model with a custom layer cannot be float16, or have state",
                remedy="Leave precision= and state= out.",
            )

        def convert(decomposed: ExportedProgram) -> Any:
            # Taking ops apart may have narrowed the bounds.
            inputs = _input_types(exported, interface, report)
            passes = ct.PassPipeline.DEFAULT
            # It masks by adding -inf, which an inf turns to NaN.
            passes.remove_passes(["common::select_optimization"])
            if interface.body or self._states:
                source = rebuilt(decomposed, inputs, report.outputs, interface.body, self._states)
                inputs = _without(inputs, [state.input for state in self._states])
            else:
                coreml_ops.tidy(source := decomposed, report.inputs, report.outputs)
            return ct.convert(
                source, inputs=inputs, pass_pipeline=passes, skip_model_load=True, **options
            )

        model = decompositions.converted(
            exported, coreml_ops.table(), convert, coreml_ops.culprit, "coremltools"
        )
        if interface.body:
            _refuse_conditions_on_wires(exported, interface, interface.body)
        model.user_defined_metadata.update(naming.metadata(interface, report.assumptions))
        model.save(str(path))
        report.state = [state.name for state in self._states]
        report.inputs = _without(report.inputs, [state.input for state in self._states])
        report.outputs = _without(report.outputs, [state.output for state in self._states])

    def load(self, path: Path, interface: Interface, report: ExportReport) -> Runner:
        import coremltools as ct

        from graphtap.export.coreml import mil

        custom = self.custom_calls()
        model = ct.models.MLModel(
            str(path),
            compute_units=ct.ComputeUnit.CPU_ONLY,
            skip_model_load=bool(custom) or not _HAS_RUNTIME,
        )
        if custom:
            raise NotRunnableError(f"only your app has the custom layer {custom[0]}")
        program, held = model if _HAS_RUNTIME else mil.Program(model), self._states

        def run(inputs: list[Tensor]) -> list[Tensor]:
            arrays = [tensor.numpy(force=True) for tensor in self.feeds(interface, inputs)]
            memory: Any = program.make_state() if held else None
            for state in (state for state in held if state.input < len(inputs)):
                memory.write_state(state.name, arrays[state.input])
            feeds = zip(report.inputs, _without(arrays, [state.input for state in held]))
            given = program.predict(dict(feeds), state=memory)
            results = [given[name] for name in report.outputs]
            for state in held:
                results.insert(state.output, memory.read_state(state.name))
            return [torch.from_numpy(np.array(result)) for result in results]

        return run


def _without(items: list[Any], positions: list[int]) -> list[Any]:
    return [item for position, item in enumerate(items) if position not in positions]


def _refuse_conditions_on_wires(
    exported: ExportedProgram, interface: Interface, body: Body
) -> None:
    """The bounds of the model's inputs say nothing of the sizes inside an arm."""
    for block in list(blocks_of(body))[1:]:
        dimensions = Dimensions(interface, exported, block)
        conditions = [f"{name} == {size}" for name, size in dimensions.fixed().items()]
        if conditions := conditions + list(map(dimensions.show, dimensions.conditions())):
            first = next((step.source for step in block.steps if isinstance(step, Node)), None)
            cause = (
                f"the calls from here on hold only where {conditions[0]}, "
                "which Core ML cannot check"
            )
            raise ExportError(
                cause, place=first, remedy="Fix that size, or export to ONNX or .pt2."
            )


def _input_types(
    exported: ExportedProgram, interface: Interface, report: ExportReport
) -> list[Any]:
    import coremltools as ct

    dimensions = Dimensions(interface, exported)
    names, ranges, types = dimensions.names, {}, []
    for name, value, sizes in zip(
        report.inputs, (interface.inputs | interface.carried).values(), dimensions.shapes
    ):
        for size, example in zip(sizes, value.shape):
            if size in names and size not in ranges:
                least, greatest = dimensions.bounds(size)
                greatest = greatest or max(GREATEST_SIZE, GREATEST_GROWTH * example)
                if not is_relation(names[size]):
                    report.dimensions[names[size]] = least, greatest
                ranges[size] = ct.RangeDim(least, greatest, default=example)
        dtype = np.float32 if value.dtype and value.dtype.is_floating_point else np.int32
        types.append(
            ct.TensorType(name, shape=[ranges.get(size, size) for size in sizes], dtype=dtype)
        )
    return types
