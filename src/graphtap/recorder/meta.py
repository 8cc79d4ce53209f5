"""Lets a program on the meta device branch on values that need no weight, such as position ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphtap.graph import Node, Value, evaluator
from graphtap.graph.trees import map_tree

if TYPE_CHECKING:
    from graphtap.recorder.recorder import Recorder

_READS = set(
    map(
        id,
        (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default, Tensor.tolist),
    )
)
_LARGEST = 1 << 24  # elements


class _NeedsWeightsError(Exception):
    pass


def stand_in(
    recorder: Recorder, function: Callable[..., object], args: tuple[Any, ...]
) -> Callable[..., object]:
    """`function`, unless it reads a meta tensor that can be computed for real from the ops recorded
    so far.
    """
    if id(function) not in _READS:
        return function
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if not args[0].is_meta:
            return function
        try:
            answer = function(*(_compute(recorder, tensor) for tensor in args))
        except _NeedsWeightsError:
            return function  # which raises what eager does
    return lambda *_: answer


def _compute(recorder: Recorder, tensor: Tensor) -> object:
    wanted = recorder.entry(tensor).value
    calls = [*recorder.graph.nodes, *(call for opened in recorder.open for call in opened.inner)]
    needed, cone = {wanted.root}, list[Node]()
    for op in reversed([op for call in calls for op in (call, *call.walk()) if not op.inner]):
        if op.target is not None and any(
            value.root in needed for value in (*op.outputs, *op.writes)
        ):
            cone.append(op)
            needed.update(value.root for value in op.inputs)
    known = recorder.graph.tensors
    outside = [value for value in needed if value.node.target is None or value in known]
    if any(value not in known or known[value].is_meta for value in outside):
        raise _NeedsWeightsError
    env: dict[Value, object] = {value: known[value].clone() for value in outside}
    for op in reversed(cone):
        if "random" in op.marks or any(
            torch.Size(value.shape).numel() > _LARGEST for value in op.outputs
        ):
            raise _NeedsWeightsError
        args, kwargs = map_tree(_on_cpu, evaluator.substitute((op.args, op.kwargs), env))
        evaluator.Evaluator(env).bind(op.result, op.target(*args, **kwargs))
    return env[wanted]


def _on_cpu(leaf: object) -> object:
    return (
        torch.device("cpu")
        if isinstance(leaf, torch.device | str) and str(leaf) == "meta"
        else leaf
    )
