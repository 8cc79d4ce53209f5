"""The steps of a plan: generated loops, kernels of the library, and calls of Python functions such as ATen's ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from .expressions import POSITIONS, Expr, cast
from .sizes import Shape, Size, memory_order, product
from .values import Buffer, Object, View, leaves

Place: TypeAlias = Buffer | Object


def places(values: Any) -> list[Place]:
    found = (x.buffer if isinstance(x, View) else x for x in leaves(values))
    return [x for x in found if isinstance(x, Place) and x is not POSITIONS]


@dataclass(eq=False)
class Statement:
    """output = expr, or its reduction over the dimensions along which the output does not move."""

    output: View
    expr: Expr
    sources: dict[View, View]  # each view in expr, as the loop walks it
    reduction: str | None
    cost: int
    numbers: tuple[Object, ...]
    scattered: frozenset[Buffer]  # read by a gather, so they must be complete and in memory
    can_fail: bool

    @classmethod
    def of(cls, output: View, expr: Expr, shape: Shape, reduction: str | None = None) -> Statement:
        nodes = list(expr.walk())
        return cls(
            output.expand(shape),
            expr,
            {view: view.expand(shape) for node in nodes for view in node.views},
            reduction,
            sum(node.cost for node in nodes),
            tuple(node.args[0] for node in nodes if isinstance(node.args[0], Object)),
            frozenset(view.buffer for node in nodes if node.op == "gather" for view in node.views),
            any(node.can_fail for node in nodes),
        )


@dataclass(eq=False)
class Loop:
    """Statements over one space of positions. Every view in them has `shape`, and none has a dimension of size 1."""

    shape: Shape
    reduced: tuple[bool, ...]
    statements: list[Statement]

    @classmethod
    def storing(cls, output: View, expr: Expr) -> Loop:
        loop = cls(output.shape, (False,) * output.ndim, [Statement.of(output, expr, output.shape)])
        return loop.simplified(memory_order(output.strides))

    def views(self) -> Iterator[View]:
        for statement in self.statements:
            yield statement.output
            yield from statement.sources.values()

    @cached_property
    def reads(self) -> list[Place]:
        return places([(s.sources, s.numbers) for s in self.statements])

    @cached_property
    def writes(self) -> list[Place]:
        return [statement.output.buffer for statement in self.statements]

    @property
    def can_fail(self) -> bool:
        return any(statement.can_fail for statement in self.statements)

    @property
    def writes_input(self) -> bool:
        return any(buffer.input is not None for buffer in self.writes)

    def reindexed(self, shape: Shape, reduced: Sequence[bool], strides: Callable[[Shape], Iterable[Size]]) -> Loop:
        def moved(view: View) -> View:
            return View(view.buffer, shape, tuple(strides(view.strides)), view.offset)

        statements = [
            replace(s, output=moved(s.output), sources={leaf: moved(view) for leaf, view in s.sources.items()})
            for s in self.statements
        ]
        return Loop(shape, tuple(reduced), statements)

    def simplified(self, order: Iterable[int], views: Iterable[View] | None = None) -> Loop:
        """With its dimensions in this order, and joined wherever `views`, or else all, walk two as one."""
        strides = {view.strides for view in (self.views() if views is None else views)}
        groups: list[list[int]] = []
        for dim in (dim for dim in order if self.shape[dim] != 1):
            outer = groups[-1][-1] if groups else None
            alike = outer is not None and self.reduced[outer] == self.reduced[dim]
            if alike and all(s[groups[-1][-1]] == s[dim] * self.shape[dim] for s in strides):
                groups[-1].append(dim)
            else:
                groups.append([dim])
        shape = tuple(product(self.shape[dim] for dim in group) for group in groups)
        inner = [group[-1] for group in groups]
        return self.reindexed(shape, [self.reduced[dim] for dim in inner], lambda s: (s[dim] for dim in inner))


class Stage(NamedTuple):
    """How a kernel computes some rows of one image from another: see bands.py."""

    code: str  # a gt::Stage
    image: View
    output: View
    stride: int  # of its window, down the image
    reach: Size  # the rows under one window
    weights: int  # how many


@dataclass(eq=False)
class Library:
    """A call of a hand-written kernel: see `Builder.library`."""

    name: str
    header: str
    code: str
    arguments: dict[str, View | Size | float | Object]
    outputs: tuple[str, ...]
    work: Size
    result: View | None  # the matrix whose elements pass through $epilogue
    can_fail: bool
    flops: Size = 0
    stage: Stage | None = None
    epilogue: Loop | None = None

    @cached_property
    def reads(self) -> list[Place]:
        own = places([value for name, value in self.arguments.items() if name not in self.outputs])
        return own + (self.epilogue.reads if self.epilogue else [])

    @cached_property
    def writes(self) -> list[Place]:
        return places([self.arguments[name] for name in self.outputs]) + (self.epilogue.writes if self.epilogue else [])


@dataclass(eq=False)
class Call:
    """Calls a Python function, with views made into tensors and sizes into ints."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # a buffer, an object, None, or a list of them
    can_fail: bool = False  # or has another effect, so it runs even if nothing uses its result
    mutates: list[Place] = field(default_factory=list)
    is_view: bool = False  # that may be returned
    effect: str | None = None  # its node's name, if it must not be made twice: see restarts.py

    @cached_property
    def reads(self) -> list[Place]:
        return places((self.args, self.kwargs))

    @cached_property
    def writes(self) -> list[Place]:
        return places(self.result) + self.mutates


@dataclass(eq=False)
class Commit:
    """Everything that can fail comes before it, and every write to an input after."""

    reads: Sequence[Place] = ()
    writes: Sequence[Place] = ()
    can_fail: bool = True


@dataclass(eq=False)
class Concatenation:
    """Stands for a loop for each piece until it is known to be needed: filling a tensor row by row makes many."""

    output: View
    dim: int
    pieces: Sequence[View]
    can_fail: bool = False

    @property
    def reads(self) -> list[Place]:
        return places(self.pieces)

    @property
    def writes(self) -> list[Place]:
        return [self.output.buffer]

    def loops(self) -> Iterator[Loop]:
        start: Size = 0
        for piece in self.pieces:
            yield Loop.storing(
                self.output.narrow(self.dim, start, piece.shape[self.dim]), cast(piece, self.output.dtype)
            )
            start += piece.shape[self.dim]


Step: TypeAlias = Loop | Library | Call | Commit


@dataclass
class Program:
    inputs: list[Any]  # a view, size or object for each
    symbols: dict[Size, tuple[str, int, int]]  # where each is found: "size", "stride" or "int"; input; dimension
    steps: list[Step]
    outputs: list[Any]


def without_dead_steps(steps: Sequence[Step | Concatenation], outputs: Any) -> list[Step]:
    needed, kept = set(places(outputs)), list[Step]()
    for step in reversed(steps):
        if step.can_fail or any(place in needed or place.input is not None for place in step.writes):
            needed.update(step.reads)
            kept += reversed(list(step.loops())) if isinstance(step, Concatenation) else [step]
    return kept[::-1]
