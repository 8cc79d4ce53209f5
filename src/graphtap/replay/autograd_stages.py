"""Which calls can become one autograd node, and where to cut a stage so that they can."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import torch

from graphtap.graph import Node, Value
from graphtap.lowering import Segment
from graphtap.monitor.tensors.mutations import history_changed_by

_NUMBERS = (int, float, bool, torch.Size)
_FEWEST_CALLS = 8  # a piece with fewer saves less than its autograd node costs


def is_eligible(segment: Segment) -> bool:
    results = [value for value in segment.outputs if value.requires_grad]
    given = {value.root for value in segment.inputs}
    if len(results) != 1 or results[0].root in given:
        return False
    leaving = given | {value.root for value in segment.outputs if not value.requires_grad}
    changes_history = any(
        value.root in leaving for node in segment.nodes for value in history_changed_by(node)
    )
    is_plain = all(value.is_tensor or type(value.sample) in _NUMBERS for value in segment.inputs)
    is_reproducible = all(
        v.device.type == "cpu"
        for n in segment.nodes
        if "random" in n.marks
        for v in n.outputs
        if v.device
    )
    return (
        is_plain
        and is_reproducible
        and not changes_history
        and all(n.kind != "function" for n in segment.nodes)
    )


def hidden_writes(nodes: Sequence[Node]) -> set[Node]:
    """The calls that change a differentiable tensor behind autograd's back, and the reads of
    `.data` that they use.
    """
    differentiable, found = set[Value](), set[Node]()
    for node in nodes:
        if any(value.root in differentiable for value in node.writes) and not history_changed_by(
            node
        ):
            found.add(node)
        differentiable.update(value.root for value in node.outputs if value.requires_grad)
        differentiable.update(value.root for value in history_changed_by(node))
    written = {value.root for node in found for value in node.writes}
    return found | {
        n
        for n in nodes
        if n.target is getattr and n.args[1] == "data" and n.args[0].root in written
    }


def cut(nodes: list[Node], needed: Collection[Value]) -> Iterator[list[Node]]:
    """The nodes, in the longest runs that one differentiable tensor leaves, and what lies between
    those.
    """
    last_use = {value.first: index for index, node in enumerate(nodes) for value in node.inputs}
    last_use |= {value: len(nodes) for node in nodes for value in node.outputs if value in needed}
    done = start = 0
    while start < len(nodes):
        end, looked = _longest_run(nodes, start, last_use)
        if end - start < _FEWEST_CALLS and (start, end) != (0, len(nodes)):
            start += 1 + (looked - start) // 16  # so that the search stays about linear
            continue
        yield from filter(None, [nodes[done:start], nodes[start:end]])
        done = start = end
    yield from filter(None, [nodes[done:]])


def _longest_run(nodes: list[Node], start: int, last_use: dict[Value, int]) -> tuple[int, int]:
    """Where the run from `start` ends, and how far the search went."""
    end, made, leaving, lasting = start, set[Value](), set[Value](), 0
    for index in range(start, len(nodes)):
        node = nodes[index]
        if lasting > 1 or any(value.root not in made for value in history_changed_by(node)):
            return end, index
        made.update(node.outputs)
        # An input that is only handed back was not made here, and does not leave from here.
        fresh = {
            value.first for value in node.outputs if value.requires_grad and value.first in made
        } - leaving
        lasting += sum(last_use.get(value) == len(nodes) for value in fresh)
        leaving = {value for value in leaving | fresh if last_use.get(value, index) > index}
        if len(leaving) == 1:
            end = index + 1
    return end, len(nodes)
