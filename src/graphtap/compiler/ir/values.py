"""What operations read and write: buffers, strided views of them, and Python objects."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TypeAlias

import torch

from graphtap.compiler.ir.sizes import (
    Shape,
    Size,
    dense_strides,
    hint,
    is_nonnegative,
    is_static,
    maximum,
    memory_order,
    minimum,
    product,
    quotient,
)
from graphtap.graph.trees import leaves

CHANNELS_LAST = (0, 2, 3, 1)


class Unsupported(Exception):
    """Raised by a lowering to leave its op to ATen."""


@dataclass(eq=False)
class Recipe:
    """How to compute a constant. As arguments, views stand for tensors and recipes for results."""

    function: Callable[..., object]
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)
    # It packs a weight into `out`, and returns that or the start of it. Plans share the result.
    fills: bool = False

    @property
    def is_frozen(self) -> bool:
        """Whether it depends on frozen inputs."""
        arguments = (self.args, self.kwargs)
        reads_frozen = any(view.buffer.frozen for view in leaves(arguments, View))
        return reads_frozen or any(recipe.is_frozen for recipe in leaves(arguments, Recipe))


@dataclass(eq=False)
class Object:
    """A Python object that kernels cannot look into.

    It is a number, or a tensor of another device, of another dtype or of unknown size.
    """

    name: str
    kind: type = object
    input: int | None = None

    def __repr__(self) -> str:
        return self.name


# A number is known now, or computed from sizes, or known only at run time.
Number: TypeAlias = Size | float | Object


@dataclass(eq=False)
class Buffer:
    """Memory on the target's device. Unless it is an input, each element is written once."""

    name: str
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    input: int | None = None
    recipe: Recipe | None = None
    frozen: bool = False  # depends on frozen inputs
    fill: float | None = None  # the value of every element, where that is known
    borrowed: bool = False  # made by ATen as a view of another tensor
    pieces: Pieces | None = None  # what it is the concatenation of, where that is known

    @property
    def view(self) -> View:
        return View(self, self.shape, self.strides)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class View:
    """A tensor. Strides and offset count elements, and need not be those that eager gives it."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def span(self) -> Size:
        """How many elements lie from the first to the last."""
        return (
            0
            if 0 in self.shape
            else sum(((n - 1) * s for n, s in zip(self.shape, self.strides)), start=1)
        )

    @property
    def distinct(self) -> View:
        """Without the repeats that broadcasting makes."""
        return replace(
            self,
            shape=tuple(1 if s == 0 and n != 0 else n for n, s in zip(self.shape, self.strides)),
        )

    @property
    def is_constant(self) -> bool:
        """Whether a recipe can read it."""
        known = self.buffer.frozen or self.buffer.recipe is not None
        return known and is_static(*self.shape, *self.strides, self.offset)

    @property
    def is_dense(self) -> bool:
        return self.has_strides(dense_strides(self.shape, memory_order(self.strides)))

    def same_as(self, other: View) -> bool:
        alike = (self.buffer, self.shape, self.offset) == (other.buffer, other.shape, other.offset)
        return alike and self.has_strides(other.strides)

    def pieces_along(self, dim: int) -> Pieces:
        """Views whose concatenation it is: those that it was made of, or else itself."""
        pieces = self.buffer.pieces
        is_cut_there = pieces and pieces.dim == dim and is_static(self.shape[dim])
        if pieces and is_cut_there and self.same_as(self.buffer.view):
            return pieces
        return Pieces.of(dim, [self])

    def has_strides(self, strides: Sequence[Size]) -> bool:
        return all(
            n == 1 or ours == theirs for n, ours, theirs in zip(self.shape, self.strides, strides)
        )

    def permute(self, order: Sequence[int]) -> View:
        return replace(
            self,
            shape=tuple(self.shape[d] for d in order),
            strides=tuple(self.strides[d] for d in order),
        )

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return View(
            self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[dim]
        )

    def squeeze(self, *dims: int) -> View:
        return self.permute([d for d in range(self.ndim) if d not in dims])

    def unsqueeze(self, dim: int) -> View:
        stride = self.strides[dim] * self.shape[dim] if dim < self.ndim else 1
        shape, strides = self.shape, self.strides
        return replace(
            self,
            shape=(*shape[:dim], 1, *shape[dim:]),
            strides=(*strides[:dim], stride, *strides[dim:]),
        )

    def expand(self, shape: Sequence[Size]) -> View:
        new = len(shape) - self.ndim
        # A symbolic size that is 1 now may or may not stay so.
        triples = zip(self.shape, shape[new:], self.strides)
        kept = (s * minimum(n - 1, 1) if hint(n) == 1 and n != m else s for n, m, s in triples)
        return View(self.buffer, tuple(shape), (0,) * new + tuple(kept), self.offset)

    def reshape(self, shape: Sequence[Size]) -> View | None:
        """The same elements in another shape, or None if that takes a copy."""
        if self.has_strides(dense_strides(self.shape)) or 0 in shape:
            return View(self.buffer, tuple(shape), dense_strides(shape), self.offset)
        runs, strides = self._runs(), []
        left, stride = next(runs, (1, 1))
        for n in reversed(shape):
            if left == 1 and n != 1:
                left, stride = next(runs, (1, 1))
            rest = quotient(left, n)
            if rest is None:
                return None
            strides.append(stride)
            left, stride = rest, stride * n
        return View(self.buffer, tuple(shape), tuple(reversed(strides)), self.offset)

    def _runs(self) -> Iterator[tuple[Size, Size]]:
        """The size and stride of each group of dimensions that behaves as one, last first."""
        size: Size = 1
        stride: Size = 1
        for n, s in zip(reversed(self.shape), reversed(self.strides)):
            if n != 1 and size != 1 and s != size * stride:
                yield size, stride
                size = 1
            size, stride = size * n, s if size == 1 else stride
        yield size, stride

    def __repr__(self) -> str:
        return f"{self.buffer.name}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Pieces:
    """Views that make up a tensor, end to end along one dimension. None of them is empty."""

    dim: int
    views: list[View]
    ends: list[int] | None  # where each one ends, unless a length is symbolic

    @classmethod
    def of(cls, dim: int, views: Sequence[View]) -> Pieces:
        views = [view for view in views if 0 not in view.shape]
        lengths = [view.shape[dim] for view in views]
        ends = list(accumulate(map(hint, lengths))) if is_static(*lengths) else None
        return cls(dim, views, ends)

    def between(self, start: Size, end: Size) -> list[View]:
        """What lies in [start, end) of their concatenation."""
        if start == end:
            return []
        if len(self.views) == 1:
            return [self.views[0].narrow(self.dim, start, end - start)]
        if self.ends is None or not (isinstance(start, int) and isinstance(end, int)):
            return self._clipped(self.views, start, end)
        first, last = bisect_right(self.ends, start), bisect_left(self.ends, end)
        head = self._clipped_at(first, start, end)
        if last <= first:
            return head
        return head + self.views[first + 1 : last] + self._clipped_at(last, start, end)

    def overwritten(self, start: Size, source: View, length: Size) -> Pieces:
        """With `source` in the place of what lies from `start` on. `length` is that of them all."""
        if 0 in source.shape:
            return self
        end = start + source.shape[self.dim]
        views = [*self.between(0, start), source, *self.between(end, length)]
        if self.ends is None or not (isinstance(start, int) and isinstance(end, int)):
            return Pieces.of(self.dim, views)
        before = [*self.ends[: bisect_left(self.ends, start)], start] if start else []
        after = self.ends[bisect_right(self.ends, end) :]
        return Pieces(self.dim, views, [*before, end, *after])

    def _clipped_at(self, index: int, start: int, end: int) -> list[View]:
        offset = self.ends[index - 1] if self.ends and index else 0
        return self._clipped(self.views[index : index + 1], start - offset, end - offset)

    def _clipped(self, views: Sequence[View], start: Size, end: Size) -> list[View]:
        found = []
        for view in views:
            length = view.shape[self.dim]
            first, last = maximum(start, 0), minimum(end, length)
            if last - first == length:
                found.append(view)
            elif not is_nonnegative(first - last):
                found.append(view.narrow(self.dim, first, maximum(last - first, 0)))
            start, end = start - length, end - length
        return found
