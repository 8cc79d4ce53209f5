"""Schedules a loop: splits it into sweeps, and decides what to spill."""

from __future__ import annotations

from collections.abc import Collection

import torch

from graphtap.backends.cpu.axes import order_axes
from graphtap.backends.cpu.emitter import SweepEmitter
from graphtap.backends.cpu.schedule import (
    Accumulator,
    Apply,
    Broadcast,
    Convert,
    Define,
    EpilogueSchedule,
    Lanes,
    Literal,
    LoopSchedule,
    RawResult,
    Signature,
    Sweep,
    VectorValue,
)
from graphtap.compiler.ir.expressions import POSITIONS, ROUNDINGS, Expr, needs_rounding
from graphtap.compiler.ir.operations import Loop, Statement
from graphtap.compiler.ir.sizes import Polynomial, Size, hint, is_static, product
from graphtap.compiler.ir.values import Buffer, Number, Object, View

WIDEST_VECTOR = 16  # lanes, in any instruction set
LONG_ROW_OF_BYTES = 256  # in a shorter one, the elements after the last whole vector cost too much
# A later sweep computes a value again if that costs no more than this, and otherwise reads it back.
RECOMPUTE_LIMIT = 6
# A sum of more elements than this is a cascade. Along a row they are spread over a vector's lanes,
# and down a column they all go to one.
SHORT_ROW, SHORT_COLUMN = 4096, 256
# Each of these is a long chain of dependent instructions. A sweep that has a few of them, and is
# short, computes four vectors at a time.
TRANSCENDENTALS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
FEW_TRANSCENDENTALS, SHORT_SWEEP = 2, 40


def schedule_loop(loop: Loop, stored: Collection[Buffer], signature: Signature) -> LoopSchedule:
    loop, inner_axes, is_scalar = order_axes(loop, stored)
    vector_axis = len(loop.shape) - 1
    scheduler = _Scheduler(loop, stored, signature, vector_axis, inner_axes)
    scheduler.schedule_all()
    emitter = scheduler.emitter
    for sweep in emitter.sweeps:
        sweep.is_interleaved = vector_axis in inner_axes and _is_latency_bound(sweep)
    work = product(loop.shape) * emitter.work
    lanes = Lanes.ONE if is_scalar else _lanes(loop, emitter.widest_type)
    return LoopSchedule(
        sizes=[signature.number(size, ("size", axis)) for axis, size in enumerate(loop.shape)],
        row_axes=[axis for axis in range(vector_axis) if axis not in inner_axes],
        inner_axes=inner_axes,
        reduces_vector_axis=loop.reduced[vector_axis],
        has_whole_vectors=_has_whole_vectors(lanes, loop.shape[vector_axis]),
        lanes=lanes,
        sweeps=emitter.sweeps,
        work=2 * work if lanes is Lanes.OF_INT64 else work,
    )


def _lanes(loop: Loop, widest_type: int) -> Lanes:
    if widest_type == 8:
        return Lanes.OF_INT64
    nodes = (node for statement in loop.statements for node in statement.expr.walk())
    is_plain = not any(node.can_fail or node.divides_integers for node in nodes)
    if widest_type == 1 and is_plain and hint(loop.shape[-1]) >= LONG_ROW_OF_BYTES:
        return Lanes.OF_BYTES
    return Lanes.OF_FLOAT32


def _has_whole_vectors(lanes: Lanes, length: Size) -> bool:
    """Threads split a row between vectors of floats, and so within those of bytes."""
    return lanes is Lanes.ONE or (lanes is not Lanes.OF_BYTES and length % WIDEST_VECTOR == 0)


def schedule_epilogue(
    loop: Loop, stored: Collection[Buffer], signature: Signature
) -> EpilogueSchedule:
    """The loop is over a matrix, and its first statement stands for the kernel's own result."""
    raw = loop.statements[0]
    outputs = [s for s in loop.statements if s.output.buffer in stored]
    alike = [s for s in outputs if _laid_out_alike(s.output, raw.output)]
    returned = alike[-1] if alike else raw
    scheduler = _Scheduler(loop, (), signature, vector_axis=1, inner_axes=[0, 1])
    scheduler.provide(raw, RawResult(raw.output.dtype))
    result, emitter = scheduler.value_of(returned), scheduler.emitter
    for statement in outputs:
        if statement is not returned:
            emitter.store(statement.output, scheduler.value_of(statement), 0)
    return EpilogueSchedule(
        emitter.sweeps[0], result, returned.output, product(loop.shape) * emitter.work
    )


