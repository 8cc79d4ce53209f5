"""Makes an ONNX file fail where the program would take another path.

ONNX has no op for that, so an index does it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch
from onnxscript import ir, opset18
from torch import fx

from graphtap.errors import ExportError
from graphtap.export.dimensions import Dimensions

aten = torch.ops.aten
op: Any = opset18
_MESSAGE, _HOLDER = "graphtap.check", "graphtap.holder"
Check = tuple[Any, str]  # a value that has to be true, and the message if it is not
BOOL, DOUBLE, INT64 = ir.DataType.BOOL, ir.DataType.DOUBLE, ir.DataType.INT64


def _assertion(holds: object, message: str = "an assertion failed") -> object:
    """A node that `enforce` finds by its message."""
    marked: Any = op.Cast(
        op.Reshape(holds, op.Constant(value=ir.tensor(np.zeros(0, np.int64)))), to=BOOL
    )
    marked.producer().metadata_props[_MESSAGE] = message
    return marked


def _after(output: object, assertions: Sequence[object]) -> object:
    """The output, made to use the assertions so that they are not pruned before `enforce`."""
    marked: Any = op.Where(reduce(op.And, assertions), output, output)
    marked.producer().metadata_props[_HOLDER] = ""
    return marked


_ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)
TRANSLATIONS: dict[Any, Callable[..., Any]] = dict.fromkeys(_ASSERTIONS, _assertion)
TRANSLATIONS[_after] = _after


def keep_assertions(module: fx.GraphModule) -> fx.GraphModule:
    """All but those about types, which an ONNX file fixes anyway."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target in (
            aten._assert_tensor_metadata.default,
            aten.sym_constrain_range_for_size.default,
        ):
            graph.erase_node(node)
    if assertions := [node for node in graph.nodes if node.target in _ASSERTIONS]:
        for node in assertions:
            node.meta["val"] = None
        first = graph.output_node().all_input_nodes[0]  # a copy, as every output is
        graph.output_node().prepend(first)
        first.target, first.args, first.kwargs = _after, (first.args[0], assertions), {}
    module.recompile()
    return module


def enforce(graph: ir.Graph, dimensions: Dimensions) -> None:
    """Every output waits for every check, so that no runtime can prune one."""
    checks = take_assertions(graph) + size_checks(graph, list(graph.inputs), dimensions)
    if checks:
        wait_for(graph, all_pass(graph, checks))


def take_assertions(graph: ir.Graph) -> list[Check]:
    checks = [
        (node.outputs[0], node.metadata_props.pop(_MESSAGE))
        for node in graph
        if _MESSAGE in node.metadata_props
    ]
    for holder in [node for node in graph if node.metadata_props.pop(_HOLDER, None) is not None]:
        output = holder.inputs[1]
        assert output is not None
        holder.outputs[0].replace_all_uses_with(output, replace_graph_outputs=True)
        graph.remove(holder, safe=True)
    return checks


def size_checks(
    graph: ir.Graph, inputs: list[ir.Value], dimensions: Dimensions, are_wires: bool = False
) -> list[Check]:
    """A runtime checks the fixed sizes of the file's inputs, but not those of wires."""
    # torch.onnx leaves open a size that became fixed.
    for value, shape in zip(inputs, () if are_wires else dimensions.shapes):
        value.shape = ir.Shape([size if type(size) is int else str(size) for size in shape])
    places = [(size, inputs[index], dim) for index, dim, size in dimensions.open_places()]
    for size, value, dim in places:
        if are_wires and type(size) is int and value.shape is not None:
            value.shape = ir.Shape([None if i == dim else n for i, n in enumerate(value.shape)])
    kept = [
        (sympy.sympify(size), *rest) for size, *rest in places if are_wires or type(size) is not int
    ]
    return list(_Sizes(ir.tape.Tape(graph), kept, dimensions).checks())


