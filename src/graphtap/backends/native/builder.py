"""What a lowering has to work with, and the table of lowerings."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node

from . import folding
from .expressions import POSITIONS, Expr, cast, load
from .sizes import Shape, Size, dense_strides, hint, is_static, memory_order
from .stages import in_stages
from .steps import Concatenation, Library, Loop, Stage, Statement, Step
from .symbols import Symbols
from .transposes import transposition
from .values import Buffer, Object, Recipe, Unsupported, View, leaves

Function = TypeVar("Function", bound=Callable[..., Any])

# A constant may have this many elements, or as many as it was made from.
FOLDING_LIMIT = 1 << 20


class Lowering(NamedTuple):
    function: Callable[..., Any]
    free: bool


LOWERINGS: dict[Any, Lowering] = {}


def lowering(*ops: Any, free: bool = False) -> Callable[[Function], Function]:
    """Registers `function(builder, *args, **kwargs)`, which returns views or raises `Unsupported`.

    It sees tensors as views, and numbers as constants, sizes or objects. Of several results, those that nothing uses
    may be None. It is not asked about empty tensors, or about ops on constants, unless it is `free`: adds no step.
    """

    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(ops, Lowering(function, free)))
        return function

    return register


class Builder:
    def __init__(self, symbols: Symbols, value: Callable[[Node], Any]) -> None:
        self.symbols = symbols
        self.value = value  # of any node, lowering it first if need be
        self.values: dict[Node, Any] = {}  # a lowering that covers later nodes as well enters theirs here
        self.constant_nodes: set[Node] = set()  # those that depend on no input but the frozen ones
        self.steps: list[Step | Concatenation] = []
        self.memo: dict[Any, Any] = {}  # for whatever lowerings share, such as a weight that is packed once
        self.node: Node  # the one being lowered

    def meta(self, index: int | None = None) -> View:
        """The shape, strides and dtype that eager gives the node's result, or one of its results."""
        example = self.node.meta["val"]
        buffer = self.symbols.buffer(self.node.name, example if index is None else example[index])
        if buffer is None:
            raise Unsupported
        return buffer.view

    def uses(self, index: int) -> bool:
        """Whether anything needs that one of the node's results."""
        return any(
            user.target is not operator.getitem or (user.args[1] == index and user.users) for user in self.node.users
        )

    def empty(self, shape: Sequence[Size], dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
        """A new tensor, or scratch memory. `order` lists its dimensions from the outermost in memory."""
        return Buffer(self.node.name, dtype, tuple(shape), dense_strides(shape, order)).view

    def full(self, shape: Sequence[Size], value: Any, dtype: torch.dtype) -> View:
        expr = cast(value, dtype)
        if not isinstance(value, int | float):
            return self.pointwise(expr, dtype, ()).expand(shape)
        recipe = Recipe(torch.full, ((), value), {"dtype": dtype, "device": "cpu"})
        return Buffer(str(value), dtype, (), (), recipe=recipe, fill=value).view.expand(shape)

    def fold(
        self,
        function: Callable[..., torch.Tensor],
        *args: Any,
        shape: Sequence[Size],
        dtype: torch.dtype = torch.float32,
        strides: Sequence[Size] | None = None,
        fills: bool = False,
    ) -> View:
        """A constant: `function(*args)`, with tensors for the constant views among them, and `out` if it `fills` that.

        It runs before the first call, and again whenever a frozen input has changed.
        """
        layout = dense_strides(shape) if strides is None else tuple(strides)
        frozen = any(x.buffer.frozen for x in leaves(args) if isinstance(x, View))
        recipe = Recipe(function, args, fills=fills)
        return Buffer(self.node.name, dtype, tuple(shape), layout, recipe=recipe, frozen=frozen).view

    def can_fold(self, arguments: Any, results: Any) -> bool:
        views = [x for x in leaves(arguments) if isinstance(x, View)]
        made = [x for x in leaves(results) if isinstance(x, View)]
        if not all(x.is_constant for x in views) or not all(is_static(*x.shape, *x.strides) for x in made):
            return False
        limit = max(FOLDING_LIMIT, sum(hint(view.span) for view in views))
        return all(hint(view.numel) <= limit for view in made)

    def library(
        self,
        header: str,
        code: str,
        *,
        work: Size,
        flops: Size = 0,
        outputs: Collection[str] = ("out",),
        result: View | None = None,
        can_fail: bool = False,
        stage: Stage | None = None,
        **arguments: View | Size | float | Object,
    ) -> None:
        """Adds a step that runs C++ statements which use kernels/`header`, on each of `threads` threads.

        In `code`, `$name` is an argument: a pointer to a view's first element, an int64_t or a double. It writes the
        views named in `outputs`. If `result` is one of them as a dense float matrix, `$epilogue` is the functor
        (value, row, column, lanes) that must be applied to its elements. `work` is its cost in floating-point
        operations, and `flops` those that its definition needs. A step that `can_fail` sets `bad` on meeting data that
        it leaves to ATen. The .cpp file beside the header, if there is one, is compiled once for all models.
        """
        name = getattr(self.node.target, "__name__", "").partition(".")[0]
        self.steps.append(Library(name, header, code, arguments, tuple(outputs), work, result, can_fail, flops, stage))

    def store(self, output: View, expr: Expr) -> View:
        """Fills a new tensor, or a part of one that nothing else writes."""
        if 0 not in output.shape:
            self.steps.append(Loop.storing(output, expr))
        return output

    def pointwise(self, expr: Expr, dtype: torch.dtype | None = None, shape: Sequence[Size] | None = None) -> View:
        """A tensor of the expression's values, laid out like its operands. Its shape is theirs, broadcast."""
        views = [view for node in expr.walk() for view in node.views]
        shape = _broadcast(views) if shape is None else tuple(shape)
        output = self.empty(shape, dtype or expr.dtype, _leading_order(views, shape))
        if folding.can_evaluate(expr) and self.can_fold(views, output):
            return self.fold(folding.evaluator(expr, views, output), *views, shape=shape, dtype=output.dtype)
        return self.store(output, expr)

    def reduce(self, op: str, expr: Expr, dims: Collection[int], shape: Sequence[Size] | None = None) -> View:
        """The add, mul, max, min, at_least, and or or of the values along `dims`, which keep a size of 1."""
        views = [view for node in expr.walk() for view in node.views]
        shape = _broadcast(views) if shape is None else tuple(shape)
        order = _leading_order(views, shape)
        dims = [dim for dim in order if dim in dims and shape[dim] != 1]
        if not dims:
            return self.pointwise(expr + 0 if op == "add" else expr, shape=shape)
        output = self.empty([1 if dim in dims else n for dim, n in enumerate(shape)], expr.dtype, order)
        reduced = tuple(dim in dims for dim in range(len(shape)))
        self.steps += in_stages(Loop(shape, reduced, [Statement.of(output, expr, shape, op)]).simplified(order))
        return output

    def copy(self, view: View, strides: Sequence[Size]) -> View:
        """A new tensor with exactly these strides. It is never a constant."""
        output = Buffer(view.buffer.name, view.dtype, view.shape, tuple(strides)).view
        target = output.distinct
        source = View(view.buffer, target.shape, view.strides, view.offset)
        if step := transposition(source, target):
            self.steps.append(step)
        else:
            self.store(target, load(source))
        return output

    def with_strides(self, view: View, strides: Sequence[Size]) -> View:
        """The view itself if it has them, or else a copy."""
        if view.has_strides(strides) or 0 in view.shape:
            return View(view.buffer, view.shape, tuple(strides), view.offset)
        if self.can_fold(view, view) and is_static(*strides):
            return self.fold(lambda x: x, view, shape=view.shape, dtype=view.dtype, strides=strides)
        key = ("copy", view, tuple(strides))
        if key not in self.memo:
            self.memo[key] = self.copy(view, strides)
        copy: View = self.memo[key]
        return copy

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """The view without gaps, its dimensions in that order in memory: contiguous by default."""
        return self.with_strides(view, dense_strides(view.shape, order))

    def reshape(self, view: View, shape: Sequence[Size]) -> View:
        reshaped = view.reshape(shape) or self.dense(view).reshape(shape)
        assert reshaped is not None
        return reshaped


def _broadcast(views: Sequence[View]) -> Shape:
    rank = max((view.ndim for view in views), default=0)
    columns = zip(*((1,) * (rank - view.ndim) + view.shape for view in views))
    return tuple(max(sizes, key=lambda n: (n != 1, hint(n))) for sizes in columns)


def _leading_order(views: Sequence[View], shape: Shape) -> list[int]:
    """The order in memory of the first operand that is not broadcast, preferring those that are not constants."""
    for view in sorted((view for view in views if view.buffer is not POSITIONS), key=lambda view: view.is_constant):
        strides = view.expand(shape).strides
        if all(stride != 0 or n == 1 for n, stride in zip(shape, strides)):
            moving = iter([dim for dim in memory_order(strides) if shape[dim] != 1])
            return [dim if n == 1 else next(moving) for dim, n in enumerate(shape)]
    return list(range(len(shape)))
