"""C++ for loops and for calls of the library. Sizes and strides are arguments, so that like steps share their code."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from string import Template
from typing import Any, NamedTuple

import torch

from .expressions import OPERATIONS, POSITIONS, TYPE_NAMES, Expr, Index, computed_as
from .sizes import Polynomial, Size, hint, is_static, memory_order, product
from .steps import Library, Loop, Statement
from .values import Buffer, Object, View

# In floating-point operations, as `work` is: what moving one element costs.
ACCESS_COST, STRIDED_ACCESS_COST = 4, 32
# A later pass over a row computes a value again if that costs no more than this, and otherwise reads it back.
RECOMPUTE_LIMIT = 6
# A sum of more elements than this is a cascade, whose rounding error does not grow with its length. Along a row they
# are spread over a vector's lanes, and down a column they all go to one.
SHORT_ROW, SHORT_COLUMN = 4096, 256
# Vectors are computed four at a time in a pass that calls exp or its like, unless it calls more or is longer than this.
TOGETHER_CALLS, TOGETHER_LINES = 2, 40


@dataclass
class Kernel:
    """The body of `int kernel(const int64_t* args, int thread, int threads)`, which returns whether data was bad."""

    name: str
    work: Size
    headers: tuple[str, ...] = ("loops.h",)
    flops: Size = 0
    arguments: list[View | Size | float | Object] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    _names: dict[Any, str] = field(default_factory=dict)

    @property
    def body(self) -> str:
        return "\n".join(["  " + line for line in self.lines])

    def _argument(self, key: Any, value: View | Size | float | Object, declaration: str) -> str:
        if key not in self._names:
            name = self._names[key] = f"a{len(self.arguments)}"
            self.lines.append(declaration.format(name, f"args[{len(self.arguments)}]"))
            self.arguments.append(value)
        return self._names[key]

    def pointer(self, view: View, *, written: bool, key: Any = None) -> str:
        kind = ("" if written else "const ") + TYPE_NAMES[view.dtype]
        if written:
            self.writes.append(view.buffer)
        return self._argument((key, view.buffer, view.offset, written), view, f"{kind}* {{}} = ({kind}*){{}};")

    def number(self, value: Size | float | Object, key: Any = None) -> str:
        is_float = isinstance(value, float) or (isinstance(value, Object) and value.kind is float)
        declaration = "const double {} = bits_as<double>({});" if is_float else "const int64_t {} = {};"
        return self._argument((key, is_float, value), value, declaration)


class _Value(NamedTuple):
    name: str
    inner: bool  # whether it changes within a pass


def _literal(value: float) -> str:
    if isinstance(value, float):
        special = '__builtin_nan("")' if math.isnan(value) else "-" * (value < 0) + "__builtin_inf()"
        return repr(value) if math.isfinite(value) else special
    return "INT64_MIN" if value == -(2**63) else f"int64_t({int(value)})"


def _indent(lines: Iterable[str]) -> list[str]:
    return ["  " + line for line in lines]


class _Body:
    """Emits statements as vectors of W lanes along dimension `vector`.

    A pass is one sweep over the `inner` dimensions. What does not change along them is computed before the pass.
    """

    def __init__(self, kernel: Kernel, loop: Loop, stored: Collection[Buffer], vector: int, inner: list[int]) -> None:
        self.kernel, self.loop, self.vector, self.inner = kernel, loop, vector, inner
        self.stored = [s for s in loop.statements if s.output.buffer in stored]
        self.producers = {s.output: s for s in loop.statements if s.output.buffer.input is None}
        self.passes: dict[Statement, int] = {}
        for statement in loop.statements:
            earlier = [self.producers[view] for view in statement.sources.values() if view in self.producers]
            self.passes[statement] = max((self.passes[s] + bool(s.reduction) for s in earlier), default=0)
        count = max(self.passes.values()) + 2
        self.before: list[list[str]] = [[] for _ in range(count)]
        self.within: list[list[str]] = [[] for _ in range(count)]
        self.stores: list[list[str]] = [[] for _ in range(count)]
        self.current = 0
        self.known: dict[tuple[int, Any], _Value] = {}  # by pass, or -1 for what holds in all
        self.results: dict[Statement, tuple[int, _Value]] = {}
        self.homes: dict[Statement, View] = {}  # where later passes find what an earlier one computed
        self.last_reads: dict[Statement, int] = {}
        self.has_wide_types = False
        self.work = 0

    def emit(self) -> None:
        for sweep in range(len(self.before) - 1):
            self.current = sweep
            for statement in (s for s in self.loop.statements if self.passes[s] == self.current):
                if statement.reduction:
                    self._reduce(statement)
                elif statement in self.stored:
                    self.store(statement.output, self.result(statement), self.current)
                    self.homes[statement] = statement.output
                elif statement.can_fail:
                    self.result(statement)

    def result(self, statement: Statement) -> _Value:
        when, value = self.results.get(statement, (-1, None))
        if value is not None and (when == self.current or not value.inner):
            return value
        if value is not None and (statement in self.homes or self._recompute_cost(statement) > RECOMPUTE_LIMIT):
            if statement not in self.homes:
                self.homes[statement] = self._spare_output(statement, when) or statement.output
                self.store(self.homes[statement], value, when)
            self.last_reads[statement] = self.current
            return self._read(self.homes[statement])
        value = self._evaluate(statement.expr, statement, {})
        if statement.output.dtype is torch.bfloat16:
            value = self._define(torch.float32, f"round_bfloat16({value.name})", value.inner)
        self.results[statement] = (self.current, value)
        return value

    def _recompute_cost(self, statement: Statement, budget: int = RECOMPUTE_LIMIT) -> int:
        cost = max(statement.cost, 1)
        for view in statement.sources.values():
            producer = self.producers.get(view)
            if cost <= budget and producer and producer not in self.homes and self._moves(view):
                cost += self._recompute_cost(producer, budget - cost) - 1
        return cost

    def _spare_output(self, statement: Statement, when: int) -> View | None:
        """An output that only the last pass writes, and so can hold something else from pass `when` on."""
        for other in self.stored:
            last = self.passes[other] == max(self.passes.values()) and not other.reduction
            alike = (other.output.dtype, other.output.strides) == (statement.output.dtype, statement.output.strides)
            guests = [guest for guest, home in self.homes.items() if home == other.output]
            if last and alike and all(self.last_reads.get(guest, when + 1) <= when for guest in guests):
                self.homes = {guest: home for guest, home in self.homes.items() if guest not in guests}
                return other.output
        return None

    def _reduce(self, statement: Statement) -> None:
        value = self._evaluate(statement.expr, statement, {})
        length = product(self.loop.shape[dim] for dim in self.inner)
        name, across = f"r{len(self.results)}", self.vector in self.inner
        is_short = is_static(length) and hint(length) <= (SHORT_ROW if across else SHORT_COLUMN)
        long_sum = statement.reduction == "add" and not is_short
        kind = "Cascade" if long_sum else "Reduce" + str(statement.reduction).title().replace("_", "")
        self.before[self.current].append(f"Accumulator<{kind}, {self._type(statement.expr.dtype)}> {name};")
        self.within[self.current].append(f"{name}.take({value.name}, {'lanes' if across else 'W'});")
        self.current += 1
        total = self._define(statement.expr.dtype, f"{name}.{'across_lanes' if across else 'by_lane'}()", False)
        self.results[statement] = (self.current, total)
        if statement in self.stored:
            self.store(statement.output, total, self.current)
        self.current -= 1

    def _type(self, dtype: torch.dtype) -> str:
        self.has_wide_types |= dtype.itemsize == 8
        return "Mask<W>" if dtype is torch.bool else f"Vector<{TYPE_NAMES[computed_as(dtype)]}, W>"

    def _define(self, dtype: torch.dtype, code: str, inner: bool, cost: int = 1) -> _Value:
        key = (self.current if inner else -1, (dtype, code))
        if key not in self.known:
            value = self.known[key] = _Value(f"v{len(self.known)}", inner)
            lines = self.within if inner else self.before
            lines[self.current].append(f"const {self._type(dtype)} {value.name} = {code};")
            self.work += cost * inner
        return self.known[key]

    def _evaluate(self, expr: Expr, statement: Statement, seen: dict[Expr, _Value]) -> _Value:
        if expr not in seen:
            seen[expr] = self._evaluate_new(expr, statement, lambda arg: self._evaluate(arg, statement, seen))
        return seen[expr]

    def _evaluate_new(self, expr: Expr, statement: Statement, evaluate: Callable[[Expr], _Value]) -> _Value:
        first, scalar = expr.args[0], TYPE_NAMES[expr.dtype]
        if expr.op == "load":
            view = statement.sources[first]
            if view.buffer is POSITIONS:
                start = f"{self.kernel.number(view.offset, 'offset')} + {self._offset(view)}"
                code = f"count_from<W, {scalar}>({start}, {self._stride(view, self.vector)})"
                return self._define(expr.dtype, code, self._moves(view))
            return self.result(self.producers[view]) if view in self.producers else self._read(view)
        if expr.op == "gather":
            indices = [index._replace(view=statement.sources[index.view]) for index in expr.args[1:]]
            return self._gather(statement.sources[first], indices)
        if expr.op == "number":
            text = self.kernel.number(first) if isinstance(first, Object | Polynomial) else _literal(first)
            return self._define(expr.dtype, f"broadcast<W>(({scalar}){text})", False)
        if expr.op == "cast" and first.op == "load" and first.dtype.itemsize == 8:
            # Converted before it is broadcast, a wide scalar does not halve the lanes of the whole loop.
            view = statement.sources[first.args[0]]
            in_memory = view not in self.producers and view.buffer is not POSITIONS
            if in_memory and view.strides[self.vector] == 0 and expr.dtype is torch.float32:
                return self._define(expr.dtype, f"broadcast<W>((float){self._element(view)})", self._moves(view))
        args = [evaluate(arg) for arg in expr.args]
        special = {
            "cast": f"convert<{TYPE_NAMES[first.dtype]}, {scalar}>({{}})",
            "where": "select({}, {}, {})",
            "checked": "checked({}, {}, lanes, bad)",
            "round_bfloat16": "round_bfloat16({})",
        }
        code = (special.get(expr.op) or OPERATIONS[expr.op].code).format(*(arg.name for arg in args))
        return self._define(expr.dtype, code, any(arg.inner for arg in args), expr.cost)

    def _moves(self, view: View) -> bool:
        return any(view.strides[dim] != 0 for dim in self.inner)

    def _stride(self, view: View, dim: int) -> str:
        stride = view.strides[dim]
        return str(stride) if stride in (0, 1, -1) else self.kernel.number(stride, dim)

    def _offset(self, view: View) -> str:
        strides = ((dim, self._stride(view, dim)) for dim in range(view.ndim))
        return " + ".join(f"i{dim}" + (f" * {s}" if s != "1" else "") for dim, s in strides if s != "0") or "0"

    def _element(self, view: View, written: bool = False) -> str:
        return f"{self.kernel.pointer(view, written=written)}[{self._offset(view)}]"

    def _read(self, view: View) -> _Value:
        element, stride = self._element(view), self._stride(view, self.vector)
        code = f"broadcast<W>({element})" if stride == "0" else f"read<W>(&{element}, {stride}, lanes)"
        return self._define(view.dtype, code, self._moves(view), _access_cost(stride))

    def _gather(self, table: View, indices: list[Index]) -> _Value:
        def located(index: Index) -> str:
            numbers = [
                "1" if index.stride == 1 else self.kernel.number(index.stride, "index"),
                self.kernel.number(index.size, "index"),
                "0" if index.lowest == 0 else self.kernel.number(index.lowest, "index"),
            ]
            step = self._stride(index.view, self.vector)
            return f"locate(&{self._element(index.view)} + lane * {step}, {', '.join(numbers)}, bad)"

        by_lane = any(index.view.strides[self.vector] != 0 for index in indices)
        place = f"[&](int lane) {{ return {' + '.join(map(located, indices))}; }}"
        arguments = f"&{self._element(table)}, {self._stride(table, self.vector)}, lanes, {place}"
        moves = any(map(self._moves, (table, *(index.view for index in indices))))
        code = f"{'read_each' if by_lane else 'read_row'}<W>({arguments})"
        return self._define(table.dtype, code, moves, STRIDED_ACCESS_COST if by_lane else ACCESS_COST)

    def store(self, view: View, value: _Value, when: int) -> None:
        stride = self._stride(view, self.vector)
        lanes = "1" if stride == "0" else "lanes"
        lines = self.stores if self._moves(view) else self.before
        lines[when].append(f"write<W>(&{self._element(view, True)}, {stride}, {value.name}, {lanes});")
        self.work += _access_cost(stride) * self._moves(view)


def _access_cost(stride: str) -> int:
    return ACCESS_COST if stride in ("0", "1") else STRIDED_ACCESS_COST


def _arranged(loop: Loop, stored: Collection[Buffer]) -> Loop:
    """With the dimensions in the order that suits the memory which it really touches. The last is the vector's."""
    written = {statement.output for statement in loop.statements}
    stores = [s.output for s in loop.statements if s.output.buffer in stored]
    loads = [view for s in loop.statements for view in s.sources.values() if view not in written]
    leader = min(stores + loads + list(loop.views()), key=lambda view: view.strides.count(0))
    order = memory_order(leader.strides)
    # Later passes may spill a value to its own buffer, so in a reduction those views count too.
    loop = loop.simplified(order, None if any(loop.reduced) else stores + loads)
    if not loop.shape:
        return loop.reindexed((1,), (False,), lambda _: (1,))
    written = {statement.output for statement in loop.statements}
    views = [view for view in loop.views() if view.buffer in stored or view not in written]
    votes = Counter(dim for view in views for dim, stride in enumerate(view.strides) if stride == 1)
    dims = range(len(loop.shape))
    vector = max(dims, key=lambda dim: (hint(loop.shape[dim]) > 3, votes[dim], dim))
    order = [dim for dim in dims if dim != vector] + [vector]
    shape, reduced = tuple(loop.shape[dim] for dim in order), [loop.reduced[dim] for dim in order]
    return loop.reindexed(shape, reduced, lambda strides: (strides[dim] for dim in order))


