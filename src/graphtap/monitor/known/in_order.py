"""For rows whose call uses no tensor of the graph, and yet has to keep its place among the ops."""

from __future__ import annotations

from collections.abc import Callable

import torch

from graphtap.monitor.context import Call, Context
from graphtap.monitor.tensors.in_order import InOrder


def record_in_order(
    context: Context,
    call: Call,
    action: Callable[[], object],
    replayed: InOrder,
    *,
    is_irreversible: bool = False,
) -> None:
    """The program gets what `action` returns, and each replay calls `replayed`."""

    def stand_in() -> object:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            answer = action()
        context.calls.safely(note)
        return answer

    def note() -> None:
        recorder = context.builder.recorder
        recorder.begin("op", replayed, (), {}, replayed.name)
        recorder.finish(None, ["opaque", "irreversible"] if is_irreversible else ["opaque"])

    context.replace(call, stand_in)
