"""Elementwise ops that need the C library, and products of all elements."""

from __future__ import annotations

import functools

import torch

from graphtap.backends.cpu.standalone.table import lowers_without_aten
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.pointwise import Rule, floor, lower_rule, op_named, truncated
from graphtap.compiler.frontend.ops.reductions import axes, finished
from graphtap.compiler.ir.expressions import (
    LIBM_UNARY,
    Expr,
    apply,
    cast,
    computed_as,
    literal,
    load,
    where,
)
from graphtap.compiler.ir.operations import Argument
from graphtap.compiler.ir.values import Unsupported, View

aten = torch.ops.aten


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.is_floating_point:
        return apply("pow", base, exponent)
    times = literal(exponent)
    if times is None or times not in range(64):
        raise Unsupported
    return functools.reduce(lambda total, _: total * base, range(int(times)), cast(1, base.dtype))


def _fmod(a: Expr, b: Expr) -> Expr:
    return apply("fmod", a, b) if a.dtype.is_floating_point else a - apply("trunc_divide", a, b) * b


def _has_other_sign(rest: Expr, divisor: Expr) -> Expr:
    return rest.ne(0) & (divisor < 0).ne(rest < 0)


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    return where(_has_other_sign(rest, b), rest + b, rest)


def _divide(dtype: torch.dtype, a: Expr, b: Expr, rounding_mode: str | None = "floor") -> Expr:
    """Of floats, with each step rounded to `dtype`.

    As in Python, the floor is that of the exact quotient, not of the rounded one.
    """
    if rounding_mode != "floor":
        return truncated(cast(a / b, dtype)) if rounding_mode else a / b
    rest = apply("fmod", a, b)
    quotient = cast(cast(a - rest, dtype) / b, dtype)
    quotient = where(_has_other_sign(rest, b), cast(quotient - 1, dtype), quotient)
    whole = floor(quotient)
    nearest = where(quotient - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), a / b, where(quotient.eq(0), apply("copysign", quotient, a / b), nearest))


RULES = {
    **{name: Rule(functools.partial(apply, name), 1) for name in LIBM_UNARY},
    **{name: Rule(functools.partial(apply, name), 2) for name in ("atan2", "hypot")},
    "copysign.Tensor copysign.Scalar": Rule(functools.partial(apply, "copysign"), 2),
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": Rule(_power, 2),
    "fmod.Tensor fmod.Scalar": Rule(_fmod, 2),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": Rule(_remainder, 2),
    "signbit": Rule(lambda x: apply("copysign", cast(1, x.dtype), x) < 0, 1, "promoted"),
}
for _names, _rule in RULES.items():
    lowers_without_aten(*map(op_named, _names.split()))(functools.partial(lower_rule, _rule))


@lowers_without_aten(aten.floor_divide.default, aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(b: Builder, x: Argument, divisor: Argument, **options: str | None) -> View:
    """Eager divides a 16-bit float by a single number in float32, and by a tensor in 16 bits."""
    is_number = not isinstance(divisor, View) or divisor.numel == 1
    dtype = computed_as(b.meta().dtype) if is_number else b.meta().dtype
    rule = Rule(functools.partial(_divide, dtype), 2, exact_numbers=True)
    return lower_rule(rule, b, x, divisor, **options)


@lowers_without_aten(aten.floor.default, aten.ceil.default, aten.trunc.default, aten.round.default)
def round_integers(b: Builder, x: View) -> View:
    return x


@lowers_without_aten(aten.prod.default, aten.prod.dim_int)
def prod(b: Builder, x: View, dim: int | None = None, keepdim: bool = False, **_: object) -> View:
    dims, result = axes(x, dim), b.meta()
    return finished(b, load(b.reduce("mul", cast(x, result.dtype), dims, x.shape)), x, dims, result)
