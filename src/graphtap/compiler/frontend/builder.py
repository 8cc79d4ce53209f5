"""What a lowering has to work with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Sequence

import torch
from torch.fx import Node

from graphtap.compiler.frontend.recipes import can_evaluate, expression_recipe, identity
from graphtap.compiler.frontend.symbols import Symbols
from graphtap.compiler.ir.expressions import BYTES, POSITIONS, Expr, Operand, cast, load
from graphtap.compiler.ir.operations import HostCall, LibraryCall, Loop, Operation, Statement
from graphtap.compiler.ir.sizes import Shape, Size, dense_strides, hint, is_static, memory_order
from graphtap.compiler.ir.values import Buffer, Recipe, Unsupported, View
from graphtap.compiler.passes.split_reductions import split_reduction
from graphtap.compiler.target import Target
from graphtap.graph.trees import leaves

# A constant may have this many elements, or as many as it was made from.
FOLDING_LIMIT = 1 << 20


class Builder:
    def __init__(self, target: Target, symbols: Symbols, value: Callable[[Node], object]) -> None:
        self.target = target
        self.symbols = symbols
        self.value = value  # of any node, lowering it first if need be
        self.values: dict[Node, object] = {}  # of the nodes that have been lowered
        self.constant_nodes: set[Node] = set()  # those that depend on no input but the frozen ones
        self.operations: list[Operation] = []
        self.clock = 0  # counts the operations on tensors, to measure how far apart two are
        # For a matrix that is one step of a sequence: the sequence, and the step's index.
        self.sequences: dict[View, tuple[View, Size]] = {}
        self.formulas: dict[Buffer, Expr] = {}  # of the results of `pointwise`
        self._shared: dict[Hashable, View] = {}
        self.node: Node  # the one being lowered

    def add(self, operation: Operation) -> None:
        if isinstance(operation, Loop) and self.target.is_better_on_aten(operation):
            self.aten_is_faster()
        self.operations.append(operation)
        if not (isinstance(operation, HostCall) and operation.is_scalar):
            self.clock += 1

    def once(self, key: Hashable, make: Callable[[], View]) -> View:
        """A result that lowerings share, such as a packed weight. Only the first use makes it."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def meta(self, index: int | None = None) -> View:
        """The shape, strides and dtype that eager gives the node's result, or one of them."""
        example = self.node.meta["val"]
        buffer = self.symbols.buffer(self.node.name, example if index is None else example[index])
        if buffer is None:
            raise Unsupported
        return buffer.view

    def aten_is_faster(self) -> None:
        """Leaves the node to ATen, if the plan will run where there is one."""
        if self.target.has_aten:
            raise Unsupported

    def uses(self, index: int) -> bool:
        """Whether anything needs that one of the node's results."""
        return any(
            user.target is not operator.getitem or (user.args[1] == index and user.users)
            for user in self.node.users
        )

    def empty(
        self, shape: Sequence[Size], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> View:
        """A new tensor. `order` lists its dimensions from the outermost in memory."""
        return Buffer(self.node.name, dtype, tuple(shape), dense_strides(shape, order)).view

    def full(self, shape: Sequence[Size], value: Operand, dtype: torch.dtype) -> View:
        expr = cast(value, dtype)
        if not isinstance(value, int | float):
            return self.pointwise(expr, dtype, ()).expand(shape)
        recipe = Recipe(torch.full, ((), value), {"dtype": dtype, "device": self.target.device})
        return Buffer(str(value), dtype, (), (), recipe=recipe, fill=value).view.expand(shape)

    def constant(
        self,
        recipe: Recipe,
        shape: Sequence[Size],
        dtype: torch.dtype,
        strides: Sequence[Size] | None = None,
    ) -> View:
        """A tensor that is computed before the first call, and when a frozen input changes."""
        layout = dense_strides(shape) if strides is None else tuple(strides)
        return Buffer(
            self.node.name, dtype, tuple(shape), layout, recipe=recipe, frozen=recipe.is_frozen
        ).view

    def can_fold(self, arguments: object, results: object) -> bool:
        """Whether results that are computed from these arguments may become constants."""
        views, made = leaves(arguments, View), leaves(results, View)
        if not all(x.is_constant for x in views) or not all(
            is_static(*x.shape, *x.strides) for x in made
        ):
            return False
        if any(_is_dequantised(source, result) for source in views for result in made):
            return False
        limit = max(FOLDING_LIMIT, sum(hint(view.span) for view in views))
        return all(hint(view.numel) <= limit for view in made)

    def library(self, call: LibraryCall) -> None:
        """Adds a call of one of the target's hand-written kernels."""
        call.label = getattr(self.node.target, "__name__", "").partition(".")[0]
        self.add(call)

    def store(self, output: View, expr: Expr) -> View:
        """Fills a new tensor, or a part of one that nothing else writes."""
        if 0 not in output.shape:
            self.add(Loop.storing(output, expr))
        return output

    def pointwise(
        self, expr: Expr, dtype: torch.dtype | None = None, shape: Sequence[Size] | None = None
    ) -> View:
        """The expression's values, laid out like its operands, and in their broadcast shape."""
        views = [view for node in expr.walk() for view in node.views]
        shape = _broadcast(views) if shape is None else tuple(shape)
        output = self.empty(shape, dtype or expr.dtype, _leading_order(views, shape))
        if can_evaluate(expr) and self.can_fold(views, output):
            recipe = expression_recipe(expr, output, self.target.device)
            return self.constant(recipe, shape, output.dtype)
        self.formulas[output.buffer] = expr
        return self.store(output, expr)

    def reduce(
        self, op: str, expr: Expr, dims: Collection[int], shape: Sequence[Size] | None = None
    ) -> View:
        """Reduces along `dims`, which keep a size of 1.

        `op` is "add", "mul", "max", "min", "at_least", "and" or "or".
        """
        views = [view for node in expr.walk() for view in node.views]
        shape = _broadcast(views) if shape is None else tuple(shape)
        order = _leading_order(views, shape)
        dims = [dim for dim in order if dim in dims and shape[dim] != 1]
        if not dims:
            return self.pointwise(expr + 0 if op == "add" else expr, shape=shape)
        output = self.empty(
            [1 if dim in dims else n for dim, n in enumerate(shape)], expr.dtype, order
        )
        reduced = tuple(dim in dims for dim in range(len(shape)))
        loop = Loop(shape, reduced, [Statement.of(output, expr, shape, op)]).simplified(order)
        for part in split_reduction(loop, self.target.reductions):
            self.add(part)
        return output

    def copy(self, view: View, strides: Sequence[Size]) -> View:
        """A new tensor with exactly these strides. It is never a constant."""
        output = Buffer(view.buffer.name, view.dtype, view.shape, tuple(strides)).view
        part = output.distinct
        source = View(view.buffer, part.shape, view.strides, view.offset)
        if call := self.target.library_copy(source, part):
            self.add(call)
        else:
            self.store(part, load(source))
        return output

    def with_strides(self, view: View, strides: Sequence[Size]) -> View:
        """The view itself if it has them, or else a copy."""
        if view.has_strides(strides) or 0 in view.shape:
            return View(view.buffer, view.shape, tuple(strides), view.offset)
        if self.can_fold(view, view) and is_static(*strides):
            return self.constant(Recipe(identity, (view,)), view.shape, view.dtype, strides)
        return self.once(("copy", view, tuple(strides)), lambda: self.copy(view, strides))

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """The view without gaps, its dimensions in that order in memory: contiguous by default."""
        return self.with_strides(view, dense_strides(view.shape, order))

    def reshape(self, view: View, shape: Sequence[Size]) -> View:
        reshaped = view.reshape(shape) or self.dense(view).reshape(shape)
        assert reshaped is not None
        return reshaped


def _is_dequantised(source: View, result: View) -> bool:
    """Whether it is a wider form of a frozen matrix of bytes, which is not worth keeping."""
    is_quantized = source.buffer.frozen and source.dtype in BYTES and source.ndim > 1
    return is_quantized and result.dtype.itemsize > 1 and hint(result.numel) >= hint(source.numel)


def _broadcast(views: Sequence[View]) -> Shape:
    rank = max((view.ndim for view in views), default=0)
    columns = zip(*((1,) * (rank - view.ndim) + view.shape for view in views))
    return tuple(max(sizes, key=lambda n: (n != 1, hint(n))) for sizes in columns)


def _leading_order(views: Sequence[View], shape: Shape) -> list[int]:
    """The order in memory of the first operand that is not broadcast. Constants come last."""
    for view in sorted(
        (view for view in views if view.buffer is not POSITIONS), key=lambda view: view.is_constant
    ):
        strides = view.expand(shape).strides
        if all(stride != 0 or n == 1 for n, stride in zip(shape, strides)):
            moving = iter([dim for dim in memory_order(strides) if shape[dim] != 1])
            return [dim if n == 1 else next(moving) for dim, n in enumerate(shape)]
    return list(range(len(shape)))
