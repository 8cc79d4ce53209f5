"""How calls involve accelerators, which do their work some time after it is handed to them."""

from __future__ import annotations

import torch

from graphtap.graph.ir import Node

_CPU = torch.device("cpu")


def is_accelerator(device: torch.device | None) -> bool:
    return device is not None and device != _CPU and device.type not in ("cpu", "meta")


def uses_accelerator(node: Node) -> bool:
    return any(is_accelerator(value.device) for value in (*node.inputs, *node.outputs))


def meets_the_host(node: Node) -> bool:
    """Whether the call may wait for an accelerator, or leave a copy in flight to or from one.

    A copy can be read only after a later wait, though no tensor passes from that wait to the
    reader. A scalar operand on the host is not copied.
    """
    if not uses_accelerator(node):
        return False
    moved = [*node.outputs, *node.writes, *(value for value in node.inputs if value.shape)]
    gives_number = bool(node.inner) and not all(value.is_tensor for value in node.outputs)
    return gives_number or "opaque" in node.marks or any(value.device == _CPU for value in moved)
