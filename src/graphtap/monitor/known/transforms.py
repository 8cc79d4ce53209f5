"""Rows for the machinery of torch.func. recorder/transforms.py sees to the calls under it."""

from __future__ import annotations

import torch

from graphtap.frames import watch
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import row
from graphtap.recorder.transforms import is_transformed

_functorch = torch._C._functorch
_TRANSFORMS = ("torch._functorch.eager_transforms", "torch._functorch.vmap")


@row(of=_functorch, named="_vmap_increment_nesting")
def _begins_transform(context: Context, call: Call) -> None:
    pure(context, call)
    context.builder.recorder.has_transformed = True


@row(of=_functorch, named="_grad_increment_nesting _jvp_increment_nesting")
def _begins_differentiating(context: Context, call: Call) -> None:
    """The derivatives will be among the ops, so a replay does without autograd."""
    _begins_transform(context, call)
    context.tensors.backward.has_run = True


@row(of=_functorch, named="_add_batch_dim _remove_batch_dim _wrap_for_grad _unwrap_for_grad")
def _wraps(context: Context, call: Call) -> None:
    context.replace(call, context.calls.call_transformed, call.function, call.args, call.kwargs)


@row(of=_functorch, named="_vmap_decrement_nesting _grad_decrement_nesting _jvp_decrement_nesting")
@row(of=_functorch, named="set_inplace_requires_grad_allowed get_inplace_requires_grad_allowed")
@row(of=_functorch, named="maybe_get_level current_level")
@row(of=torch._C, named="_enter_dual_level _exit_dual_level _set_fwd_grad_enabled")
@row(of=torch._C._autograd, named="_saved_tensors_hooks_disable _saved_tensors_hooks_enable")
@row(of=torch._C._autograd, named="_saved_tensors_hooks_get_disabled_error_message")
def _keeps_books(context: Context, call: Call) -> None:
    """A transform switches these on its way in, and back on its way out."""
    if not is_transformed() and not _is_inside_torch_func():
        context.builder.refuse(f"the program calls {call.function.__name__} outside torch.func")
    pure(context, call)


def _is_inside_torch_func() -> bool:
    frame = watch.running_frame()
    while watch.origin(frame.f_code.co_filename) is not watch.Origin.USER and frame.f_back:
        if frame.f_globals.get("__name__") in _TRANSFORMS:
            return True
        frame = frame.f_back
    return False


@row(of=torch._C._dynamo.compiled_autograd, named="set_autograd_compiler")
def _switches_compiled_autograd(context: Context, call: Call) -> None:
    """A transform switches it off for a while. That does nothing if it is off anyway."""
    name, space = "compiled_autograd_enabled", watch.running_frame().f_globals
    if call.args[0] is not None or context.containers.item(space, name, name) is not False:
        context.builder.refuse("the program uses compiled autograd")
