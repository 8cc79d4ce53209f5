"""The dynamic dimensions of an exported program: their names, and the sizes that it holds for."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from graphtap.export import dataflow, size_guards
from graphtap.export.blocks import Block, blocks_of, by_block
from graphtap.export.interface import Interface
from graphtap.graph import Node, Value
from graphtap.graph.relations import is_relation

_SMALL = 64  # sizes below this are tried one by one, to find the least
_LARGEST = 2**31 - 1


class Dimensions:
    def __init__(
        self, interface: Interface, exported: ExportedProgram, block: Block | None = None
    ) -> None:
        """Those of the file's inputs, or of a block's."""
        vals = {op.name: op.meta["val"] for op in exported.graph.find_nodes(op="placeholder")}
        inputs = [vals[str(name)] for name in exported.graph_signature.user_inputs]
        self._values = list(interface.inputs.values())
        if interface.body:
            dealt = by_block(interface.body, inputs, "inputs")
            inputs = dealt[block] if block else next(iter(dealt.values()))
            self._values = [each.example for each in block.inputs] if block else self._values
        self._ranges = exported.range_constraints
        # Each size is an int or a sympy expression.
        self.shapes = [[_expression(size) for size in val.shape] for val in inputs]
        # The first that the user gave each size that is free to vary.
        self.names: dict[object, str] = {}
        self.examples: dict[sympy.Symbol, int] = {}
        for value, dim, size in self._named():
            name = str(value.dims[dim])
            if type(size) is not int:
                self.names.setdefault(
                    size, f"{name}_{len(self.names)}" if name in self.names.values() else name
                )
            if isinstance(size, sympy.Symbol):
                self.examples[size] = value.shape[dim]
        shapes = inputs[0].fake_mode.shape_env if self.names else None
        block = block or (next(blocks_of(interface.body)) if interface.body else None)
        steps = block.steps if block else dataflow.calls_of(interface.graph.nodes)
        calls = [step for step in steps if isinstance(step, Node)]
        self._guards = size_guards.needed(shapes, calls) if shapes else []

    def _named(self) -> Iterator[tuple[Value, int, object]]:
        for value, shape in zip(self._values, self.shapes):
            yield from ((value, dim, shape[dim]) for dim, name in enumerate(value.dims) if name)

    def open_places(self) -> Iterator[tuple[int, int, Any]]:
        """For each dimension that has a name: its input's position, its own, and its size."""
        for value, dim, size in self._named():
            yield self._values.index(value), dim, size

    def allows(self, sizes: dict[object, int]) -> bool:
        """The sizes that are not given are the examples'."""
        values = {symbol: sympy.Integer(size) for symbol, size in (self.examples | sizes).items()}
        if not all(size >= 1 and size in self._ranges[symbol] for symbol, size in sizes.items()):
            return False
        try:
            return all(guard.xreplace(values) is not sympy.false for guard in self._guards)
        except ZeroDivisionError:
            return False

    def bounds(self, size: object) -> tuple[int, int | None]:
        span = self._ranges[size] if size in self._ranges else bound_sympy(size, self._ranges)
        least = max(int(span.lower), 1)
        if size in self.examples:
            smaller = range(least, min(self.examples[size], _SMALL) + 1)
            least = next((n for n in smaller if self.allows({size: n})), least)
        limits = [int(span.upper)] if span.upper.is_Integer and span.upper < 2**31 else []
        for guard in (guard for guard in self._guards if guard.free_symbols == {size}):
            limits += _limit_of(guard, size, self.examples[size]) if size in self.examples else []
        return least, min(limits, default=None)

    def all_bounds(self) -> dict[str, tuple[int, int | None]]:
        named = self.names.items()
        return {name: self.bounds(size) for size, name in named if not is_relation(name)}

    def stuck_at_one(self) -> set[tuple[Value, int]]:
        """torch leaves a dimension open even when it has required it to be 1."""
        ones = [symbol for symbol, size in self.examples.items() if size == 1]
        stuck = [
            symbol
            for symbol in ones
            if not (self.allows({symbol: 2}) or self.allows(dict.fromkeys(ones, 2)))
        ]
        return {(value, dim) for value, dim, size in self._named() if size in stuck}

    def fixed(self) -> dict[str, int]:
        """The dimensions that the user named, and that turned out to have one size only."""
        return {
            str(value.dims[dim]): size
            for value, dim, size in self._named()
            # A name of that form comes from dynamic=True.
            if type(size) is int and value.dims[dim] != f"{value.name.replace('.', '_')}_{dim}"
        }

    def is_told_by_bounds(self, condition: object) -> bool:
        """Whether every size within the bounds meets it."""
        return _always_holds(condition, {symbol: self.bounds(symbol) for symbol in self.examples})

    def conditions(self) -> list[Any]:
        """All that tracing assumed about the inputs' sizes, except that none is 0."""
        spans = dict.fromkeys(self.examples, (1, None))
        on_inputs = [guard for guard in self._guards if guard.free_symbols <= spans.keys()]
        return [guard for guard in dict.fromkeys(on_inputs) if not _always_holds(guard, spans)]

    def exceptions(self) -> Iterator[dict[Any, int]]:
        """For each condition that the bounds do not imply, sizes within them that break it."""
        for condition in self.conditions():
            tries = (
                {symbol: size}
                for symbol in sorted(condition.free_symbols, key=str)
                for size in self._near(symbol)
            )
            failing = (
                sizes for sizes in tries if condition.subs(self.examples | sizes) is sympy.false
            )
            if not self.is_told_by_bounds(condition) and (sizes := next(failing, None)):
                yield self.examples | sizes

    def _near(self, symbol: sympy.Symbol) -> list[int]:
        (least, greatest), example = self.bounds(symbol), self.examples[symbol]
        sizes = range(least, min(greatest or 2 * example + _SMALL, 2 * example + _SMALL) + 1)
        return sorted(sizes, key=lambda size: abs(size - example))

    def show(self, condition: Any) -> str:
        named = condition.xreplace({size: sympy.Symbol(name) for size, name in self.names.items()})
        return f"{named.lhs} {named.rel_op} {named.rhs}" if named.is_Relational else str(named)


def _limit_of(guard: Any, symbol: object, example: int) -> list[int]:
    """The greatest size that meets it, if there is one, as for the rows of a table of positions."""

    def fails(size: int) -> bool:
        try:
            return guard.xreplace({symbol: sympy.Integer(size)}) is sympy.false
        except ZeroDivisionError:
            return True

    # With a remainder in it, it may hold again and again.
    is_periodic = any("Mod" in type(part).__name__ for part in sympy.preorder_traversal(guard))
    if is_periodic or not all(map(fails, (2**30, 2**30 + 1, 2**20 * max(example, 1)))):
        return []
    greatest = example + bisect_left(range(example + 1, 2**30), True, key=fails)
    return [greatest] if all(map(fails, range(greatest + 1, greatest + _SMALL))) else []


def _always_holds(condition: object, spans: Mapping[object, tuple[int, int | None]]) -> bool:
    ranges = {symbol: ValueRanges(low, high or _LARGEST) for symbol, (low, high) in spans.items()}
    return bound_sympy(condition, ranges).lower is sympy.true


def _expression(size: object) -> Any:
    expr = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expr) if isinstance(expr, int | sympy.Integer) else expr
