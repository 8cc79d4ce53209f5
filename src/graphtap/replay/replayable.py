"""Which calls of a recording a replay makes, and whether it can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from graphtap.errors import NotReplayableError
from graphtap.graph import Node, Value, Varies
from graphtap.graph.interpreter import calls_in, is_bare_op
from graphtap.graph.signatures import short_name
from graphtap.monitor import Recording
from graphtap.monitor.tensors import hooks
from graphtap.replay.schedule import early_numbers

# Done with, once backward is in the graph.
_FOR_BACKWARD = (torch.Tensor.retain_grad, hooks.add_stand_in, hooks.node_of)
_MAKES_SPARSE = "_sparse_coo_tensor_with_dims_and_tensors"
_SPARSE_PLUMBING = (_MAKES_SPARSE, "_indices", "_values", "detach", "clone", "add", "add_")


class FixedSizesNeededError(NotReplayableError):
    """The same program could be replayed if no size were left open."""


def needs_autograd(node: Node) -> bool:
    if not node.mode.grad:
        return False
    if any(value.requires_grad for value in node.outputs):
        return True
    acts_on_inputs = bool(node.writes) or not node.outputs
    return acts_on_inputs and any(value.requires_grad for value in node.inputs)


def calls_to_make(recording: Recording, nodes: Sequence[Node]) -> Iterator[Node]:
    """The calls among the nodes.

    Where autograd has no use for a Function, its forward's calls take its place.
    """

    def is_inlined(node: Node) -> bool:
        return node.kind == "function" and (recording.differentiates or not needs_autograd(node))

    for node in calls_in(nodes, is_inlined):
        if not (recording.differentiates and node.target in _FOR_BACKWARD):
            yield node


def early_calls(recording: Recording) -> list[Node]:
    """The arithmetic and checks that need only the inputs. A replay makes these first."""
    return early_numbers(calls_to_make(recording, recording.graph.nodes))


def require_replayable(recording: Recording) -> None:
    """Raise if a recording, sound as far as Python goes, still cannot be replayed."""
    early = set(early_calls(recording))
    commit_point = None
    for node in calls_to_make(recording, recording.graph.nodes):
        if commit_point is None and "irreversible" in node.marks:
            commit_point = node
        if commit_point and node not in early:
            _require_no_check(node, commit_point)
        if (node.phase == "backward" and is_bare_op(node)) or "unpacked" in node.marks:
            _require_constant_ops(node)


def _require_no_check(node: Node, commit_point: Node) -> None:
    for call in (node, *node.walk()):
        if call.kind == "check" or "failed" in call.marks:
            cause = (
                "the program depends on a value that is known only after "
                f"{commit_point.name}, which cannot be undone"
            )
            raise _refusal(
                call.inputs, cause, call, "Compile the parts before and after it separately."
            )


def _require_constant_ops(node: Node) -> None:
    """These are replayed as the ATen ops that they ran, which hold sizes as constants."""
    values = (*node.inputs, *node.outputs)
    for value in values:
        if not (value.is_tensor and value.varies) or _hands_on_sparse_gradient(node, value):
            continue
        origin = _origin_of_sizes(value)
        cause = f"backward or torch.func needs the sizes of {origin.name}, which depend on the data"
        is_mask = any(given.dtype is torch.bool for given in origin.inputs)
        remedy = "Multiply by a mask rather than select with it." if is_mask else ""
        raise _refusal(values, cause, origin, remedy)
    if node.inner and ("opaque" in node.marks or node.kind == "function"):
        raise NotReplayableError(
            f"the program uses what {node.name} computed on the way", place=node.source
        )


def _hands_on_sparse_gradient(node: Node, value: Value) -> bool:
    """These ops take no count of its elements."""
    is_sparse = value.strides is None or short_name(_origin_of_sizes(value).target) == _MAKES_SPARSE
    return is_sparse and is_bare_op(node) and short_name(node.target) in _SPARSE_PLUMBING


def _origin_of_sizes(value: Value) -> Node:
    """The first call whose result's sizes vary as much as this value's."""
    while earlier := [other for other in value.node.inputs if other.varies >= value.varies]:
        value = earlier[0]
    return value.node


def _refusal(values: Sequence[Value], cause: str, node: Node, remedy: str) -> NotReplayableError:
    if max((value.varies for value in values), default=Varies.NEVER) is Varies.WITH_INPUTS:
        return FixedSizesNeededError(cause, place=node.source, remedy=remedy)
    return NotReplayableError(cause, place=node.source, remedy=remedy)
