"""Rows for non-reentrant activation checkpointing, which works through hooks on saved tensors.

The hooks only keep the checkpoint's own books, so they are not watched. The function that they run
again during backward is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils import checkpoint

from graphtap import _C
from graphtap.frames import watch
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.table import row
from graphtap.recorder import Recorder

_autograd = torch._C._autograd


@row(checkpoint._checkpoint_hook)
def _begins_checkpoint(context: Context, call: Call) -> None:
    (frame,) = call.args
    context.note_created(frame)
    frame.recompute_fn = partial(_recompute, context.builder.recorder, frame.recompute_fn)
    context.tensors.backward.require_inside("a non-reentrant checkpoint runs Python in backward")


def _recompute(recorder: Recorder, function: Callable[..., object], *args: object) -> None:
    if not vars(recorder):  # the recording is over
        function(*args)
        return
    pack, unpack = _autograd._top_saved_tensors_default_hooks(True)
    pack = partial(_pack, recorder, len(recorder.open), pack)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            _C.call_watched(function, args, {})
    except checkpoint._StopRecomputationError as stop:
        stop.__traceback__ = None  # the monitor holds the error, and its frames hold activations


@watch.mutes
def _pack(
    recorder: Recorder, depth: int, pack: Callable[[Tensor], object], tensor: Tensor
) -> object:
    """A recomputation ends, with an exception, inside the call that saves its last tensor."""
    try:
        return pack(tensor)
    except checkpoint._StopRecomputationError:
        for opened in recorder.open[depth:]:
            opened.is_cut_short = True
        raise


@row(_autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks)
def _switches_hooks(context: Context, call: Call) -> None:
    if type(watch.running_frame().f_locals.get("self")) is not checkpoint._checkpoint_hook:
        context.builder.refuse("the program sets hooks on the tensors that autograd saves")
