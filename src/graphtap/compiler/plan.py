"""A plan as data: instructions, with kernels by key, ops by name and constants as blobs.

It holds no address, and no Python object that `LiveObject` does not mark. `link.py` makes it
callable, and `listing.py` prints it. csrc/executor.h says what each instruction does.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from graphtap.compiler.target import KernelSource


class Table(enum.IntEnum):
    """An operand that names an object holds its index, and its table in the two lowest bits."""

    INPUT, STATIC, CONSTANT, TEMPORARY = range(4)

    def operand(self, index: int) -> int:
        return index << 2 | self


def table_and_index(operand: int) -> tuple[Table, int]:
    return Table(operand & 3), operand >> 2


class Instruction(NamedTuple):
    op: str
    operands: list[int]
    label: str = ""  # a linked plan's listing and profile leave out instructions without one


@dataclass(frozen=True)
class KernelAddress:
    key: str


class Reference:
    """Stands for an object that linking finds or makes."""


@dataclass(frozen=True)
class OpName(Reference):
    namespace: str
    name: str
    overload: str


@dataclass(frozen=True)
class FunctionName(Reference):
    module: str
    path: str  # within the module, with dots


class Builtin(Reference, enum.Enum):
    ALLOCATE = "allocate"  # (shape, strides, dtype): an empty tensor on the target's device
    ALLOCATE_LARGE = "allocate_large"  # the same, in memory that the caller has spared if any fits
    REINTERPRET = "reinterpret"  # (tensor, shape, strides, offset): the same memory
    FOLD = "fold"  # (*inputs): the plan's constants


@dataclass(frozen=True)
class Partial(Reference):
    function: Reference
    args: tuple[object, ...]


@dataclass(frozen=True)
class Blob(Reference):
    """A tensor that the graph holds, as an index into `Plan.blobs`."""

    index: int


@dataclass(frozen=True, eq=False)
class LiveObject(Reference):
    """Something that has no name, such as a generator or a closure. It is valid in one process."""

    value: object


@dataclass(frozen=True)
class TensorLayout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Defined:
    """The value of an earlier definition."""

    index: int


@dataclass(frozen=True)
class ViewOfDefined(Defined):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class FrozenInput:
    position: int


@dataclass(frozen=True)
class Evaluation:
    function: Reference
    args: tuple[object, ...]
    kwargs: dict[str, object]
    layout: TensorLayout | None = None  # of an `out` argument, if the function fills one


@dataclass(frozen=True)
class LaidOut:
    """A tensor with exactly these strides. It is an error if its shape or dtype differs."""

    name: str
    source: Defined
    layout: TensorLayout


Definition: TypeAlias = FrozenInput | Evaluation | LaidOut


@dataclass(frozen=True)
class Constants:
    """How the constants are computed: before the first call, and when a frozen input changes."""

    definitions: Sequence[Definition]
    results: Mapping[int, TensorLayout]  # the definitions that are kept, in their table's order

    @property
    def inputs(self) -> list[int]:
        return sorted(x.position for x in self.definitions if isinstance(x, FrozenInput))


@dataclass(frozen=True)
class Plan:
    device: torch.device
    inputs: int
    temporaries: int
    instructions: Sequence[Instruction]
    words: Sequence[int | KernelAddress]  # at the start of a call
    statics: Sequence[object]  # trees of literals and references
    kernels: Mapping[str, KernelSource]
    blobs: Sequence[torch.Tensor]
    constants: Constants
    calls_aten: bool  # or any other function, for which autocast must be off
