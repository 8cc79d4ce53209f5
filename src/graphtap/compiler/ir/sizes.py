"""Sizes that are known only at run time: polynomials over the inputs' sizes.

Equal polynomials are equal at every call; unequal ones may still coincide. There is no `<`: a
choice that affects only speed asks for `hint`, the value at the example inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True, order=True)
class Atom:
    """A symbol, or an operation that a polynomial cannot express. Its text identifies it."""

    text: str
    hint: int = field(compare=False)
    nonnegative: bool = field(compare=False)
    op: str = field(compare=False, default="symbol")
    args: tuple[Size, ...] = field(compare=False, default=())


Terms: TypeAlias = dict[tuple[Atom, ...], int]


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[tuple[Atom, ...], int], ...]  # highest degree first

    def __add__(self, other: Size) -> Size:
        terms = dict(self.terms)
        for atoms, factor in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return _size(terms)

    def __mul__(self, other: Size) -> Size:
        terms: Terms = {}
        for theirs, their_factor in _terms(other).items():
            for ours, factor in self.terms:
                atoms = tuple(sorted(ours + theirs))
                terms[atoms] = terms.get(atoms, 0) + factor * their_factor
        return _size(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        products = []
        for atoms, factor in self.terms:
            factors = [atom.text for atom in atoms]
            if factor != 1 or not atoms:
                factors.insert(0, str(factor))
            products.append("*".join(factors))
        return "+".join(products).replace("+-", "-")


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> Terms:
    return dict(size.terms) if isinstance(size, Polynomial) else {(): size}


def _size(terms: Terms) -> Size:
    kept = sorted(
        ((len(atoms), atoms, factor) for atoms, factor in terms.items() if factor), reverse=True
    )
    if not kept or not kept[0][0]:
        return terms.get((), 0)
    return Polynomial(tuple((atoms, factor) for _, atoms, factor in kept))


def _apply(op: str, a: Size, b: Size, value: int, nonnegative: bool) -> Size:
    return _size({(Atom(f"{op}({a}, {b})", value, nonnegative, op, (a, b)),): 1})


def _floor_divide(a: Size, b: Size) -> Size:
    exact = quotient(a, b)
    if exact is not None:
        return exact
    if (
        isinstance(b, int)
        and b > 0
        and (whole := _size({x: n // b for x, n in _terms(a).items() if x and n % b == 0}))
    ):
        return whole + (a - whole * b) // b
    return _apply("div", a, b, hint(a) // (hint(b) or 1), is_nonnegative(a) and is_nonnegative(b))


def symbol(name: str, example: int, *, nonnegative: bool) -> Size:
    return _size({(Atom(name, example, nonnegative),): 1})


def hint(size: Size) -> int:
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(atom.hint for atom in atoms) for atoms, factor in size.terms)


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_nonnegative(size: Size) -> bool:
    """Whether that is certain."""
    if isinstance(size, int):
        return size >= 0
    return all(
        factor >= 0 and all(atom.nonnegative for atom in atoms)
        for atoms, factor in _terms(size).items()
    )


def quotient(a: Size, b: Size) -> Size | None:
    """a / b, if b certainly divides a."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    divisor, divisor_factor = next(iter(_terms(b).items()))
    result: Size = 0
    while a != 0:
        atoms, factor = next(iter(_terms(a).items()))
        rest = list(atoms)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if not divisor_factor or factor % divisor_factor:
            return None
        term = _size({tuple(rest): factor // divisor_factor})
        result, a = result + term, a - term * b
    return result


def maximum(a: Size, b: Size) -> Size:
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    return _apply("max", a, b, max(hint(a), hint(b)), is_nonnegative(a) or is_nonnegative(b))


def minimum(a: Size, b: Size) -> Size:
    return a + b - maximum(a, b)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """The strides of a tensor without gaps. `order` lists its dimensions, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * (shape[dim] or 1)
    return tuple(strides)


def memory_order(strides: Sequence[Size]) -> list[int]:
    """The dimensions, outermost first."""
    return sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))
