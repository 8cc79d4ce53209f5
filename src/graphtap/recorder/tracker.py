"""Which Value each live tensor is.

It holds no tensor, so activations die when they would in eager.
"""

from dataclasses import dataclass
from weakref import ref

import torch
from torch import Tensor

from graphtap.graph import Node, Value
from graphtap.recorder.statistics import Statistics


@dataclass(slots=True)
class Memory:
    storage: ref[object] | None
    first: Value
    writer: Node | None = None


@dataclass(slots=True)
class Entry:
    tensor: ref[Tensor]
    value: Value
    memory: Memory
    writer: Node | None  # the memory's latest writer when `value` was made


class Tracker:
    # Dead entries stay until their id comes round again, which keeps both tables about as large as
    # the peak.

    def __init__(self, with_stats: bool) -> None:
        self._entries: dict[int, Entry] = {}
        self._memories: dict[int, Memory] = {}
        self.statistics = Statistics() if with_stats else None

    def entry(self, tensor: Tensor) -> Entry | None:
        entry = self._entries.get(id(tensor))
        return entry if entry is not None and entry.tensor() is tensor else None

    def define(self, tensor: Tensor, node: Node) -> Value:
        """From now on `tensor` is a new value, made by `node`."""
        value = Value(node, (), None, tensor.dtype, tensor.device, tensor.requires_grad)
        storage = None
        if not tensor.is_nested:
            value.shape = tuple(tensor.shape)
            if tensor.layout is torch.strided:
                value.strides = tensor.stride()
                storage = _storage_of(tensor) if _has_storage(tensor) else None
        earlier = self._entries.get(id(tensor))
        if earlier and earlier.tensor() is tensor:
            value.same = earlier.value.same or earlier.value
        if storage is None:
            memory = earlier.memory if earlier and value.same else Memory(None, value)
        elif (
            not (found := self._memories.get(id(storage)))
            or not found.storage
            or found.storage() is not storage
        ):
            memory = self._memories[id(storage)] = Memory(ref(storage), value)
        else:
            memory = found
        if memory.first is not value:
            value.base = memory.first
        self._entries[id(tensor)] = Entry(ref(tensor), value, memory, memory.writer)
        if self.statistics:
            self.statistics.measure(value, tensor)
        return value


_has_storage, _storage_of = torch._C._has_storage, torch._C.TensorBase.untyped_storage
