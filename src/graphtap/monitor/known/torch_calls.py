"""Rows for the parts of torch that do not reach the function mode, or need more than it tells."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtap.graph.trees import all_leaves, leaves
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.state import getter
from graphtap.monitor.known.table import row
from graphtap.monitor.state import kinds
from graphtap.monitor.state.arrays import is_on
from graphtap.monitor.state.numbers import Pending

_ATTENTION_FLAGS = (torch._C._set_sdp_use_flash, torch._C._set_sdp_use_math)


@row(torch.from_numpy)
def _from_numpy(context: Context, call: Call) -> None:
    if context.containers.arrays.is_followed(call.args[0]):
        _is_called_again(context, call)
    else:
        context.tensors.arguments(call.args, call.kwargs)
        context.containers.arrays.share(call.args[0])


def _is_called_again(context: Context, call: Call) -> None:
    calls = context.calls
    context.replace(call, calls.call_sealed, call.function, call.args, call.kwargs)


@row(torch._C._group_tensors_by_device_and_dtype)
def _groups_tensors(context: Context, call: Call) -> None:
    context.tensors.arguments(call.args, call.kwargs)
    for tensor in leaves(call.args, Tensor):
        context.tensors.reads_type(tensor)


@row(Tensor.__deepcopy__)
def _copies_tensor(context: Context, call: Call) -> None:
    """Recorded without the memo, which replay must not share between calls."""
    calls, tensor = context.calls, call.args[0]
    with torch._C.DisableTorchFunction():
        if context.builder.recorder.entry(tensor).value.base:
            context.builder.refuse("the program deep-copies tensors that share memory")
    context.replace(call, calls.call_sealed, copy.deepcopy, (tensor,), {})


@row(torch.range, Tensor, *torch._tensor_classes)
@row(of=torch._C.TensorBase, named="new")
def _legacy_constructor(context: Context, call: Call) -> Pending:
    """The function mode may not hear of these. Their ops hold sizes and data as constants."""
    context.tensors.arguments(call.args, call.kwargs)
    data = [value for value in call.values if not isinstance(value, Tensor)]
    if leaves(data, Tensor) or (
        context.builder.strict and any(map(context.containers.arrays.is_data, all_leaves(data)))
    ):
        is_method = getattr(call.function, "__name__", "") == "new"
        if len(call.args) == 1 + is_method and type(size := call.args[-1]) is torch.Size:
            # A graph's plain tuple would be taken for data.
            call = call._replace(args=(*call.args[:-1], *size))
        _is_called_again(context, call)
        return None
    pure(context, call)
    # The tensor shares an array's memory if the dtype is right.
    array = data[0] if data and type(data[0]) is np.ndarray else None
    return (
        None
        if array is None
        else lambda made: context.containers.arrays.share(array) if is_on(array, made) else None
    )


@row(torch.autograd.Variable, torch.nn.Parameter)
def _rewraps(context: Context, call: Call) -> None:
    """Both make another tensor on the same memory, which only a node of our own can show."""
    context.tensors.arguments(call.args, call.kwargs)
    calls, cls = context.calls, call.function
    context.replace(call, calls.call, "op", cls, cls, call.args, call.kwargs)


@row(of=torch._C._FunctionBase, named="apply")
def _applies_function(context: Context, call: Call) -> None:
    """The recorder has begun a node for it, and C is about to call these."""
    for name in ("forward", "setup_context", "backward", "vjp", "_backward_cls"):
        context.attributes.load(call.args[0], name)
    for name in ("apply", "apply_boxed"):
        context.attributes.load(call.args[0]._backward_cls, name)


@row(torch.overrides._get_current_function_mode_stack)
def _lists_modes(context: Context, call: Call) -> None:
    """The stack is guarded to be empty but for ours."""
    if context.builder.strict:
        context.replace(call, list)


def getter_for(setter: Callable[..., object]) -> object:
    """The function that reads the flag which `setter` sets, if it is such a one."""
    name = setter.__name__
    if not name.startswith("_set_") or getattr(torch._C, name, None) != setter:
        return None
    flag = re.sub(r"sdp_use_(\w+)", r"\1_sdp_enabled", name.removeprefix("_set_"))
    return getattr(torch._C, f"_get_{flag.replace('_setter', '_getter')}", None)


def sets_flag(context: Context, call: Call, reader: Any) -> None:
    """As an effect a flag changes after all ops have run, so it may only be set to what it is, or
    to no purpose.

    Those that choose a kernel for attention are also set around each call that they concern.
    """
    *which, new = call.args
    getter(context, Call(reader, tuple(which), {}))
    is_idle = not torch.cuda.is_available() and re.search(
        "cudnn|cublas|cuda|mem_efficient|overrideable", f"{reader} {which}"
    )
    if (
        call.function in _ATTENTION_FLAGS
        and type(new) is bool
        and not context.tensors.commit_point.node
    ):
        context.tensors.settings.switch(call.function, reader, new)
    elif call.kwargs or not kinds.is_plain(call.args) or not (is_idle or reader(*which) == new):
        context.builder.refuse(
            f"the program switches a setting, with {call.function.__name__}", "Switch it outside."
        )
    context.builder.effect(call.function, *call.args)
