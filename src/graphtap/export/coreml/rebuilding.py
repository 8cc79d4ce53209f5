"""A MIL program with what coremltools' conversion does not give: control flow and state."""

from __future__ import annotations

from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil.mil import Builder, Function, Program, types
from torch.export import ExportedProgram

from graphtap.export.blocks import Body
from graphtap.export.coreml import nesting
from graphtap.export.coreml import ops as coreml_ops
from graphtap.export.coreml.copying import Copier
from graphtap.export.coreml.states import State

_STARTED = "graphtap_started"  # a state that is 0 until the first prediction


def rebuilt(
    decomposed: ExportedProgram,
    inputs: list[Any],
    outputs: list[str],
    body: Body | None,
    states: list[State],
) -> Any:
    """`inputs` has the file's input types. It and `outputs` include what the states replace."""
    main = _converted(decomposed, inputs)
    given = list(main.inputs.values())[: len(inputs)]
    slots = {var.name: Builder.placeholder(var.shape, var.dtype) for var in given}
    shapes = {state.name: given[state.input].shape for state in states}
    shapes |= {_STARTED: (1,)} if any(state.initial is not None for state in states) else {}
    slots |= {name: Builder.state_tensor_placeholder(s, types.fp16) for name, s in shapes.items()}
    with Function(slots, opset_version=main.opset_version) as function:
        values = [function.inputs[var.name] for var in given]
        started = _start(function.inputs[_STARTED]) if _STARTED in slots else None
        for state in states:
            values[state.input] = _read(state, function.inputs[state.name], started)
        if body:
            results = nesting.nested(main, body, values)
        else:
            results = Copier(main).copy(dict(zip(given, values)), main.outputs)
        named = dict(zip(outputs, results))
        for state in states:
            value = Builder.cast(x=named.pop(outputs[state.output]), dtype="fp16")
            Builder.coreml_update_state(state=function.inputs[state.name], value=value)
        function.set_outputs([Builder.identity(x=var, name=name) for name, var in named.items()])
    program = Program()
    program.add_function("main", function)
    return program


def _converted(decomposed: ExportedProgram, inputs: list[Any]) -> Any:
    """The straight function. After the file's inputs it takes the wires between blocks."""
    signature, ops = decomposed.graph_signature, {op.name: op for op in decomposed.graph.nodes}
    wires = [ops[str(name)].meta["val"] for name in signature.user_inputs[len(inputs) :]]
    inputs = [*inputs, *(_wire_type(f"graphtap_wire{i}", val) for i, val in enumerate(wires))]
    results = [f"graphtap_result{i}" for i in range(len(signature.user_outputs))]
    coreml_ops.tidy(decomposed, [each.name for each in inputs], results)
    program = ct.convert(
        decomposed,
        inputs=inputs,
        convert_to="milinternal",
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT32,
        pass_pipeline=ct.PassPipeline.EMPTY,
    )
    return program.functions["main"]


def _wire_type(name: str, val: torch.Tensor) -> Any:
    """The bounds that coremltools asks for do not reach the file."""
    shape = [size if type(size) is int else ct.RangeDim(1, 2**20) for size in val.shape]
    dtype = np.float32 if val.is_floating_point() else np.int32
    return ct.TensorType(name, shape=shape, dtype=dtype)


def _start(flag: Any) -> Any:
    """Whether an earlier prediction has set the flag."""
    before = Builder.read_state(input=flag)
    Builder.coreml_update_state(
        state=flag, value=Builder.maximum(x=before, y=np.ones(1, np.float16))
    )
    return Builder.cast(x=before, dtype="bool")


def _read(state: State, slot: Any, started: Any) -> Any:
    value = Builder.cast(x=Builder.read_state(input=slot), dtype="fp32")
    if state.initial is None:
        return value
    initial = torch.atleast_1d(state.initial).float().numpy(force=True)
    return Builder.select(cond=started, a=value, b=initial)