def _nested(openings: list[tuple[str, str]], lines: list[str]) -> list[str]:
    for opening, closing in reversed(openings):
        lines = [opening, *_indent(lines), closing]
    return lines


def loop_kernel(loop: Loop, stored: Collection[Buffer]) -> Kernel:
    loop = _arranged(loop, stored)
    kernel = Kernel("reduction" if any(loop.reduced) else "pointwise", 0)
    vector = len(loop.shape) - 1
    inner = [dim for dim, reduced in enumerate(loop.reduced) if reduced] or [vector]
    rows = [dim for dim in range(vector) if dim not in inner]
    body = _Body(kernel, loop, stored, vector, inner)
    body.emit()
    sizes = [kernel.number(n, ("size", dim)) for dim, n in enumerate(loop.shape)]
    whole = str(loop.shape[vector] % 16 == 0).lower()
    span = f"0, {sizes[vector]}" if loop.reduced[vector] else "at.begin, at.end"
    vectors = (f"each_vector<W, {whole}>({span}, [&](int64_t i{vector}, int lanes) GT_LAMBDA {{", "});")
    sweep = [(f"for (int64_t i{d} = 0; i{d} < {sizes[d]}; ++i{d}) {{", "}") for d in inner if d != vector]
    sweep += [vectors] * (vector in inner)
    lines: list[str] = []
    for before, within, stores in zip(body.before, body.within, body.stores):
        calls = sum("on_floats" in line for line in within)
        if vector in inner and 0 < calls <= TOGETHER_CALLS and len(within) <= TOGETHER_LINES:
            together = (vectors[0].replace("each_vector", "each_vector_together"), vectors[1])
            later = _nested([("return [=]() GT_LAMBDA {", "};")], stores)
            lines += before + _nested([*sweep[:-1], together], within + later)
        else:
            lines += before + (_nested(sweep, within + stores) if within or stores else [])
    lines = [f"const int64_t i{dim} = at.index[{n}];" for n, dim in enumerate(rows)] + _nested(
        [vectors] * (vector not in inner), lines
    )
    length = "1" if loop.reduced[vector] else sizes[vector]
    share = f"Share<{len(rows)}> at({{{', '.join(sizes[dim] for dim in rows)}}}, {length}, thread, threads)"
    kernel.lines += [f"constexpr int W = kLanes{' / 2' * body.has_wide_types}, lanes = W;"]
    kernel.lines += _nested([(f"for ({share}; at.more(); at.next()) {{", "}")], lines)
    kernel.work = product(loop.shape) * body.work * (1 + body.has_wide_types)
    return kernel


