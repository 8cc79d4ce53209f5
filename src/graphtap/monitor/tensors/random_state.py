"""Follows the state of torch's default generator, to tell when restoring it changes nothing.

A checkpoint saves and restores it around each recomputation, whether or not anything is drawn.
"""

from __future__ import annotations

import torch
from torch import Tensor

from graphtap.graph import Node, Value
from graphtap.graph.op_facts import facts_of
from graphtap.recorder import Recorder


class RandomState:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._current = object()  # stands for the state, whatever it is at replay
        self._saved: dict[Value, object] = {}

    def is_current(self, state: object) -> bool:
        """Whether, at every replay, the generator is in this state already."""
        entry = self._recorder.tracker.entry(state) if isinstance(state, Tensor) else None
        return entry is not None and self._saved.get(entry.value) is self._current

    def recorded(self, node: Node) -> None:
        for value in node.writes:
            self._saved.pop(value.root, None)
        if node.target is torch.get_rng_state and node.outputs:
            self._saved[node.outputs[0]] = self._current
        elif node.target is torch.set_rng_state and node.inputs:
            self._current = self._saved.get(node.inputs[0]) or object()
        elif node.kind != "function" and _may_draw(node):
            self._current = object()


def _may_draw(node: Node) -> bool:
    if node.marks & {"random", "irreversible", "escape", "failed"}:
        return True
    # As in attention whose rate of dropout varies, and is 0 for now.
    takes_number = not all(value.is_tensor for value in node.inputs)
    return takes_number and any(facts_of(op.target).may_draw for op in node.inner)
