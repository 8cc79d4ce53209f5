"""Cuts a block's ops into the parts that one plan can compute, and what must come between them.

A plan knows all its sizes when it starts. So an op whose result is a number, or has a size that
depends on data, ends a part.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from graphtap.graph.trees import leaves

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
READS = (aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default)
TENSOR_ASSERTIONS = (aten._assert_async.msg, aten._assert_async.default)
# These matter though nothing uses their results.
EFFECTS = (*TENSOR_ASSERTIONS, aten._assert_scalar.default, torch.ops.higher_order.with_effects)


@dataclass(eq=False)
class Part:
    ops: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)  # those of its ops that are used later


# A node is a read, a `nonzero`, an assertion, or a slice whose length is to be computed.
Step = Part | fx.Node


def is_number(op: fx.Node) -> bool:
    return isinstance(op.meta.get("val"), (*SYMBOLIC, int, float))


def needed_by(roots: Iterable[fx.Node]) -> set[fx.Node]:
    found, pending = set[fx.Node](), list(roots)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += op.all_input_nodes
    return found


def steps_of(ops: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> list[Step]:
    """`ops` are in order. Arithmetic on numbers makes no step, since each is a known expression."""
    steps: list[Step] = []
    part, owners = Part(), dict[fx.Node, Part]()
    after_part: list[fx.Node] = []  # the assertions on its results
    for op in ops:
        if op.target in (*READS, aten.nonzero.default):
            steps += [part, *after_part, op]
            part, after_part = Part(), []
        elif op.target is aten._assert_scalar.default:
            steps.append(op)
        elif op.target in TENSOR_ASSERTIONS:
            after_part.append(op)
        elif not is_number(op):
            if op.target is aten.slice.Tensor and op.meta.get("unbacked_bindings"):
                steps.append(op)
            part.ops.append(op)
            owners[op] = part
    steps += [part, *after_part]

    used_outside = set(outputs)
    for step in steps:
        if isinstance(step, Part):
            operands = (x for op in step.ops for x in op.all_input_nodes)
            used_outside.update(x for x in operands if owners.get(x) is not step)
        elif step not in owners:
            used_outside.update(step.all_input_nodes)
    for op, owner in owners.items():
        if op in used_outside:
            owner.outputs.append(op)
    return [step for step in steps if not isinstance(step, Part) or step.ops]


@dataclass
class Extracted:
    """A part as a graph of its own, whose inputs are the tensors and then the numbers."""

    module: fx.GraphModule
    tensors: list[fx.Node]  # of the whole graph
    numbers: list[Any]  # sympy's expressions


def extract(part: Part) -> Extracted:
    own = set(part.ops)
    operands = dict.fromkeys(x for op in part.ops for x in op.all_input_nodes if x not in own)
    tensors = [x for x in operands if not is_number(x)]
    values = leaves([op.meta["val"] for op in (*tensors, *part.ops)], Tensor)
    numbers: list[Any] = [size for value in values for size in value.shape]
    numbers += [x.meta["val"] for x in operands if is_number(x)]
    varying = {x.node.expr: x for x in numbers if isinstance(x, SYMBOLIC) and _constant(x) is None}

    graph, copies = fx.Graph(), dict[fx.Node, Any]()

    def placeholder(name: str, value: object) -> fx.Node:
        node = graph.placeholder(name)
        node.meta["val"] = value
        return node

    for op in tensors:
        copies[op] = placeholder(op.name, op.meta["val"])
    given = {expr: placeholder(f"number{i}", x) for i, (expr, x) in enumerate(varying.items())}
    for op in filter(is_number, operands):
        constant = _constant(op.meta["val"])
        copies[op] = given[op.meta["val"].node.expr] if constant is None else constant
    for op in part.ops:
        copies[op] = graph.node_copy(op, copies.__getitem__)
    # Each output is to have memory of its own.
    results = [graph.call_function(aten.clone.default, (copies[op],)) for op in part.outputs]
    for result, op in zip(results, part.outputs):
        result.meta["val"] = op.meta["val"]
    graph.output(results)
    return Extracted(fx.GraphModule(torch.nn.Module(), graph), tensors, list(varying))


def _constant(number: Any) -> object:
    """None unless it is one."""
    if not isinstance(number, SYMBOLIC):
        return number
    expr = number.node.expr
    return None if expr.free_symbols else number.node.pytype(expr)
