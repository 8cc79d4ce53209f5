"""The operations of the IR: loops, calls of hand-written kernels, and calls on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from graphtap.compiler.ir.expressions import POSITIONS, Expr
from graphtap.compiler.ir.sizes import Shape, Size, memory_order, product
from graphtap.compiler.ir.values import Buffer, Number, Object, View
from graphtap.graph.trees import all_leaves

Place: TypeAlias = Buffer | Object
# What a kernel is given at run time: the address of a view's first element, or a number.
Argument: TypeAlias = View | Number
# By name. A tuple is a record of several, and None is an argument that is left out.
Arguments: TypeAlias = dict[str, Argument | tuple[Argument | None, ...] | None]


def places(tree: object) -> list[Place]:
    """The buffers and objects that a tree of values refers to."""
    found = (x.buffer if isinstance(x, View) else x for x in all_leaves(tree))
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
    calls_libm: bool

    @classmethod
    def of(cls, output: View, expr: Expr, shape: Shape, reduction: str | None = None) -> Statement:
        nodes = list(expr.walk())
        return cls(
            output=output.expand(shape),
            expr=expr,
            sources={view: view.expand(shape) for node in nodes for view in node.views},
            reduction=reduction,
            cost=sum(node.cost for node in nodes),
            numbers=tuple(node.number for node in nodes if isinstance(node.number, Object)),
            scattered=frozenset(
                view.buffer for node in nodes if node.op == "gather" for view in node.views
            ),
            can_fail=any(node.can_fail for node in nodes),
            calls_libm=any(node.calls_libm for node in nodes),
        )


@dataclass(eq=False)
class Loop:
    """Statements over one space of positions. All their views have `shape`, with no size of 1."""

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

    def reindexed(
        self, shape: Shape, reduced: Sequence[bool], strides: Callable[[Shape], Iterable[Size]]
    ) -> Loop:
        def moved(view: View) -> View:
            return View(view.buffer, shape, tuple(strides(view.strides)), view.offset)

        statements = [
            replace(
                s,
                output=moved(s.output),
                sources={leaf: moved(view) for leaf, view in s.sources.items()},
            )
            for s in self.statements
        ]
        return Loop(shape, tuple(reduced), statements)

    def simplified(self, order: Iterable[int], views: Iterable[View] | None = None) -> Loop:
        """With dimensions in this order, joined wherever `views`, or else all, walk two as one."""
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
        return self.reindexed(
            shape, [self.reduced[dim] for dim in inner], lambda s: (s[dim] for dim in inner)
        )


class Stencil(NamedTuple):
    """Says that a kernel can compute any rows of its output from the nearby rows of one image."""

    image: View
    output: View
    stride: int  # of its window, down the image
    reach: Size  # the rows under one window
    weights: int  # how many


@dataclass(eq=False)
class LibraryCall:
    """A call of one of the target's hand-written kernels."""

    op: str  # the kernel's name in the target's library
    arguments: Arguments
    work: Size  # an estimate of its cost in FLOPs
    attributes: Mapping[str, bool] = field(default_factory=dict)  # fixed when it is compiled
    outputs: tuple[str, ...] = ("out",)  # the arguments that it writes
    result: View | None = None  # an output as a dense 32-bit matrix, if it takes an epilogue
    can_fail: bool = False  # it may meet data that it leaves to ATen
    flops: Size = 0  # those that its definition needs
    stencil: Stencil | None = None
    epilogue: Loop | None = None  # its first statement stands for the kernel's own result
    label: str = ""  # for listings: the ATen op that it comes from

    @cached_property
    def own_writes(self) -> list[Place]:
        return places([self.arguments[name] for name in self.outputs])

    @cached_property
    def reads(self) -> list[Place]:
        own = places([value for name, value in self.arguments.items() if name not in self.outputs])
        return own + self.epilogue.reads if self.epilogue else own

    @cached_property
    def writes(self) -> list[Place]:
        return self.own_writes + self.epilogue.writes if self.epilogue else self.own_writes


@dataclass(eq=False)
class Chain:
    """Stencils that run together a band of rows at a time. Only the last image reaches memory."""

    calls: Sequence[LibraryCall]

    @property
    def reads(self) -> list[Place]:
        return [place for call in self.calls for place in call.reads]

    @property
    def writes(self) -> list[Place]:
        return [place for call in self.calls for place in call.writes]

    @property
    def can_fail(self) -> bool:
        return any(call.can_fail for call in self.calls)


Results: TypeAlias = "Place | Sequence[Results] | None"


@dataclass(eq=False)
class HostCall:
    """Calls an ATen op or a Python function, with views made into tensors and sizes into ints."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object] = field(default_factory=dict)
    result: Results = None
    can_fail: bool = False  # or has another effect, so it runs even if nothing uses its result
    mutates: list[Place] = field(default_factory=list)
    is_view: bool = False  # that may be returned
    is_scalar: bool = False  # it only computes a number, so it may be hoisted
    is_kernel: bool = False  # it launches one, which relies on its tensors' layouts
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
    """Becomes loops only once it is known to be needed: filling a tensor row by row makes many."""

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


Operation: TypeAlias = Loop | LibraryCall | Chain | HostCall | Commit | Concatenation


class SymbolSource(NamedTuple):
    """Where a plan reads the value of a symbolic size."""

    kind: str  # "size", "stride" or "int"
    input: int
    dim: int = 0


@dataclass
class Procedure:
    """A whole graph in the IR."""

    inputs: Sequence[object]  # a view, a size or an object for each
    symbols: Mapping[Size, SymbolSource]
    operations: Sequence[Operation]
    outputs: Sequence[object]
