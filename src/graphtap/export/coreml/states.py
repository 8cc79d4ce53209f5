"""Tensors that the program writes, as the state that Core ML keeps between predictions."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor

from graphtap.errors import ExportError
from graphtap.export.interface import Interface
from graphtap.graph import Value


class State(NamedTuple):
    name: str  # in the file
    input: int  # the positions of the input and the output that it replaces
    output: int
    initial: Tensor | None  # None for zeros, which is what a new state holds


def chosen(interface: Interface, wanted: bool | list[str]) -> list[Value]:
    """True stands for the buffers, and a list has patterns of names."""
    able = [value for value in interface.written if _can_be_state(value)]
    if isinstance(wanted, bool):
        return [value for value in able if wanted and value.node.kind != "input"]
    for pattern in wanted:
        if not any(fnmatchcase(value.name, pattern) for value in able):
            cause = f"state= names {pattern!r}, which is no tensor that can be state"
            listed = ", ".join(value.name for value in able) or "none"
            remedy = f"It has to be a float tensor of fixed size that the program writes: {listed}."
            raise ExportError(cause, remedy=remedy)
    return [value for value in able if any(fnmatchcase(value.name, each) for each in wanted)]


def states_of(interface: Interface, wanted: bool | list[str], names: list[str]) -> list[State]:
    """`names` has one for each input, and then for each buffer that the program writes."""
    inputs, found = [*(interface.inputs | interface.carried).values()], []
    for value in chosen(interface, wanted):
        tensor, position = interface.graph.tensors[value], inputs.index(value)
        initial = tensor.detach() if value.node.kind != "input" and tensor.any() else None
        output = len(interface.results) + interface.written.index(value)
        found.append(State(names[position], position, output, initial))
    return found


def _can_be_state(value: Value) -> bool:
    return bool(value.dtype and value.dtype.is_floating_point) and not any(value.dims)
