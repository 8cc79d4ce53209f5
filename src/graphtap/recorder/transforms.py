"""Calls under `vmap`, `grad` and their kin, whose tensors are wrappers around real ones.

Such a call becomes a node on the real tensors, which stands only for the ops that it ran.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from graphtap.graph import Node
from graphtap.graph.trees import all_leaves, leaves, map_tree
from graphtap.recorder import ops
from graphtap.recorder.marks import reads_through_pointer
from graphtap.recorder.recorder import Open, Recorder

T = TypeVar("T")
is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_wrapper: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor


def has_wrappers(tree: object) -> bool:
    return any(map(is_wrapper, leaves(tree, Tensor)))


def unwrapped(tree: T) -> T:
    return cast(T, map_tree(_real, tree))


def _real(leaf: object) -> object:
    while isinstance(leaf, Tensor) and is_wrapper(leaf):
        leaf = torch._C._functorch.get_unwrapped(leaf)
    return leaf


def reads_values(opened: Open, result: object) -> bool:
    """As `item` does. `vmap` allows none of these, so the real tensors give the same answer."""
    gives_values = result is not None and not leaves(result, Tensor)
    return gives_values and bool(opened.inner) and opened.node.target not in ops.TEXTS


def finish_as_ops(recorder: Recorder, opened: Open, result: object) -> None:
    node, real = opened.node, unwrapped(result)
    is_known = all(
        part is None or (isinstance(part, Tensor) and recorder.tracker.entry(part))
        for part in all_leaves(real)
    )
    if not any(tensor.is_meta for tensor in leaves(real, Tensor)):
        opened.inner = [op for op in opened.inner if not _works_out_shape(op)]
    if opened.inner:
        opened.reads_data |= reads_through_pointer(recorder, opened, real, opened.inputs)
        recorder.finish(real, ["opaque"] if opened.reads_data else [])
    elif any(value.varies for value in opened.inputs):
        recorder.finish(real)  # only to have their sizes fixed
    else:
        recorder.open.pop()
    node.marks |= {"unpacked"}
    # Its ops would be repeated without the no_grad that may have been around one of them.
    writes_weight = any(
        value.requires_grad and value.root.node.target is None for value in node.writes
    )
    if not is_known or (writes_weight and node.mode.grad):
        recorder.observer.unexplained(f"{node.name}() is called under a torch.func transform")


def _works_out_shape(op: Node) -> bool:
    """Where a tangent is known to be zero, torch runs the op on the meta device instead."""
    return any(value.device and value.device.type == "meta" for value in op.outputs)
