"""Rows for adding and removing hooks: on tensors, on autograd's nodes and on modules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from graphtap.frames import watch
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.output import unobserved
from graphtap.monitor.known.table import row
from graphtap.monitor.state.numbers import Pending
from graphtap.monitor.tensors.leaf_hooks import guard_hooks

_NODES = (torch.autograd.graph.Node, torch._C._FunctionBase)


@row(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
def _adds_to_tensor(context: Context, call: Call) -> Pending:
    builder, tensor = context.builder, call.args[0]
    if not builder.strict:
        return None
    with torch._C.DisableTorchFunction():
        builder.recorder.entry(tensor)
        if tracked := builder.tracked.get(id(tensor)):
            guard_hooks(builder, context.attributes, tracked.operand, tensor)
    return _adds(context, call, context.tensors.hooks.add_to_tensor)


@row(of=_NODES, named="register_hook register_prehook")
def _adds_to_node(context: Context, call: Call) -> Pending:
    return (
        _adds(context, call, context.tensors.hooks.add_to_node) if context.builder.strict else None
    )


def _adds(context: Context, call: Call, note: Callable[..., None]) -> Pending:
    """The hook gets a relay, through which the monitor sees the engine's call of it."""
    owner, hook = (*call.args, *call.kwargs.values())
    relayed = partial(watch.relay, hook)
    vars(relayed)["__name__"] = getattr(hook, "__name__", "<unknown>")  # for autograd's errors
    context.replace(call, unobserved, call.function, owner, relayed)
    return partial(unobserved, note, owner, call.function.__name__, hook)


@row(of=_NODES, named="name")
def _names_node(context: Context, call: Call) -> None:
    """The name is that of its class."""


@row(RemovableHandle.remove)
def _removes(context: Context, call: Call) -> None:
    if added := context.tensors.hooks.added.get(id(call.args[0])):
        added.is_removed = True
        context.replace(call, added.handle.remove)


@row(RemovableHandle)
def _makes_handle(context: Context, call: Call) -> Pending:
    """Its id is one that nothing else will have, so every replay may use it too."""
    builder = context.builder
    for argument in call.values:
        if type(argument) is list:
            context.containers.scan(argument)
    context.replace(call, RemovableHandle, *call.args, **call.kwargs)

    def made(handle: RemovableHandle) -> None:
        for part in (handle, handle.hooks_dict_ref, *handle.extra_dict_ref):
            context.note_created(part)
        if registry := builder.tracked.get(id(handle.hooks_dict_ref())):
            builder.refuse_at_end_unless(
                lambda: handle.id not in registry.thing,
                f"the program adds a hook to {registry.path}, and leaves it there",
                "Remove it before the call ends, or add it outside.",
            )

    return made
