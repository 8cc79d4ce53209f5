"""Fills a schedule's sweeps: hoists what does not vary, and computes nothing twice in a sweep."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from graphtap.backends.cpu.schedule import (
    Accumulate,
    Accumulator,
    Address,
    CheckedIndex,
    Computation,
    Define,
    Gather,
    Integer,
    Load,
    LoadAsFloat,
    Positions,
    Register,
    Reset,
    Signature,
    Store,
    Sweep,
    Total,
    VectorValue,
)
from graphtap.compiler.ir.expressions import Index
from graphtap.compiler.ir.values import View

# In FLOPs, as `work` is: what moving one element costs.
ACCESS_COST, STRIDED_ACCESS_COST = 4, 32


class SweepEmitter:
    def __init__(
        self, signature: Signature, vector_axis: int, inner_axes: Sequence[int], sweeps: int
    ) -> None:
        self.signature = signature
        self.vector_axis = vector_axis
        self.inner_axes = inner_axes
        # The last one has only a prologue, which takes the totals of the one before.
        self.sweeps = [Sweep() for _ in range(sweeps + 1)]
        self.current = 0
        self.work = 0  # for each position of the loop
        # By sweep, or by None for a value that holds in all later ones.
        self._registers: dict[tuple[int | None, torch.dtype, Computation], Register] = {}

    @property
    def widest_type(self) -> int:
        """In bytes."""
        return max((register.dtype.itemsize for register in self._registers.values()), default=4)

    def varies(self, view: View) -> bool:
        return any(view.strides[axis] != 0 for axis in self.inner_axes)

    def define(
        self, dtype: torch.dtype, computation: Computation, *, varies: bool, cost: int = 1
    ) -> Register:
        key = (self.current if varies else None, dtype, computation)
        if key not in self._registers:
            register = self._registers[key] = Register(len(self._registers), dtype, varies)
            sweep = self.sweeps[self.current]
            if varies:
                sweep.body.append(Define(register, computation))
                self.work += cost
            else:
                sweep.prologue.append(Define(register, computation))
        return self._registers[key]

    def reduce(self, accumulator: Accumulator, value: VectorValue, output: View | None) -> Register:
        """The total, which exists from the next sweep on."""
        self.sweeps[self.current].prologue.append(Reset(accumulator))
        self.sweeps[self.current].body.append(Accumulate(accumulator, value))
        self.current += 1
        total = self.define(accumulator.dtype, Total(accumulator), varies=False)
        if output:
            self.store(output, total, self.current)
        self.current -= 1
        return total

    def read(self, view: View) -> Register:
        address = self._address(view)
        return self.define(
            view.dtype, Load(address), varies=self.varies(view), cost=_access_cost(address)
        )

    def read_as_float(self, view: View) -> Register:
        return self.define(
            torch.float32, LoadAsFloat(self._address(view)), varies=self.varies(view)
        )

    def positions(self, view: View, dtype: torch.dtype) -> Register:
        start, strides = self.signature.number(view.offset, "offset"), self._strides(view)
        address = Address(start, strides, strides[self.vector_axis])
        return self.define(dtype, Positions(address), varies=self.varies(view))

    def gather(self, table: View, indices: Sequence[Index]) -> Register:
        checked = tuple(map(self._checked_index, indices))
        gather = Gather(self._address(table), checked)
        varies = self.varies(table) or any(self.varies(index.view) for index in indices)
        cost = STRIDED_ACCESS_COST if gather.is_by_lane else ACCESS_COST
        return self.define(table.dtype, gather, varies=varies, cost=cost)

    def store(self, view: View, value: VectorValue, sweep: int) -> None:
        address = self._address_by_lane(view, written=True)
        if self.varies(view):
            self.sweeps[sweep].stores.append(Store(address, value))
            self.work += _access_cost(address)
        else:
            self.sweeps[sweep].prologue.append(Store(address, value))

    def _checked_index(self, index: Index) -> CheckedIndex:
        stride = 1 if index.stride == 1 else self.signature.number(index.stride, "index")
        size = self.signature.number(index.size, "index")
        lowest = 0 if index.lowest == 0 else self.signature.number(index.lowest, "index")
        return CheckedIndex(self._address_by_lane(index.view), stride, size, lowest)

    def _address(self, view: View) -> Address:
        pointer, strides = self.signature.pointer(view), self._strides(view)
        return Address(pointer, strides, strides[self.vector_axis])

    def _address_by_lane(self, view: View, *, written: bool = False) -> Address:
        lane_stride = self._stride(view, self.vector_axis)
        return Address(
            self.signature.pointer(view, written=written), self._strides(view), lane_stride
        )

    def _strides(self, view: View) -> tuple[Integer, ...]:
        return tuple(self._stride(view, axis) for axis in range(view.ndim))

    def _stride(self, view: View, axis: int) -> Integer:
        stride = view.strides[axis]
        if isinstance(stride, int) and stride in (0, 1, -1):
            return stride
        return self.signature.number(stride, axis)


def _access_cost(address: Address) -> int:
    return ACCESS_COST if address.lane_stride in (0, 1) else STRIDED_ACCESS_COST
