"""Rows for DistributedDataParallel.

Its reducer is C++ that hooks into autograd, so a replay calls it where the program did, and runs
backward as one call. Gradients are then reduced as they become ready, as in eager. That call is the
commit point: all that comes before it can be done again by a rank whose check has failed.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from graphtap.frames import watch
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.in_order import record_in_order
from graphtap.monitor.known.table import row
from graphtap.monitor.state.builder import WarmingUpError
from graphtap.monitor.tensors.in_order import InOrder

# With these, which gradients exist or what memory they share depends on other ranks.
_UNSUPPORTED = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")
_SYNC = "_sync_buffers"


def _methods(owner: str, *names: str) -> list[object]:
    """None where torch was built without `distributed`."""
    cls = getattr(torch.distributed, owner, None)
    return [vars(cls)[name].__func__ for name in names] if cls else []


@row(DistributedDataParallel._pre_forward)
def _begins_forward(context: Context, call: Call) -> None:
    builder, model = context.builder, call.args[0]
    if not builder.strict:
        return
    context.tensors.backward_calls.saw_parallel_forward = True
    for option in _UNSUPPORTED:
        context.attributes.load(model, option)
        if getattr(model, option):
            builder.refuse(f"DistributedDataParallel has {option}=True", remedy="")
    context.attributes.load(model, "_has_rebuilt_buckets")
    if torch.is_grad_enabled() and not model._has_rebuilt_buckets:
        raise WarmingUpError  # its second iteration does that, with a collective


@row(*_methods("Logger", "set_runtime_stats_and_log"))
@row(*_methods("Reducer", "prepare_for_forward", "_rebuild_buckets", "prepare_for_backward"))
def _keeps_books(context: Context, call: Call) -> None:
    """Each of these can be repeated, once the buckets have been rebuilt."""
    builder, (owner, *given) = context.builder, call.args
    if not builder.strict:
        return
    is_from_forward = watch.running_frame().f_code.co_name in ("_pre_forward", "_post_forward")
    if not (is_from_forward and builder.guard_identity(owner)) or any(given):
        builder.refuse("the program calls DistributedDataParallel's reducer itself")
    if call.function.__name__ == "prepare_for_backward":
        context.tensors.backward_calls.reduces_gradients = True
    action = partial(call.function, owner, *([] for _ in given))
    record_in_order(context, call, action, InOrder(call.function.__name__, action))


@row(DistributedDataParallel._check_sync_bufs_pre_fwd)
def _syncs_buffers(context: Context, call: Call) -> None:
    """The stand-in broadcasts them itself, and says that there is no need to."""
    builder, model = context.builder, call.args[0]
    if not builder.strict:
        return
    names = ("require_forward_param_sync", "forward_sync_buffers", "broadcast_buffers")
    for name in (*names, "buffer_hook", "_join_config"):
        context.attributes.load(model, name)
    if hasattr(model, "buffer_hook") or model._join_config.enable:
        builder.refuse("DistributedDataParallel has a hook for its buffers, or is under join()")
    if not builder.guard_identity(model):
        builder.refuse("the program makes a DistributedDataParallel")
    builder.guard(_has_buffers, (model,), _has_buffers(model), "whether the model has buffers")
    builder.guard(_count_hooks, (model,), _count_hooks(model), "the model's communication hooks")
    if not model.will_sync_module_buffers():
        context.replace(call, bool)
        return
    is_first = builder.first_time((_SYNC, id(model)))
    entries = [builder.recorder.tracker.entry(buffer) for buffer in model.module.buffers()]
    is_untouched = is_first and not any(entries)
    if any(entry and entry.value.first.node.target for entry in entries):
        builder.refuse("the program replaces a buffer that DistributedDataParallel then broadcasts")
    replayed = InOrder("sync_buffers", partial(_sync_once if is_untouched else _sync, model))
    record_in_order(context, call, model._sync_buffers, replayed, is_irreversible=not is_untouched)
    builder.effect(_forget_sync, model)


@row(DistributedDataParallel._check_sync_bufs_post_fwd)
def _has_no_hook(context: Context, call: Call) -> None:
    """It would read the list of buffers, which each broadcast replaces."""
    if context.builder.strict and not hasattr(call.args[0], "buffer_hook"):
        context.attributes.load(call.args[0], "buffer_hook")
        context.replace(call, bool)


def _has_buffers(model: Any) -> bool:
    return bool(model.modules_buffers)


def _count_hooks(model: Any) -> int:
    return len(model._comm_hooks)


def _sync_once(model: Any) -> None:
    """If the replay then fails, the program runs again, and must not broadcast a second time.

    So until the replay ends, the model's method is hidden by one that only removes itself.
    """
    model._sync_buffers()
    vars(model)[_SYNC] = partial(_forget_sync, model)


def _sync(model: Any) -> None:
    DistributedDataParallel._sync_buffers(model)


def _forget_sync(model: object) -> None:
    vars(model).pop(_SYNC, None)
