"""Computes constants, with ATen: whatever depends on no input, or on frozen inputs alone."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .expressions import POSITIONS, Expr, literal
from .memory import ALIGNMENT
from .sizes import hint
from .values import Buffer, Recipe, View, leaves, map_leaves

HUGE_PAGE = 2 << 20

# The operations of an expression that can be folded, which are enough for a norm's scale and shift.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "sqrt": torch.sqrt,
    "fma": lambda a, b, c: a * b + c,
}


def can_evaluate(expr: Expr) -> bool:
    def known(node: Expr) -> bool:
        is_load = node.op == "load" and node.args[0].buffer is not POSITIONS
        return node.op in FUNCTIONS or is_load or literal(node) is not None

    return all(node.dtype.is_floating_point and known(node) for node in expr.walk())


def evaluator(expr: Expr, views: Sequence[View], output: View) -> Callable[..., torch.Tensor]:
    """The expression as a function of a tensor for each view."""

    def function(*tensors: torch.Tensor) -> torch.Tensor:
        def value(node: Expr) -> Any:
            if node.op == "load":
                return tensors[views.index(node.args[0])].to(node.dtype)
            if node.op == "number":
                return torch.tensor(node.args[0], dtype=node.dtype, device="cpu")
            return FUNCTIONS[node.op](*map(value, node.args))

        result: torch.Tensor = value(expr).to(output.dtype).expand(output.shape)
        return result

    return function


def conform(tensor: torch.Tensor, shape: Any, strides: Any) -> torch.Tensor:
    """The tensor with exactly these strides."""
    if all(n == 1 or ours == theirs for n, ours, theirs in zip(shape, tensor.stride(), strides)):
        return tensor.as_strided(shape, strides)
    return _fill(torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device), tensor)


def _fill(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[distinct].copy_(source[distinct])
    return target


def _allocate(buffers: Sequence[Buffer]) -> dict[Buffer | Recipe, torch.Tensor]:
    """Side by side, and if they are large on huge pages, from which weights stream faster."""
    sizes = [hint(x.view.span) * x.dtype.itemsize for x in buffers]
    *starts, total = itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    memory = huge_pages(total) if total >= HUGE_PAGE // 2 else torch.empty(total, dtype=torch.uint8, device="cpu")
    parts = (memory[start : start + size].view(x.dtype) for x, start, size in zip(buffers, starts, sizes))
    return {x: part.as_strided(x.shape, x.strides) for x, part in zip(buffers, parts)}  # type: ignore[arg-type]


def huge_pages(size: int) -> torch.Tensor:
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    return memory[-memory.data_ptr() % HUGE_PAGE :]


def _ingredients(item: Buffer | Recipe) -> list[Buffer | Recipe]:
    if isinstance(item, Buffer):
        return [] if item.recipe is None else _ingredients(item.recipe) if item.recipe.fills else [item.recipe]
    found = (x.buffer if isinstance(x, View) else x for x in leaves((item.args, item.kwargs)))
    return [x for x in found if isinstance(x, Buffer | Recipe)]


class Folding:
    """The order in which to compute some constants."""

    def __init__(self, targets: Sequence[Buffer]) -> None:
        self.targets = targets
        self.order: dict[Buffer | Recipe, list[Buffer | Recipe]] = {}
        pending: list[Buffer | Recipe] = list(reversed(targets))
        while pending:
            ingredients = _ingredients(pending[-1])
            missing = [item for item in ingredients if item not in self.order]
            if missing:
                pending += missing
            else:
                self.order.setdefault(pending.pop(), ingredients)
        self.inputs = sorted(x.input for x in self.order if isinstance(x, Buffer) and x.input is not None)

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """The constants, none of which keeps an input alive."""
        uses = Counter(item for items in self.order.values() for item in items)
        values: dict[Buffer | Recipe, Any] = {}
        with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            results = _allocate(self.targets)
            for item, ingredients in self.order.items():
                out = results.get(item)
                value = self._compute(item, values, inputs, out)
                values[item] = value if out is None or value is out else _fill(out, value)
                uses.subtract(ingredients)
                for spent in {x for x in ingredients if not uses[x]}:
                    del values[spent]
        return tuple(results.values())

    @staticmethod
    def _compute(item: Buffer | Recipe, values: dict[Buffer | Recipe, Any], inputs: Sequence[Any], out: Any) -> Any:
        def argument(x: Any) -> Any:
            if isinstance(x, View):
                base = values[x.buffer]
                return base.as_strided(x.shape, x.strides, base.storage_offset() + x.offset)
            return values[x] if isinstance(x, Recipe) else x

        if isinstance(item, Recipe):
            return item.function(*map_leaves(argument, item.args), **map_leaves(argument, item.kwargs))
        if item.input is not None:
            return inputs[item.input].detach()
        if item.recipe and item.recipe.fills:
            out = torch.empty(item.shape, dtype=item.dtype, device="cpu") if out is None else out  # type: ignore[arg-type]
            return item.recipe.function(*map_leaves(argument, item.recipe.args), out=out)
        tensor = argument(item.recipe)
        if tensor.shape != item.shape or tensor.dtype != item.dtype:
            raise ValueError(f"{item.name} is {tensor.dtype}{list(tensor.shape)}, not {item.dtype}{list(item.shape)}")
        return conform(tensor, item.shape, item.strides)


def evaluate(view: View) -> torch.Tensor:
    """The value of a constant that depends on no input."""
    return Folding([Buffer("", view.dtype, view.shape, view.strides, recipe=Recipe(lambda x: x, (view,)))])()[0]