def _epilogue(kernel: Kernel, loop: Loop, stored: Collection[Buffer]) -> tuple[str, View]:
    """The functor, and the view where the library's kernel is to keep its results."""
    raw = loop.statements[0]
    outputs = [s for s in loop.statements if s.output.buffer in stored]
    alike = [s for s in outputs if (s.output.dtype, s.output.strides) == (raw.output.dtype, raw.output.strides)]
    returned = alike[-1] if alike else raw
    body = _Body(kernel, loop, (), 1, [0, 1])
    body.results[raw] = (0, _Value("value", True))
    result = body.result(returned)
    for statement in (s for s in outputs if s is not returned):
        body.store(statement.output, body.result(statement), 0)
    kernel.work += product(loop.shape) * body.work
    lines = ["constexpr int W = kLanes;", *body.before[0], *body.within[0], *body.stores[0], f"return {result.name};"]
    functor = _nested([("[=](Vec value, int64_t i0, int64_t i1, int lanes) {", "}")], lines)
    return "\n  ".join(functor), returned.output


def _names(
    kernel: Kernel, library: Library, stored: Collection[Buffer], absent: Collection[Buffer] = ()
) -> dict[str, str]:
    """The code for each of a library's placeholders."""
    names = {"epilogue": "[](Vec value, int64_t, int64_t, int) { return value; }", "fused": "false"}
    arguments = dict(library.arguments)
    if library.epilogue and library.result:
        names["epilogue"], target = _epilogue(kernel, library.epilogue, stored)
        names["fused"], moved = "true", target.offset - library.result.offset
        for name, view in library.arguments.items():
            if isinstance(view, View) and view.buffer is library.result.buffer:
                arguments[name] = View(target.buffer, view.shape, view.strides, view.offset + moved)
    for name, value in arguments.items():
        if not isinstance(value, View):
            names[name] = kernel.number(value, (library, name))
        elif value.buffer in absent:
            names[name] = "nullptr"
        else:
            names[name] = kernel.pointer(value, written=name in library.outputs, key=(library, name))
    return names


def library_kernel(library: Library, stored: Collection[Buffer]) -> Kernel:
    kernel = Kernel(library.name, library.work, ("loops.h", library.header), library.flops)
    kernel.lines.append(Template(library.code).substitute(_names(kernel, library, stored)))
    return kernel


def chain_kernel(chain: Sequence[Library], stored: Collection[Buffer]) -> Kernel:
    headers = ("loops.h", "bands.h", *dict.fromkeys(library.header for library in chain))
    kernel = Kernel("chain", sum(library.work for library in chain), headers, sum(library.flops for library in chain))
    stages = [(library, library.stage) for library in chain if library.stage]
    between = [stage.image.buffer for _, stage in stages[1:]]
    codes = [Template(stage.code).substitute(_names(kernel, library, stored, between)) for library, stage in stages]
    kernel.lines += ["gt::in_bands({", *(f"{code}," for code in codes), "}, thread, threads);"]
    return kernel