def _laid_out_alike(a: View, b: View) -> bool:
    return a.dtype is b.dtype and a.strides == b.strides


def _is_latency_bound(sweep: Sweep) -> bool:
    computations = (action.computation for action in sweep.body if isinstance(action, Define))
    slow = [x for x in computations if isinstance(x, Apply) and x.op in TRANSCENDENTALS]
    return 0 < len(slow) <= FEW_TRANSCENDENTALS and len(sweep.body) <= SHORT_SWEEP


class _Spills:
    """Where later sweeps find the values that an earlier one computed."""

    def __init__(self, spare: list[View]) -> None:
        self.homes: dict[Statement, View] = {}
        self.last_reads: dict[Statement, int] = {}
        self._spare = spare  # outputs that only the last sweep writes

    def new_home(self, statement: Statement, sweep: int) -> View:
        """A spare output that is free from this sweep on, or else the statement's own buffer."""
        for output in self._spare:
            guests = [guest for guest, home in self.homes.items() if home == output]
            is_free = all(self.last_reads.get(guest, sweep + 1) <= sweep for guest in guests)
            if is_free and _laid_out_alike(output, statement.output):
                for guest in guests:
                    del self.homes[guest]
                return output
        return statement.output


class _Scheduler:
    """Puts each statement in the first sweep that has all the totals which it needs."""

    def __init__(
        self,
        loop: Loop,
        stored: Collection[Buffer],
        signature: Signature,
        vector_axis: int,
        inner_axes: list[int],
    ) -> None:
        self._loop = loop
        self._stored = [s for s in loop.statements if s.output.buffer in stored]
        self._producers = {s.output: s for s in loop.statements if s.output.buffer.input is None}
        self._sweep_of: dict[Statement, int] = {}
        for statement in loop.statements:
            earlier = [
                self._producers[x] for x in statement.sources.values() if x in self._producers
            ]
            self._sweep_of[statement] = max(map(self._available_from, earlier), default=0)
        self._last_sweep = max(self._sweep_of.values())
        self._values: dict[Statement, tuple[int, VectorValue]] = {}  # with the sweep that has each
        in_last = [s for s in self._stored if self._sweep_of[s] == self._last_sweep]
        self._spills = _Spills([s.output for s in in_last if not s.reduction])
        self.emitter = SweepEmitter(signature, vector_axis, inner_axes, self._last_sweep + 1)

    def _available_from(self, statement: Statement) -> int:
        return self._sweep_of[statement] + 1 if statement.reduction else self._sweep_of[statement]

    def schedule_all(self) -> None:
        for sweep in range(self._last_sweep + 1):
            self.emitter.current = sweep
            for statement in (s for s in self._loop.statements if self._sweep_of[s] == sweep):
                if statement.reduction:
                    self._reduce(statement, statement.reduction)
                elif statement in self._stored:
                    self.emitter.store(statement.output, self.value_of(statement), sweep)
                    self._spills.homes[statement] = statement.output
                elif statement.can_fail:
                    self.value_of(statement)

    def provide(self, statement: Statement, value: VectorValue) -> None:
        self._values[statement] = (self.emitter.current, value)

    def value_of(self, statement: Statement) -> VectorValue:
        """In the current sweep: from a register, from memory, or computed now."""
        if statement in self._values:
            sweep, value = self._values[statement]
            if sweep == self.emitter.current or not value.varies:
                return value
            if statement in self._spills.homes or self._recompute_cost(statement) > RECOMPUTE_LIMIT:
                return self._read_back(statement, value, sweep)
        value = self._evaluate(statement.expr, statement, {})
        dtype = statement.output.dtype
        if dtype in ROUNDINGS and needs_rounding(statement.expr, dtype):
            rounded = Apply(ROUNDINGS[dtype], (value,))
            value = self.emitter.define(torch.float32, rounded, varies=value.varies)
        self.provide(statement, value)
        return value

    def _read_back(self, statement: Statement, value: VectorValue, sweep: int) -> VectorValue:
        if statement not in self._spills.homes:
            home = self._spills.homes[statement] = self._spills.new_home(statement, sweep)
            self.emitter.store(home, value, sweep)
        self._spills.last_reads[statement] = self.emitter.current
        return self.emitter.read(self._spills.homes[statement])

    def _recompute_cost(self, statement: Statement, budget: int = RECOMPUTE_LIMIT) -> int:
        cost = max(statement.cost, 1)
        for view in statement.sources.values():
            producer = self._producers.get(view)
            if (
                cost <= budget
                and producer
                and producer not in self._spills.homes
                and self.emitter.varies(view)
            ):
                cost += self._recompute_cost(producer, budget - cost) - 1
        return cost

    def _reduce(self, statement: Statement, reduction: str) -> None:
        emitter = self.emitter
        value = self._evaluate(statement.expr, statement, {})
        across_lanes = emitter.vector_axis in emitter.inner_axes
        length = product(self._loop.shape[axis] for axis in emitter.inner_axes)
        is_short = is_static(length) and hint(length) <= (
            SHORT_ROW if across_lanes else SHORT_COLUMN
        )
        is_cascade = reduction == "add" and not is_short
        accumulator = Accumulator(
            len(self._values), reduction, statement.expr.dtype, across_lanes, is_cascade
        )
        output = statement.output if statement in self._stored else None
        self._values[statement] = (emitter.current + 1, emitter.reduce(accumulator, value, output))

    def _evaluate(
        self, expr: Expr, statement: Statement, seen: dict[Expr, VectorValue]
    ) -> VectorValue:
        if expr not in seen:
            if not expr.args:
                seen[expr] = self._leaf(expr, statement)
            elif view := self._wide_scalar(expr, statement):
                seen[expr] = self.emitter.read_as_float(view)
            else:
                seen[expr] = self._apply(
                    expr, [self._evaluate(x, statement, seen) for x in expr.args]
                )
        return seen[expr]

    def _leaf(self, expr: Expr, statement: Statement) -> VectorValue:
        if expr.number is not None and _is_parameter(expr.number, expr.dtype):
            parameter = self.emitter.signature.number(expr.number)
            return self.emitter.define(expr.dtype, Broadcast(parameter), varies=False)
        if isinstance(expr.number, int | float):
            return self.emitter.define(expr.dtype, Broadcast(Literal.of(expr.number)), varies=False)
        view = statement.sources[expr.views[0]]
        if expr.op == "gather":
            indices = [index._replace(view=statement.sources[index.view]) for index in expr.indices]
            return self.emitter.gather(view, indices)
        if view.buffer is POSITIONS:
            return self.emitter.positions(view, expr.dtype)
        if view in self._producers:
            return self.value_of(self._producers[view])
        return self.emitter.read(view)

    def _wide_scalar(self, expr: Expr, statement: Statement) -> View | None:
        """What a cast to float32 reads, if that is one 64-bit element for all lanes.

        Converted before it is broadcast, it does not halve the lanes of the whole loop.
        """
        source = expr.args[0]
        if expr.op != "cast" or expr.dtype is not torch.float32:
            return None
        if source.op != "load" or source.dtype.itemsize != 8:
            return None
        view = statement.sources[source.views[0]]
        in_memory = view not in self._producers and view.buffer is not POSITIONS
        return view if in_memory and view.strides[self.emitter.vector_axis] == 0 else None

    def _apply(self, expr: Expr, operands: list[VectorValue]) -> VectorValue:
        is_cast = expr.op == "cast"
        computation = (
            Convert(operands[0], expr.args[0].dtype) if is_cast else Apply(expr.op, tuple(operands))
        )
        varies = any(operand.varies for operand in operands)
        return self.emitter.define(expr.dtype, computation, varies=varies, cost=expr.cost)


def _is_parameter(number: Number, dtype: torch.dtype) -> bool:
    """A large integer among floats is a count, as of a mean, in which like layers differ."""
    if isinstance(number, Object | Polynomial):
        return True
    return dtype.is_floating_point and isinstance(number, int) and 8 < number < 2**63
