"""Notes what a run changes outside itself, so that all of it can be put back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.monitor.known.torch_calls import getter_for
from graphtap.monitor.state.builder import TrackedObject
from graphtap.monitor.state.containers import items_of, refill
from graphtap.monitor.state.kinds import CONTAINERS


class Place(NamedTuple):
    """Some of the user's state in Python: a container's items, a cell, a field or a setting."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    before: Any


class Journal:
    def __init__(self) -> None:
        self.places: dict[tuple[object, ...], Place] = {}
        self._tensors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._arrays: dict[int, tuple[Any, Any]] = {}
        self._after: list[tuple[Place, object]] = []

    def note(self, function: Any, args: tuple[Any, ...], tracked: TrackedObject | None) -> bool:
        """Of an effect, where `tracked` is its first argument. False if it cannot be undone."""
        thing = args[0] if args else None
        field = getattr(function, "__self__", None)
        if tracked and isinstance(thing, CONTAINERS) and tracked.before is not None:
            place = Place(partial(items_of, thing), partial(refill, thing), tracked.before)
            self.places.setdefault((id(thing),), place)
        elif type(thing) is CellType:
            self._note_attribute(thing, "cell_contents", partial(_C.cell_contents, thing))
        elif type(field) is MemberDescriptorType:
            name = field.__name__
            self._note_attribute(thing, name, partial(getattr, thing, name, MISSING))
        elif function in (type.__setattr__, type.__delattr__):
            self._note_attribute(thing, args[1], partial(vars(thing).get, args[1], MISSING))
        elif str(getattr(function, "__module__", "")) == "torch._C" and getter_for(function):
            getter: Any = getter_for(function)
            read = partial(getter, *args[:-1])
            place = Place(read, partial(function, *args[:-1]), read())
            self.places.setdefault((function, *args[:-1]), place)
        else:
            return False
        return True

    def _note_attribute(self, thing: object, name: str, read: Callable[[], object]) -> None:
        base: Any = type if isinstance(thing, type) else object

        def write(item: object) -> None:
            if item is not MISSING:
                base.__setattr__(thing, name, item)
            elif read() is not MISSING:
                base.__delattr__(thing, name)

        self.places.setdefault((id(thing), name), Place(read, write, read()))

    def note_tensor(self, tensor: Tensor) -> None:
        """It is about to be written."""
        if id(tensor) not in self._tensors:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                memory = tensor.detach()
                self._tensors[id(tensor)] = tensor, memory, memory.clone()

    def note_array(self, thing: object) -> None:
        """The monitor hears of a write to an array only afterwards, so each one is copied."""
        if type(thing) is np.ndarray and thing.flags.writeable and id(thing) not in self._arrays:
            self._arrays[id(thing)] = thing, thing.copy()

    def changed_arrays(self) -> list[tuple[Any, Any]]:
        """Each with what it held."""
        return [pair for pair in self._arrays.values() if pair[0].tobytes() != pair[1].tobytes()]

    def undo(self) -> None:
        for array, before in self.changed_arrays():
            array[...] = before
        self._after = [(place, place.read()) for place in self.places.values()]
        for place in self.places.values():
            place.write(place.before)
        for tensor, memory, before in reversed(self._tensors.values()):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.data = memory.copy_(before)
        self._tensors.clear()

    @contextmanager
    def redone(self) -> Iterator[None]:
        """Meanwhile the state in Python is as the run left it."""
        try:
            for place, after in self._after:
                place.write(after)
            yield
        finally:
            for place, _ in self._after:
                place.write(place.before)


def is_silenced(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether an effect only prints or warns, which goes nowhere while paths are explored."""
    streams = (None, sys.stdout, sys.stderr)
    if function is print:
        return any(kwargs.get("file") is stream for stream in streams)
    if args and any(args[0] is stream for stream in streams[1:]):
        return True
    name = getattr(getattr(function, "func", function), "__name__", "")
    return name in ("_give", "_give_batch", "_forget_what_was_shown")
