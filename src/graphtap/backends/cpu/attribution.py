"""Says which of a segment's calls each step of its plan stands for.

A plan keeps no names, so that like layers can share it. The compiler's passes are therefore run
again, though no C++ is compiled.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import fx

from graphtap.backends.cpu.target import CPU
from graphtap.compiler.ir.operations import Chain, HostCall, LibraryCall, Loop, Operation
from graphtap.compiler.pipeline import optimised
from graphtap.graph import Value
from graphtap.lowering import Segment, lower
from graphtap.lowering.writes import rule_of


class PlanStep(NamedTuple):
    name: str
    is_kernel: bool  # or else a call of ATen
    calls: list[str]  # the names of nodes


def plan_steps(segment: Segment, frozen: Collection[int]) -> list[PlanStep]:
    """At the recorded sizes. A view, a constant or an unused result is in no step."""
    lowered = lower(segment, [_example(value) for value in segment.inputs])
    fixed = [position for position, source in enumerate(lowered.sources) if source in frozen]
    operations = optimised(lowered.module, CPU, fixed).operations
    ops = {op.name: op for op in lowered.module.graph.nodes if op.op == "call_function"}
    results = [[ops[x.name] for x in step.writes if x.name in ops] for step in operations]
    computed = {op for step in results for op in step}
    varying = _varying(lowered.module.graph, fixed)
    steps = []
    for operation, own in zip(operations, results):
        if name := _name(operation):
            is_kernel = not isinstance(operation, HostCall)
            members = _with_inlined(own, varying - computed) if is_kernel else own
            calls = dict.fromkeys(op.meta["call"] for op in sorted(members))
            steps.append(PlanStep(name, is_kernel, list(calls)))
    return steps


def _example(value: Value) -> object:
    if value.dtype is None:
        return value.sample
    with torch.inference_mode(False):
        return torch.empty_strided(
            value.shape, value.strides or (), dtype=value.dtype, device=value.device
        )


def _name(operation: Operation) -> str:
    if isinstance(operation, Loop):
        return "reduction" if any(operation.reduced) else "pointwise"
    if isinstance(operation, LibraryCall):
        return operation.label
    if isinstance(operation, Chain):
        return ", ".join(dict.fromkeys(call.label for call in operation.calls))
    if isinstance(operation, HostCall) and not (operation.is_view or operation.is_scalar):
        return str(getattr(operation.function, "__name__", "function"))
    return ""


def _varying(graph: fx.Graph, frozen: Collection[int]) -> set[fx.Node]:
    """The ops that depend on an input. The others are computed before the first call."""
    inputs = graph.find_nodes(op="placeholder")
    found = {node for position, node in enumerate(inputs) if position not in frozen}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found.difference(inputs)


def _with_inlined(own: list[fx.Node], without_step: set[fx.Node]) -> Iterator[fx.Node]:
    """An op that has no step of its own is computed by each kernel that reads it."""
    yield from own
    pending, seen = list(own), set(own)
    while pending:
        for op in pending.pop().all_input_nodes:
            if op in without_step and op not in seen:
                seen.add(op)
                pending.append(op)
                if _computes(op):
                    yield op


def _computes(op: fx.Node) -> bool:
    is_aten = isinstance(op.target, torch._ops.OpOverload)
    is_tensor = isinstance(op.meta["val"], torch.Tensor | tuple | list)
    return is_aten and is_tensor and rule_of(op.target).kind != "view"
