"""What the program passes to torch besides tensors.

Each has to be guarded, or be the same at every replay.
"""

from __future__ import annotations

import weakref
from functools import partial
from types import CellType, FunctionType, MethodType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphtap import _C
from graphtap.monitor.state import kinds
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.containers import Containers
from graphtap.recorder import extensions


class Arguments:
    def __init__(self, builder: RecordingBuilder, containers: Containers) -> None:
        self._builder, self._containers, self._recorder = builder, containers, builder.recorder
        self.generators: list[object] = []  # that a replay draws from, as operands
        self.latest_array: weakref.ref[NDArray[np.generic]] | None = None

    def read(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        for argument in (*args, *kwargs.values()):
            if type(argument) not in kinds.PLAIN and not isinstance(argument, Tensor):
                self._argument(argument)

    def _argument(self, thing: object) -> None:
        builder = self._builder
        if isinstance(thing, list | tuple | dict):
            self._containers.scan(thing)
            self.read(tuple(thing.values() if isinstance(thing, dict) else thing), {})
        elif isinstance(thing, slice):
            self.read((thing.start, thing.stop, thing.step), {})
        elif isinstance(thing, np.ndarray):
            if not self._containers.arrays.is_followed(thing):
                self._containers.arrays.read(thing)
                self.latest_array = weakref.ref(thing)
        elif id(thing) in builder.numbers.followed or (callable(thing) and self.is_lasting(thing)):
            return
        elif isinstance(thing, torch.Generator) and (tracked := builder.tracked.get(id(thing))):
            value = builder.numbers.followed[id(thing)] = self._recorder.declare(
                None, "input", tracked.path
            )
            builder.sources[value] = tracked.operand
            self.generators.append(tracked.operand)
        elif _is_native(thing) and builder.guard_identity(thing):
            return  # the call gets this very object again
        elif not (
            kinds.is_plain(thing) or isinstance(thing, kinds.GLOBAL) or self._is_same_number(thing)
        ):
            made = "that each call makes anew " if id(thing) not in builder.tracked else ""
            builder.refuse(f"a {type(thing).__name__} {made}is passed to torch")

    def is_lasting(self, hook: object) -> bool:
        """Whether this very callable can serve every replay, as a hook or on a ctx."""
        if type(hook) is MethodType:
            return self._builder.guard_identity((hook.__func__, hook.__self__))
        if type(hook) is not FunctionType or id(hook) in self._builder.tracked:
            return not kinds.is_mutable_type(type(hook)) and self._builder.guard_identity(hook)
        cells = [cell for cell in hook.__closure__ or () if not self._builder.guard_identity(cell)]
        held = (
            *map(_C.cell_contents, cells),
            *(hook.__defaults__ or ()),
            *(hook.__kwdefaults__ or {}).values(),
        )
        self._containers.use(held)
        self._builder.created |= {id(part): part for part in (hook, *cells)}
        self._builder.at_end.append(partial(self._must_still_hold, cells, held))
        return not any(isinstance(part, Tensor) for part in held) and self._builder.guard_identity(
            held
        )

    def _must_still_hold(self, cells: list[CellType], held: tuple[object, ...]) -> None:
        if any(_C.cell_contents(cell) is not before for cell, before in zip(cells, held)):
            self._builder.refuse(
                "a variable changes after a function that backward will call has captured it"
            )

    def _is_same_number(self, thing: object) -> bool:
        """Subclasses of numbers and strings are what they are, once they are the same objects."""
        return isinstance(thing, int | float | str) and self._builder.guard_identity(thing)


def _is_native(thing: object) -> bool:
    """An object of an extension's, or of a class that is registered with torch."""
    return isinstance(thing, torch.ScriptObject) or bool(extensions.methods_of(thing))
