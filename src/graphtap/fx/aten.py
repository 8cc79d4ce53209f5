"""The ATen level of `to_fx`. Calls that cannot be lowered stay as they are."""

from __future__ import annotations

import operator
from collections import Counter
from itertools import groupby
from typing import Any

import torch
from torch import fx, nn

from graphtap.errors import CheckFailedError
from graphtap.fx.writer import FxWriter
from graphtap.graph import Graph, Mode, Node, Value
from graphtap.graph.interpreter import successful_calls
from graphtap.lowering import Lowered, LoweringError, Segment, can_lower, lower


def add_lowered(builder: FxWriter, graph: Graph, needed: list[Value]) -> None:
    later, segments = set(needed), list[tuple[bool, Segment]]()
    calls = [node for node in graph.nodes if node.target is not None and "failed" not in node.marks]
    for mode, nodes in reversed(
        [(mode, list(nodes)) for mode, nodes in groupby(calls, _mode_if_lowerable)]
    ):
        segment = Segment.of(nodes, later, mode or graph.mode, graph.tensors)
        later.update(segment.inputs)
        segments.append((mode is not None, segment))
    for is_lowerable, segment in reversed(segments):
        lowered = _lower(segment, graph) if is_lowerable else None
        if lowered:
            _inline(builder, segment, lowered)
        else:
            builder.add(list(successful_calls(segment.nodes)))


def _mode_if_lowerable(node: Node) -> Mode | None:
    checks_data = node.kind == "check" and any(value.node.inner for value in node.inputs)
    needs_backward = node.kind == "function" and any(value.requires_grad for value in node.outputs)
    return node.mode if can_lower(node) and not checks_data and not needs_backward else None


def _lower(segment: Segment, graph: Graph) -> Lowered | None:
    # Stand-ins share no memory, so the lowering could not tell that a write shows in another input.
    owners = Counter(value.root for value in {value.first for value in segment.inputs})
    if any(owners[value.root] > 1 for node in segment.nodes for value in node.writes):
        return None
    try:
        return lower(segment, [_example(value, graph) for value in segment.inputs])
    except LoweringError:
        return None


def _example(value: Value, graph: Graph) -> object:
    if not value.is_tensor:
        return value.sample
    if value.node.kind != "input" and value in graph.tensors:
        return graph.tensors[value]
    return torch.empty_strided(
        value.shape, value.strides or (), dtype=value.dtype, device=value.device
    )


def _inline(builder: FxWriter, segment: Segment, lowered: Lowered) -> None:
    builder.switch(segment.mode._replace(autocast=()))  # its casts are among the ops
    inputs = builder.argument(segment.inputs)
    if not all(
        value.is_tensor and not value.varies for value in (*segment.inputs, *segment.outputs)
    ):
        call = builder.graph.create_node(
            "call_module", builder.path(Sized(lowered), "sized"), tuple(inputs)
        )
        builder.bind(tuple(segment.outputs), call)
        return
    graph = lowered.module.graph
    copies: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs))
    for node in graph.find_nodes(op="get_attr"):
        copies[node] = builder.attribute(
            operator.attrgetter(str(node.target))(lowered.module), "literal"
        )
    outputs: Any = builder.graph.graph_copy(graph, copies)
    builder.env.update(zip(segment.outputs, outputs))


class Sized(nn.Module):
    """ATen ops whose sizes vary, behind the test that they hold for these sizes."""

    def __init__(self, lowered: Lowered) -> None:
        super().__init__()
        self.ops, self._linked = lowered.module, lowered.link(lowered.module)

    def forward(self, *inputs: object) -> Any:
        if (outputs := self._linked(*inputs)) is None:
            raise CheckFailedError(
                "the ops do not hold for these sizes", remedy="Capture it again on these inputs."
            )
        return outputs
