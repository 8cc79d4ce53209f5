"""Tensor subclasses that a call makes, and the Python kernels of custom ops."""

from __future__ import annotations

import weakref
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphtap import _C
from graphtap.graph.op_facts import Op
from graphtap.monitor.state.builder import RecordingBuilder


class Construction(NamedTuple):
    """The arguments of `_make_wrapper_subclass`."""

    tensor: weakref.ref[Tensor]
    shape: torch.Size  # with its followed numbers
    args: tuple[object, ...]  # those after the class and the shape
    kwargs: dict[str, object]


class NewSubclasses:
    def __init__(self) -> None:
        self._made: dict[int, Construction] = {}

    def add(
        self, tensor: Tensor, shape: torch.Size, args: tuple[Any, ...], kwargs: dict[str, object]
    ) -> None:
        self._made[id(tensor)] = Construction(weakref.ref(tensor), shape, args, kwargs)

    def construction_of(self, tensor: Tensor) -> Construction | None:
        found = self._made.get(id(tensor))
        return found if found and found.tensor() is tensor else None


class PythonKernels:
    """The dispatcher holds a kernel, and shows it only by calling it."""

    def __init__(self, builder: RecordingBuilder) -> None:
        self._builder = builder
        self.awaited: Op | None = None  # whose kernel is the next function to run

    def enters(self, op: Op) -> None:
        self.awaited = op
        if self._builder.first_time(op):
            name, packet = op.name(), op.overloadpacket
            space = vars(getattr(torch.ops, op.namespace))
            self._builder.guard(_C.item, (space, packet.__name__), packet, f"torch.ops.{op}", space)
            dump = torch._C._dispatch_dump
            self._builder.guard(dump, (name,), dump(name), f"the kernels of {name}")

    def entered(self, function: FunctionType) -> None:
        self._builder.track_by_identity(function, function.__qualname__)
        self.awaited = None

    def left(self, op: Op) -> None:
        if self.awaited:
            self.awaited = None
            self._builder.refuse(f"graphtap cannot see the kernel of {op.name()}")
