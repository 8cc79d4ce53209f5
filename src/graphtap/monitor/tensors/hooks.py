"""The hooks that a call adds to tensors and to autograd's nodes.

If the call runs backward, they run watched, and a replay needs none of them. If not, a replay adds
a stand-in where the program added each hook. An effect then puts a rebuilt hook in its place, since
only at the end is it known what the hook's variables hold.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from graphtap.graph import Node, Value
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.tensors.backward import Backward


@dataclass
class _Added:
    handle: RemovableHandle
    hook: object
    stand_in: Value | None  # its handle at replay; None on a tensor from before the call
    is_removed: bool = False


class Hooks:
    def __init__(self, builder: RecordingBuilder, backward: Backward) -> None:
        self._builder, self._backward, self._recorder = builder, backward, builder.recorder
        self.added: dict[int, _Added] = {}  # by the id of the handle
        self._nodes: dict[int, tuple[object, Value]] = {}  # that the program has read, by id

    def follows_node(self, read: Node, step: object) -> bool:
        """The program has read a tensor's `grad_fn`. False if a replay would not know it."""
        tensor = read.inputs[0]
        is_function = isinstance(step, torch._C._FunctionBase)
        # Which op a call runs last may depend on the sizes.
        if tensor.first.node.target is None or (tensor.varies and not is_function):
            return False
        read.target, read.args, read.result = node_of, (tensor,), Value(read)
        read.outputs = (read.result,)
        self._nodes[id(step)] = step, read.result
        return True

    def add_to_node(self, step: object, method: str, hook: object, handle: RemovableHandle) -> None:
        if id(step) not in self._nodes:
            self._builder.refuse("the program adds a hook to an autograd node that it did not make")
        if not isinstance(step, torch._C._FunctionBase):  # a replay's nodes are larger
            self._backward.require_inside("the program adds a hook to an op's autograd node")
        self._add(handle, hook, self._record_stand_in(self._nodes[id(step)][1], method))

    def add_to_tensor(
        self, tensor: Tensor, method: str, hook: object, handle: RemovableHandle
    ) -> None:
        entry = self._recorder.entry(tensor)
        if entry.value.first.node.target is not None:
            self._add(handle, hook, self._record_stand_in(tensor, method))
            return
        added, writer = self._add(handle, hook, None), entry.memory.writer

        def add_as_effect() -> None:
            if added.is_removed:
                return
            is_same = tensor.requires_grad and (tensor.is_leaf or entry.memory.writer is writer)
            if not is_same:
                self._builder.refuse("the program adds a hook to its input, and then changes it")
            self._builder.effect(getattr(Tensor, method), tensor, hook)

        self._builder.at_end.insert(0, add_as_effect)

    def _record_stand_in(self, owner: object, method: str) -> Value:
        value: Value = self._recorder.compute(add_stand_in, (owner, method), None)
        value.node.marks |= {"opaque"}
        return value

    def _add(self, handle: RemovableHandle, hook: object, stand_in: Value | None) -> _Added:
        self._builder.created |= {id(handle): handle, id(hook): hook}
        added = self.added[id(handle)] = _Added(handle, hook, stand_in)
        return added

    def conclude(self) -> None:
        for key, added in self.added.items():
            put_in_place(added.handle, added.hook)  # it was wrapped, to be watched
            if added.stand_in is None or self._backward.has_run:
                continue
            self._recorder.followed[key] = added.stand_in
            if added.is_removed:
                self._builder.effect(RemovableHandle.remove, added.handle)
            else:
                self._builder.effect(put_in_place, added.handle, added.hook)

    def handle_maker(self, handle: object) -> Callable[[], RemovableHandle]:
        """For one of these handles that outlives the call, where a replay has no stand-in."""
        added = self.added[id(handle)]
        if added.stand_in is None and not added.is_removed:
            self._builder.refuse("the program keeps the handle of a hook that it adds to an input")
        return _spent_handle


def node_of(tensor: Tensor) -> object:
    return tensor.grad_fn


def add_stand_in(owner: object, method: str) -> object:
    return getattr(owner, method)(_do_nothing)


def put_in_place(handle: RemovableHandle, hook: object) -> None:
    if handle.id in (hooks := handle.hooks_dict_ref() or {}):
        hooks[handle.id] = hook


def _spent_handle() -> RemovableHandle:
    return RemovableHandle(OrderedDict())


def _do_nothing(*_: object) -> None:
    pass
