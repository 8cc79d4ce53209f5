"""Writes a loop as a CUDA kernel.

A *row* is a position on the axes that are not reduced. Each row has some *lanes*, which are threads
that share the reduced axes. A loop with no reduction has one lane for each row.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from graphtap.compiler.ir.expressions import (
    POSITIONS,
    ROUNDINGS,
    Expr,
    computed_as,
    needs_rounding,
)
from graphtap.compiler.ir.operations import Loop, Statement
from graphtap.compiler.ir.sizes import Size, hint, is_static, memory_order, product
from graphtap.compiler.ir.values import Buffer, Object, View

THREADS, WARP = 256, 32  # in a block
FEWEST_EACH = 4  # elements of a row that are worth a lane

TYPE_NAMES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.int64: "int64",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
    torch.bool: "bool",
}
_ENCODINGS = {torch.bfloat16: "to_bfloat16({})", torch.float16: "to_float16({})"}
# Any other op is CUDA's function of the same name.
_SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "max": "larger({}, {})",
    "min": "smaller({}, {})",
    "abs": "fabs({})",
    "not": "!{}",
    "round": "rint({})",
    "where": "{} ? {} : {}",
    "checked": "{0}",  # a kernel in a graph cannot give up
    **{op: f"decode({_ENCODINGS[dtype]})" for dtype, op in ROUNDINGS.items()},
}
# Signed overflow is undefined, and a compiler that sees several ops at once may not wrap around.
_ON_INTEGERS = {
    "add": "uint64({}) + uint64({})",
    "sub": "uint64({}) - uint64({})",
    "mul": "uint64({}) * uint64({})",
    "fma": "uint64({}) * uint64({}) + uint64({})",
    "neg": "-uint64({})",
    "abs": "{0} < 0 ? -uint64({0}) : uint64({0})",
    "not": "~{}",
}


class Geometry(NamedTuple):
    lanes: int
    is_along_x: bool  # neighbouring threads are lanes of one row, and otherwise neighbouring rows

    @property
    def rows(self) -> int:
        """In a block."""
        return THREADS // self.lanes

    @property
    def block(self) -> tuple[int, int]:
        return (self.lanes, self.rows) if self.is_along_x else (self.rows, self.lanes)


@dataclass
class Rendered:
    body: str
    geometry: Geometry
    rows: Size
    # A buffer or a size is one word. A float is two: see `number` in prelude.h.
    arguments: list[Buffer | Size | Object]


class _Value(NamedTuple):
    name: str
    varies: bool  # along the reduced axes


def render(loop: Loop, stored: Collection[Buffer]) -> Rendered:
    written = {statement.output for statement in loop.statements}
    touched = [view for view in loop.views() if view.buffer in stored or view not in written]
    leader = min([*touched, *written], key=lambda view: view.strides.count(0))
    return _Writer(loop.simplified(memory_order(leader.strides)), stored).rendered()


def function_source(name: str, body: str, words: int) -> str:
    head = f'extern "C" __global__ void __launch_bounds__({THREADS}) {name}(Words<{words}> w)'
    return f"{head} {{\n{body}\n}}"


def _geometry(loop: Loop, length: Size) -> Geometry:
    if not any(loop.reduced):
        return Geometry(1, is_along_x=False)
    wanted = 1 << max(hint(length) // FEWEST_EACH, 1).bit_length() - 1
    if loop.reduced[-1]:
        return Geometry(min(wanted, THREADS), is_along_x=True)
    return Geometry(min(wanted, THREADS // WARP), is_along_x=False)


class _Writer:
    """What uses a total is in a later sweep, which computes again whatever else it needs."""

    def __init__(self, loop: Loop, stored: Collection[Buffer]) -> None:
        self._loop, self._stored = loop, stored
        self._inner_axes = [axis for axis, reduced in enumerate(loop.reduced) if reduced]
        self._row_axes = [axis for axis, reduced in enumerate(loop.reduced) if not reduced]
        self._length = product(loop.shape[axis] for axis in self._inner_axes)
        self._geometry = _geometry(loop, self._length)
        self._producers = {s.output: s for s in loop.statements if s.output.buffer.input is None}
        self._arguments: dict[Buffer | Size | Object, int] = {}  # with the first word of each
        self._words = 0
        self._lines: list[str] = []
        self._sweep: list[str] = []
        self._values: dict[Statement, _Value] = {}
        self._count = 0

    def rendered(self) -> Rendered:
        geometry, rows = self._geometry, product(self._loop.shape[a] for a in self._row_axes)
        lane, row = ("x", "y") if geometry.is_along_x else ("y", "x")
        self._lines = [
            f"const int lane = threadIdx.{lane};",
            f"const int64 place = int64(blockIdx.x) * {geometry.rows} + threadIdx.{row};",
            f"const bool active = place < {self._size(rows)};",
            # Threads beyond the last row still take part in the block's barriers.
            "" if self._inner_axes else "if (!active) return;",
            *self._indices("(active ? place : 0)", self._row_axes),
        ]
        for statements in self._sweeps():
            self._write_sweep(statements)
        body = "\n".join(f"  {line}" for line in self._lines if line)
        return Rendered(body, geometry, rows, list(self._arguments))

    def _sweeps(self) -> list[list[Statement]]:
        numbers: dict[Statement, int] = {}
        for statement in self._loop.statements:
            earlier = (self._producers.get(view) for view in statement.sources.values())
            ready = (numbers[other] + bool(other.reduction) for other in earlier if other)
            numbers[statement] = max(ready, default=0)
        count = max(numbers.values()) + 1
        return [[s for s, number in numbers.items() if number == sweep] for sweep in range(count)]

    def _write_sweep(self, statements: Sequence[Statement]) -> None:
        """Stores come last, since an input that is written may still be read."""
        self._sweep, stores, totals = [], list[str](), list[str]()
        for statement in statements:
            if statement.reduction:
                totals += self._reduce(statement, statement.reduction)
            elif statement.output.buffer in self._stored or statement.can_fail:
                self._value_of(statement)
            if statement.output.buffer in self._stored:
                is_inner = self._varies(statement.output)
                (stores if is_inner else totals).append(self._store(statement, is_inner))
        if self._sweep or stores:
            length, lanes = self._size(self._length), self._geometry.lanes
            self._lines.append(f"for (int64 k = lane; k < {length}; k += {lanes}) {{")
            inside = [*self._indices("k", self._inner_axes), *self._sweep, *stores]
            self._lines += [*(f"  {line}" for line in inside), "}"]
        self._lines += totals
        self._values = {s: value for s, value in self._values.items() if not value.varies}

    def _reduce(self, statement: Statement, op: str) -> list[str]:
        """Returns what is to follow the sweep."""
        dtype, term = statement.expr.dtype, self._evaluate(statement.expr, statement, {})
        total, kind = self._new_name(), TYPE_NAMES[dtype]
        self._lines.append(f"{kind} {total} = {_literal(_identity(op, dtype))};")
        self._sweep.append(f"{total} = {_spelled(op, dtype, [total, term.name])};")
        self._values[statement] = _Value(total, varies=False)
        combine = f"[]({kind} a, {kind} b) -> {kind} {{ return {_spelled(op, dtype, 'ab')}; }}"
        lanes, apart = self._geometry.lanes, 1 if self._geometry.is_along_x else self._geometry.rows
        return [f"{total} = across_lanes<{THREADS}>({total}, lane, {lanes}, {apart}, {combine});"]

    def _store(self, statement: Statement, is_inner: bool) -> str:
        view = statement.output
        value = _ENCODINGS.get(view.dtype, "{}").format(self._values[statement].name)
        return f"if (active{'' if is_inner else ' && lane == 0'}) {self._element(view)} = {value};"

    def _value_of(self, statement: Statement) -> _Value:
        if statement not in self._values:
            value, dtype = self._evaluate(statement.expr, statement, {}), statement.output.dtype
            if dtype in ROUNDINGS and needs_rounding(statement.expr, dtype):
                text = _SPELLINGS[ROUNDINGS[dtype]].format(value.name)
                value = self._define(torch.float32, text, value.varies)
            self._values[statement] = value
        return self._values[statement]

    def _evaluate(self, expr: Expr, statement: Statement, seen: dict[Expr, _Value]) -> _Value:
        if expr in seen:
            return seen[expr]
        if expr.args:
            operands = [self._evaluate(arg, statement, seen) for arg in expr.args]
            names = [operand.name for operand in operands]
            text = (
                _cast(expr, *names) if expr.op == "cast" else _spelled(expr.op, expr.dtype, names)
            )
            seen[expr] = self._define(expr.dtype, text, any(x.varies for x in operands))
        else:
            seen[expr] = self._leaf(expr, statement)
        return seen[expr]

    def _leaf(self, expr: Expr, statement: Statement) -> _Value:
        if isinstance(expr.number, int | float):
            return self._define(expr.dtype, _literal(expr.number), varies=False)
        if expr.number is not None:
            return self._define(expr.dtype, self._argument(expr.number), varies=False)
        views = [statement.sources[view] for view in expr.views]
        view, varies = views[0], any(map(self._varies, views))
        if view.buffer is POSITIONS:
            return self._define(expr.dtype, self._offset(view), varies)
        if expr.op == "load" and view in self._producers:
            return self._value_of(self._producers[view])
        moves = [
            f" + locate({self._element(walked)}, {self._size(index.size)}, "
            f"{self._size(index.lowest)}) * {self._size(index.stride)}"
            for index, walked in zip(expr.indices, views[1:])
        ]
        return self._define(expr.dtype, f"decode({self._element(view, ''.join(moves))})", varies)

    def _define(self, dtype: torch.dtype, text: str, varies: bool) -> _Value:
        name = self._new_name()
        line = f"const {TYPE_NAMES[computed_as(dtype)]} {name} = {text};"
        (self._sweep if varies else self._lines).append(line)
        return _Value(name, varies)

    def _new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _varies(self, view: View) -> bool:
        return any(view.strides[axis] != 0 for axis in self._inner_axes)

    def _indices(self, flat: str, axes: Sequence[int]) -> list[str]:
        """Division is far quicker in 32 bits, where those are certain to do."""
        count = product(self._loop.shape[axis] for axis in axes)
        flat = f"unsigned({flat})" if is_static(count) and hint(count) < 2**31 else flat
        lines = []
        for number, axis in enumerate(axes):
            step = self._size(product(self._loop.shape[later] for later in axes[number + 1 :]))
            wrap = f" % {self._size(self._loop.shape[axis])}" if number else ""
            lines.append(f"const int64 i{axis} = {flat} / {step}{wrap};")
        return lines

    def _element(self, view: View, more: str = "") -> str:
        pointer = f"reinterpret_cast<{TYPE_NAMES[view.dtype]}*>({self._argument(view.buffer)})"
        return f"{pointer}[{self._offset(view)}{more}]"

    def _offset(self, view: View) -> str:
        moving = [(axis, stride) for axis, stride in enumerate(view.strides) if stride != 0]
        terms = [f"i{axis} * {self._size(stride)}" for axis, stride in moving]
        return " + ".join([*terms, self._size(view.offset)])

    def _size(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else self._argument(size)

    def _argument(self, value: Buffer | Size | Object) -> str:
        is_float = isinstance(value, Object) and value.kind is float
        if value not in self._arguments:
            self._arguments[value] = self._words
            self._words += 2 if is_float else 1
        word = self._arguments[value]
        return f"number(w.of[{word}], w.of[{word + 1}])" if is_float else f"w.of[{word}]"


def _spelled(op: str, dtype: torch.dtype, operands: Sequence[str]) -> str:
    is_integer = not dtype.is_floating_point and dtype is not torch.bool
    spelling = (_ON_INTEGERS.get(op) if is_integer else None) or _SPELLINGS.get(op)
    return spelling.format(*operands) if spelling else f"{op}({', '.join(operands)})"


def _cast(expr: Expr, operand: str) -> str:
    """As in eager, a float wraps around in uint8."""
    is_wrapping = expr.dtype is torch.uint8 and expr.args[0].dtype.is_floating_point
    return f"int64({operand})" if is_wrapping else operand


def _identity(op: str, dtype: torch.dtype) -> float:
    if op in ("add", "or", "mul", "and"):
        return op in ("mul", "and")
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _literal(value: float) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"__longlong_as_double({bits_of(value)}LL)"
    if isinstance(value, float):
        return repr(value)
    return f"({int(value) + 1}LL - 1)" if value == -(2**63) else f"{int(value)}LL"
