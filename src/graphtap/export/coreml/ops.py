"""Brings an exported program down to the ops that coremltools converts rightly."""

from __future__ import annotations

import operator
import re
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import ExportedProgram

from graphtap.errors import ExportError
from graphtap.export import naming, rewrites
from graphtap.export.formulas import table_for
from graphtap.export.formulas.reductions import dropout
from graphtap.export.formulas.table import standard
from graphtap.export.interface import identifiers
from graphtap.graph.op_facts import Op

aten = torch.ops.aten

_LIBRARY = torch.library.Library("graphtap", "FRAGMENT")
_LIBRARY.define("output(Tensor x) -> Tensor")
OUTPUT = torch.ops.graphtap.output.default
_LIBRARY.impl("output", torch.clone, "CPU")  # torch computes with constants while it traces
torch.library.register_fake(OUTPUT, torch.empty_like, lib=_LIBRARY)

# coremltools would rename an input or output that has one of these names.
RESERVED = (
    "any bool program func tensor list dict tuple true false string state self "
    "bf16 fp16 fp32 fp64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
).split()
_NO_OPS = (aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)
_POOLS = [
    getattr(aten, f"{kind}_pool{rank}d").default for kind in ("max", "avg") for rank in (1, 2, 3)
]
# coremltools has these, but converts them wrongly, or only in part.
_BY_PARTS = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)


def _lstm(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Taken apart by torch 2.10, it gives its states one dimension too many."""
    output, *states = torch.lstm(x, *args)
    initial = next(arg for arg in args if isinstance(arg, (tuple, list)))
    return output, *(state.reshape(like.shape) for state, like in zip(states, initial))


CALLS: dict[object, Callable[..., object]] = rewrites.CALLS | {
    F.dropout: dropout,
    torch.lstm: _lstm,
}


def _is_known(op: Op) -> bool:
    from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
    from coremltools.converters.mil.frontend.torch.utils import sanitize_op_kind

    return _TORCH_OPS_REGISTRY.get_func(sanitize_op_kind(op.__name__)) is not None


@cache
def table() -> dict[object, Callable[..., object]]:
    defaults = standard()
    needed = {
        op: parts
        for op, parts in defaults.items()
        if not _is_known(op) or op.overloadpacket in _BY_PARTS
    }
    return needed | table_for("coreml")


def refuse_wide_integers(exported: ExportedProgram) -> None:
    """coremltools would keep their low 32 bits.

    Only the end of a slice may be larger, to mean "all".
    """
    signature, tensors = exported.graph_signature, exported.state_dict | exported.constants
    held = {spec.arg.name: tensors.get(spec.target or "") for spec in signature.input_specs}

    def is_wide(arg: object) -> bool:
        if isinstance(arg, torch.fx.Node):
            tensor = held.get(arg.name)
            return (
                isinstance(tensor, Tensor)
                and tensor.dtype is torch.int64
                and bool((tensor.int() != tensor).any())
            )
        return type(arg) is int and not -(2**31) <= arg < 2**31

    for op in exported.graph.nodes:
        result = op.meta.get("val")
        gives_integers = isinstance(result, Tensor) and result.dtype is torch.int64
        if gives_integers and op.target is not aten.slice.Tensor and any(map(is_wide, op.args)):
            cause, remedy = (
                "this integer does not fit Core ML's int32",
                "Use a smaller one, or export to ONNX or .pt2.",
            )
            raise ExportError(cause, place=naming.about(op).get("source"), remedy=remedy)


def tidy(exported: ExportedProgram, inputs: list[str], outputs: list[str]) -> None:
    graph = exported.graph
    for op in reversed(graph.nodes):
        if op.target in _NO_OPS:
            op.replace_all_uses_with(op.args[0])
        if op.target is operator.floordiv:  # under that name, coremltools makes a float of a size
            op.target = operator.ifloordiv
        # coremltools does not know that the stride defaults to the kernel's size.
        if op.target in _POOLS:
            op.args = (*op.args[:2], (op.args[2:3] or [[]])[0] or op.args[1], *op.args[3:])
        if op.op == "call_function" and not op.users:
            graph.erase_node(op)
    _rename(exported, inputs, outputs)


def _rename(exported: ExportedProgram, inputs: list[str], outputs: list[str]) -> None:
    """Core ML names ops, inputs and outputs as the fx nodes are named."""
    signature, ops = exported.graph_signature, list(exported.graph.nodes)[:-1]
    names = dict(zip(map(str, signature.user_inputs), inputs)) | dict(
        zip(map(str, signature.user_outputs), outputs)
    )
    rest = [op for op in ops if op.name not in names]
    wanted = [f"{naming.about(op).get('call', '')}_{op.name}".lstrip("_").lower() for op in rest]
    names |= dict(zip((op.name for op in rest), identifiers(wanted, names.values())))
    for op in ops:
        op.name = names[op.name]
    for spec in (*signature.input_specs, *signature.output_specs):
        spec.arg.name = names[spec.arg.name]


def culprit(exported: ExportedProgram, error: BaseException) -> torch.fx.Node | None:
    """The node that coremltools was at is in its frames."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [
        getattr(f.f_locals.get("node"), "name", None)
        for f in frames
        if f.f_code.co_name == "convert_single_node"
    ]
    names += re.findall(r"Unsupported fx node (\w+)", str(error))
    return next((op for op in exported.graph.nodes if op.name in names), None)
