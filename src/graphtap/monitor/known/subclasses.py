"""Rows for the builtins with which tensor subclasses are written.

recorder/unwrapping.py sees to the calls on them.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor

from graphtap.graph.subclasses import is_subclass
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.table import row
from graphtap.monitor.state.numbers import Pending


@row(Tensor._make_wrapper_subclass)
def _makes_subclass(context: Context, call: Call) -> Pending:
    """The tensor has no data, so it is no value of the graph. Only its sizes may vary."""
    cls, *args = call.args
    kwargs = dict(call.kwargs)
    sizes = args.pop(0) if args else kwargs.pop("size", ())
    context.containers.scan(sizes)
    context.use(*args, *kwargs.values())
    context.builder.guard_class(cls)

    def made(tensor: Tensor) -> None:
        if not is_subclass(tensor):
            context.builder.refuse(f"the program makes a {cls.__name__}, with rules of its own")
        context.tensors.new_subclasses.add(tensor, torch.Size(sizes), tuple(args), kwargs)

    return made


@row(of=torch, named="_functionalize_unsafe_set")
def _shares_storage(context: Context, call: Call) -> None:
    """How `return_and_correct_aliasing` makes a view of a subclass. The storage holds nothing."""
    view = call.args[0]
    if not (context.tensors.new_subclasses.construction_of(view) and is_subclass(call.args[1])):
        context.builder.refuse("the program replaces the storage of a tensor")


@row(of=types.GetSetDescriptorType, named="__get__")
def _reads_field(context: Context, call: Call) -> None:
    """A `__torch_function__` is handed the read of a property in this form."""
    field: Any = call.args[0]
    if len(call.args) > 1:
        context.attributes.load_field(call.args[1], field.__name__, field)