def all_pass(graph: ir.Graph, checks: list[Check], first: int = 0) -> ir.Value:
    """A value that is true, or that cannot be computed."""
    tape = ir.tape.Tape(graph)
    gates = [
        _gate(tape, holds, f"check {i}: {message}")
        for i, (holds, message) in enumerate(checks, first)
    ]
    passed: ir.Value = reduce(lambda a, b: tape.op("And", [a, b]), gates)
    passed.type, passed.shape = ir.TensorType(BOOL), ir.Shape([])
    return passed


def wait_for(graph: ir.Graph, passed: ir.Value) -> None:
    tape = ir.tape.Tape(graph)
    for i, output in enumerate(graph.outputs):
        if output.dtype == BOOL:
            gated = tape.op("And", [output, passed])
        else:
            gated = tape.op("Mul", [output, tape.op("Cast", [passed], {"to": output.dtype})])
        gated.type, gated.shape, graph.outputs[i] = output.type, output.shape, gated


def _constant(tape: Any, value: object) -> object:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(value))})


def _gate(tape: Any, holds: Any, name: str) -> Any:
    """True, or an index out of range. onnxruntime's error has the name of the node."""
    index = tape.op("Cast", [tape.op("Not", [holds])], {"to": INT64})
    return tape.op("Gather", [_constant(tape, [True]), index], name=name)


_FOLDED = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "And": "And", "Or": "Or"}
_DIRECT = {
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], "Pow"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "Div"),
    **dict.fromkeys(["floor", "FloorToInt"], "Floor"),
    **dict.fromkeys(["ceiling", "CeilToInt"], "Ceil"),
    **dict.fromkeys(["ToFloat", "Identity"], "Identity"),
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "Abs": "Abs",
    "Not": "Not",
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}


class _Sizes:
    """Computes torch's conditions on sizes from the shapes of the inputs.

    Doubles hold every size exactly.
    """

    def __init__(self, tape: Any, places: list[Any], dimensions: Dimensions) -> None:
        """Each place is a size, an input, and the dimension that has it."""
        self._tape, self._places, self._dimensions = tape, places, dimensions
        self._owners = {
            size: (value, dim) for size, value, dim in reversed(self._places) if size.is_Symbol
        }

    def checks(self) -> Iterator[tuple[Any, str]]:
        # Runtimes do not compare dimensions that have the same name.
        for size, value, dim in self._places:
            if self._owners.get(size) != (value, dim) and size.free_symbols <= self._owners.keys():
                holds = self._tape.op("Equal", [self._size(value, dim), self._compute(size)])
                yield (
                    holds,
                    f"dimension {dim} of {value.name} has to be {self._dimensions.show(size)}",
                )
        for condition in self._dimensions.conditions():
            yield (
                self._compute(condition),
                f"the file holds only where {self._dimensions.show(condition)}",
            )

    def _size(self, value: ir.Value, dim: int) -> object:
        size = self._tape.op(
            "Gather", [self._tape.op("Shape", [value]), _constant(self._tape, dim)]
        )
        return self._tape.op("Cast", [size], {"to": DOUBLE})

    def _compute(self, expression: Any) -> object:
        make, kind = self._tape.op, type(expression).__name__
        if expression.is_Symbol:
            return self._size(*self._owners[expression])
        if expression.is_Number:
            return _constant(self._tape, float(expression))
        args = [self._compute(arg) for arg in expression.args]
        if kind in _FOLDED:
            return reduce(lambda a, b: make(_FOLDED[kind], [a, b]), args)
        if kind in _DIRECT:
            return make(_DIRECT[kind], args)
        if kind == "Unequality":
            return make("Not", [make("Equal", args)])
        if kind in ("TruncToInt", "TruncToFloat"):
            return make("Cast", [make("Cast", args, {"to": INT64})], {"to": DOUBLE})
        if kind in ("FloorDiv", "CleanDiv"):
            return make("Floor", [make("Div", args)])
        if kind in ("Mod", "PythonMod"):
            return make(
                "Sub", [args[0], make("Mul", [make("Floor", [make("Div", args)]), args[1]])]
            )
        cause = (
            "the graph holds only for some values of "
            f"{self._dimensions.show(expression)}, which ONNX cannot check"
        )
        raise ExportError(cause, remedy="Leave that dimension out of dynamic=, or export to .pt2.")
