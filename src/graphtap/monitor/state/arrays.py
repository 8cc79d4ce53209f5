"""numpy arrays: which are constants, which are followed, and whose memory a tensor shares."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphtap.graph import Value, Varies
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.numpy_settings import NumpySettings

LARGEST_ARRAY = 1 << 24  # bytes; a guard compares them all


def _owner(array: NDArray[np.generic]) -> object:
    return array if array.base is None else array.base


def is_on(array: NDArray[np.generic], tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            return False
        storage, (low, high) = tensor.untyped_storage(), np.lib.array_utils.byte_bounds(array)
    return storage.data_ptr() < high and low < storage.data_ptr() + storage.nbytes()


def array_type(array: NDArray[np.generic]) -> tuple[object, ...]:
    return array.dtype, array.shape, array.strides


def array_state(array: NDArray[np.generic]) -> tuple[object, ...]:
    return *array_type(array), array.tobytes()


class Arrays:
    def __init__(self, builder: RecordingBuilder) -> None:
        self._builder, self._numbers = builder, builder.numbers
        self.settings = NumpySettings(builder)
        self.tracked: list[NDArray[np.generic]] = []  # those from before the call that it reads
        # The rest are by the id of the array that owns the memory.
        self.shared: dict[
            int, tuple[NDArray[np.generic], tuple[object, ...]]
        ] = {}  # with a tensor: the array, and its state at that time
        self._lent: set[int] = set()  # can be reached by a way that we do not follow
        self._superseded: set[int] = set()
        self._written: set[int] = set()  # by torch

    def is_followed(self, array: object) -> bool:
        """Whether it is an array whose contents vary.

        A tracked one that was seen to change becomes an input here.
        """
        builder, tracked = self._builder, self._builder.tracked.get(id(array))
        if (
            type(array) is np.ndarray
            and tracked
            and not tracked.whole
            and builder.hints.follows(tracked.path, False)
        ):
            tracked.whole = True
            builder.guard(
                array_type, (tracked.operand,), array_type(array), f"the shape of {tracked.path}"
            )
            value = builder.recorder.declare(array, "input", tracked.path)
            value.varies, builder.sources[value] = Varies.NEVER, tracked.operand
            self._numbers.tag(value)
            self.tracked.append(array)
            self.settings.guard()
        return type(array) is np.ndarray and id(array) in self._numbers.followed

    def is_data(self, thing: object) -> bool:
        """Whether it would be of no use to specialise on it."""
        return isinstance(thing, Tensor) or self.is_followed(thing) or self._numbers.is_data(thing)

    def read(self, array: NDArray[np.generic]) -> None:
        if self.is_followed(array) or self.is_stale(array):
            self._builder.refuse(
                "the program writes or goes through a numpy array whose contents vary",
                "Use a tensor.",
            )
        self.settings.guard()
        self.lend(array)  # an iterator or a view may come of this
        if shared := self.shared.pop(id(_owner(array)), None):
            self._must_stay(*shared)
        tracked = self._builder.find(array)
        if tracked and not tracked.whole:
            tracked.whole = True
            if array.nbytes > LARGEST_ARRAY or array.dtype.hasobject:
                self._builder.refuse(
                    f"{tracked.path} is a numpy array that is too large to guard",
                    "Make it a tensor.",
                )
            self._builder.guard(array_state, (tracked.operand,), array_state(array), tracked.path)
            self._must_stay(array, array_state(array))
            self.tracked.append(array)

    def supersede(self, array: NDArray[np.generic], value: Value) -> None:
        """After a write the array stands for `value`, and its views for nothing."""
        followed = self._numbers.followed
        for key, earlier in list(followed.items()):
            if type(earlier.sample) is np.ndarray and _owner(earlier.sample) is array:
                del followed[key]
                earlier.sample = np.empty(0, array.dtype)
        self._superseded.add(id(array))
        self._numbers.tag(value)

    def is_own(self, array: NDArray[np.generic]) -> bool:
        """Whether the call made it, and all that is on its memory is followed."""
        is_new = id(array) not in self._builder.tracked and (
            id(array) in self._builder.created or self.is_followed(array)
        )
        return is_new and array.base is None and id(array) not in self._lent

    def is_stale(self, array: NDArray[np.generic]) -> bool:
        return id(array.base) in self._superseded and id(array) not in self._numbers.followed

    def lend(self, array: NDArray[np.generic]) -> None:
        self._lent.add(id(_owner(array)))

    def share(self, array: NDArray[np.generic]) -> None:
        """A tensor is made on the array's memory.

        Torch may write to it, if numpy never comes back to it.
        """
        self.lend(array)
        self.shared.setdefault(id(_owner(array)), (array, array_state(array)))

    def written_through(self, tensor: Tensor) -> None:
        """The write may happen to leave the bytes as they are this time, so comparing them is not
        enough.
        """
        for array in (*self.tracked, *(array for array, _ in self.shared.values())):
            if is_on(array, tensor):
                self._written.add(id(_owner(array)))

    def _must_stay(self, array: NDArray[np.generic], state: tuple[object, ...]) -> None:
        def verify() -> None:
            if id(_owner(array)) in self._written or array_state(array) != state:
                tracked = self._builder.tracked.get(id(array))
                name = (
                    f"the numpy array {tracked.path}"
                    if tracked
                    else "a numpy array whose memory a tensor shares"
                )
                self._builder.refuse(f"the program writes to {name}", "Use a tensor alone.")

        self._builder.at_end.append(verify)
