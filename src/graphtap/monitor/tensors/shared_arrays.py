"""Memory that a tensor and a numpy array share.

No plan knows that the two are one, so neither may be written.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from graphtap.errors import NotReplayableError
from graphtap.graph import Node, Value
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.containers import Containers
from graphtap.monitor.tensors.arguments import Arguments


class SharedArrays:
    def __init__(
        self, builder: RecordingBuilder, containers: Containers, arguments: Arguments
    ) -> None:
        self._builder, self._containers, self._arguments = builder, containers, arguments
        # C code took a tensor for an array, and nothing accounts for that yet.
        self.unseen_read: Node | None = None
        self._shared: set[Value] = set()  # memory that followed arrays are on

    def require_all_reads_seen(self) -> None:
        if self.unseen_read:
            cause = "a tensor is handed to numpy in a way that graphtap cannot follow"
            raise NotReplayableError(
                cause, place=self.unseen_read.source, remedy="Call its numpy() first."
            )

    def recorded(self, node: Node) -> None:
        if node.target is Tensor.__array__ and not self.unseen_read:
            self.unseen_read = node
        is_followed = any(
            type(value.sample) is np.ndarray for value in (*node.inputs, *node.outputs)
        )
        if (
            is_followed
            and node.target is not torch.tensor
            and any(value.is_tensor for value in node.outputs)
        ):
            for value in (value for value in node.inputs if type(value.sample) is np.ndarray):
                self._containers.arrays.lend(value.sample)
        if is_followed and node.target is not torch.tensor and not isinstance(node.target, type):
            self._shared.update(v.root for v in (*node.inputs, *node.outputs) if v.is_tensor)
        if any(value.root in self._shared for value in node.writes):
            self._builder.refuse(
                "the program writes to a tensor whose memory is a numpy array's", "Clone it first."
            )
        if (
            node.target in (torch.as_tensor, torch.asarray)
            and type(node.args[0] if node.args else None) is np.ndarray
        ):
            array = self._arguments.latest_array() if self._arguments.latest_array else None
            assert array is not None  # the call is still holding it
            self._containers.arrays.share(array)
