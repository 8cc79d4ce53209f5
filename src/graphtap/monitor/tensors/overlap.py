"""Which outside tensors and arrays share memory. That matters as soon as one of them is written."""

from __future__ import annotations

import operator

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from graphtap import _C
from graphtap.graph import Value
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.steps import Step

_PATH = "which tensors share memory"
# A storage on memory that it has borrowed, or lent to numpy, is not.
_is_own_allocation = UntypedStorage.resizable


def guard_overlap(
    builder: RecordingBuilder,
    tensors: dict[Step, Tensor],
    written: set[Value],
    arrays: list[NDArray[np.generic]],
) -> None:
    first: dict[Value, tuple[Step, UntypedStorage]] = {}
    for step, tensor in tensors.items():
        if (entry := builder.recorder.tracker.entry(tensor)) and entry.value.strides is not None:
            memory, storage = entry.value.first.root, builder.guard(Tensor.untyped_storage, (step,))
            if memory in first:
                builder.guard(operator.is_, (storage, first[memory][0]), True, _PATH)
            else:
                first[memory] = storage, tensor.untyped_storage()
    ordered = [first[memory] for memory in sorted(first, key=lambda memory: memory not in written)]
    steps, count = [step for step, _ in ordered], len(written.intersection(first))
    builder.guard(_C.distinct, (frozenset(), *steps), True, _PATH)
    if not are_apart(count, tuple(arrays), *(storage for _, storage in ordered)):
        builder.refuse(
            "the program writes to a tensor whose memory is also another's, or a numpy array's",
            "Clone it.",
        )
    builder.guard(are_apart, (count, builder.operand(tuple(arrays)), *steps), True, _PATH)


def are_apart(
    written: int, arrays: tuple[NDArray[np.generic], ...], *storages: UntypedStorage
) -> bool:
    """Whether the first `written` storages share no byte with any other, nor with an array."""
    if not arrays and all(map(_is_own_allocation, storages)):
        return True
    spans = [(*_span_of(storage), index < written) for index, storage in enumerate(storages)]
    spans += [(*np.lib.array_utils.byte_bounds(array), False) for array in arrays]
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(spans):
        if start < min(end, end_of_any if is_written else end_of_written):
            return False
        end_of_any = max(end_of_any, end)
        if is_written:
            end_of_written = max(end_of_written, end)
    return True


def _span_of(storage: UntypedStorage) -> tuple[int, int]:
    start = storage.data_ptr()
    return start, start + storage.nbytes() if start else 0  # a meta tensor has no memory
