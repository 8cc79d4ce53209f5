"""A loop's schedule, as data: what is computed at which depth, and in which order.

`scheduler.py` makes one and `render.py` prints it as C++. Every value is a vector, whose lanes are
consecutive positions along one axis of the loop.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from graphtap.compiler.ir.operations import Argument
from graphtap.compiler.ir.sizes import Size
from graphtap.compiler.ir.values import Buffer, Number, Object, View


@dataclass(frozen=True, eq=False)
class Parameter:
    """One of a kernel's arguments. Sizes and strides are such, so that like loops share code."""

    index: int
    value: Argument
    is_written: bool = False

    @property
    def is_float(self) -> bool:
        return _is_float(self.value)


def _is_float(value: Argument) -> bool:
    return isinstance(value, float) or (isinstance(value, Object) and value.kind is float)


class Signature:
    """A kernel's parameters, in the order of their first use.

    Equal values share a parameter only if they have the same `role`. Otherwise a coincidence of
    two sizes would change the code.
    """

    def __init__(self) -> None:
        self._parameters: dict[Hashable, Parameter] = {}

    def pointer(self, view: View, *, written: bool = False, role: Hashable = None) -> Parameter:
        return self._parameter((role, view.buffer, view.offset, written), view, written)

    def number(self, value: Number, role: Hashable = None) -> Parameter:
        return self._parameter((role, _is_float(value), value), value, False)

    def _parameter(self, key: Hashable, value: Argument, written: bool) -> Parameter:
        if key not in self._parameters:
            self._parameters[key] = Parameter(len(self._parameters), value, written)
        return self._parameters[key]

    @property
    def parameters(self) -> list[Parameter]:
        return list(self._parameters.values())

    @property
    def writes(self) -> list[Buffer]:
        written = (parameter.value for parameter in self.parameters if parameter.is_written)
        return [view.buffer for view in written if isinstance(view, View)]


# 0, 1 and -1 are compiled in, and any other number is a parameter.
Integer: TypeAlias = int | Parameter


@dataclass(frozen=True)
class Address:
    """base + the sum of each axis's index times its stride."""

    base: Parameter
    strides: tuple[Integer, ...]
    lane_stride: Integer  # that of the vector axis


@dataclass(frozen=True)
class Register:
    number: int
    dtype: torch.dtype
    varies: bool  # within a sweep


@dataclass(frozen=True)
class RawResult:
    """What a library's kernel hands to its epilogue."""

    dtype: torch.dtype  # float32 or int32
    varies: bool = True


VectorValue: TypeAlias = Register | RawResult


@dataclass(frozen=True)
class Accumulator:
    number: int
    reduction: str
    dtype: torch.dtype
    across_lanes: bool  # or else each lane has a total of its own
    is_cascade: bool  # a sum whose rounding error does not grow with its length


@dataclass(frozen=True)
class Load:
    address: Address


@dataclass(frozen=True)
class LoadAsFloat:
    """One element for all lanes, converted to float32 before it is broadcast."""

    address: Address


@dataclass(frozen=True)
class Positions:
    """The address itself, counted in elements."""

    address: Address


@dataclass(frozen=True)
class CheckedIndex:
    """An index that is read from memory: see `Index` in the IR."""

    address: Address
    stride: Integer
    size: Integer
    lowest: Integer


@dataclass(frozen=True)
class Gather:
    table: Address
    indices: tuple[CheckedIndex, ...]

    @property
    def is_by_lane(self) -> bool:
        """Whether the lanes have different indices."""
        return any(index.address.lane_stride != 0 for index in self.indices)


@dataclass(frozen=True)
class Literal:
    value: float = field(compare=False)
    identity: str  # tells apart 1 and 1.0, and 0.0 and -0.0, and is equal for two NaNs

    @classmethod
    def of(cls, value: float) -> Literal:
        return cls(value, repr(value if isinstance(value, float) else int(value)))


@dataclass(frozen=True)
class Broadcast:
    number: Literal | Parameter


@dataclass(frozen=True)
class Convert:
    operand: VectorValue
    source_dtype: torch.dtype


@dataclass(frozen=True)
class Apply:
    op: str  # a primitive of the IR, or where, checked or a rounding
    operands: tuple[VectorValue, ...]


@dataclass(frozen=True)
class Total:
    accumulator: Accumulator


Computation: TypeAlias = (
    Load | LoadAsFloat | Positions | Gather | Broadcast | Convert | Apply | Total
)


@dataclass(frozen=True)
class Define:
    register: Register
    computation: Computation


@dataclass(frozen=True)
class Reset:
    accumulator: Accumulator


@dataclass(frozen=True)
class Accumulate:
    accumulator: Accumulator
    value: VectorValue


@dataclass(frozen=True)
class Store:
    address: Address
    value: VectorValue


Action: TypeAlias = Define | Reset | Accumulate | Store


@dataclass
class Sweep:
    """One pass over the inner axes. What uses a reduction's total needs a later one."""

    prologue: list[Action] = field(default_factory=list)  # what does not vary within it
    body: list[Action] = field(default_factory=list)
    stores: list[Action] = field(default_factory=list)  # after the body, at each position
    is_interleaved: bool = False  # several vectors are computed at once, to hide latency


class Lanes(enum.Enum):
    """How many elements a loop's vectors have: one, or what a register holds of some type."""

    ONE = enum.auto()
    OF_INT64 = enum.auto()
    OF_FLOAT32 = enum.auto()
    OF_BYTES = enum.auto()


@dataclass
class LoopSchedule:
    """Threads share the outer axes. The last axis is the vector's, and may be outer or inner."""

    sizes: list[Parameter]
    row_axes: list[int]  # the outer axes other than the vector's
    inner_axes: list[int]  # those that are reduced, or else the vector's or a short one
    reduces_vector_axis: bool
    has_whole_vectors: bool  # so that no vector needs a mask
    lanes: Lanes
    sweeps: list[Sweep]
    work: Size

    @property
    def vector_axis(self) -> int:
        return len(self.sizes) - 1


@dataclass
class EpilogueSchedule:
    """What is done with each vector of a matrix that a library's kernel computes."""

    sweep: Sweep
    result: VectorValue  # goes back to the kernel, which stores it
    destination: View  # where the kernel is to do that
    work: Size
