"""The first call that cannot be undone.

After it the program cannot be run again, so it may not catch errors.
"""

from __future__ import annotations

import sys
from types import FrameType

import torch

from graphtap.frames import cpython, watch
from graphtap.graph import Node
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.tensors.mutations import history_changed_by, is_outside, reshapes_outside

# Blocks that only put a setting back, which replay does too when it fails.
_HARMLESS_BLOCKS = (
    torch.no_grad,
    torch.enable_grad,
    torch.set_grad_enabled,
    torch.inference_mode,
    torch.autocast,
)


class CommitPoint:
    def __init__(self, builder: RecordingBuilder, root: FrameType) -> None:
        self._builder, self._root = builder, root
        self.node: Node | None = None
        self.stack: watch.Stack = ()

    def recorded(self, node: Node) -> None:
        if node.writes and any(map(is_outside, history_changed_by(node))):
            node.marks |= {"irreversible"}
        if self._builder.strict and any(map(reshapes_outside, node.outputs)):
            node.marks |= {"opaque", "irreversible"}
        if self.node is None and "irreversible" in node.marks:
            self.node, self.stack = node, watch.users_lines(self._root)
        if self.node and self.is_in_open_block():
            self._builder.refuse(
                f"a try or with block is open after {self.node.name}, which cannot be undone"
            )

    def is_in_open_block(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._root:
            is_users = watch.origin(frame.f_code.co_filename) is watch.Origin.USER
            if is_users and not all(
                isinstance(block, _HARMLESS_BLOCKS) for block in cpython.open_blocks(frame)
            ):
                return True
            frame = frame.f_back
        return False
