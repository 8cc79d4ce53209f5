"""Elementwise ops.

The converters' own overflow, lose small values, or mistake a sign, an infinity or a NaN.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from graphtap.export.formulas.table import by_parts, formula

aten = torch.ops.aten

by_parts(
    aten.log_sigmoid.default,
    aten.softplus.default,
    aten.logit.default,
    aten.lerp.Tensor,
    aten.lerp.Scalar,
)
by_parts(aten.elu.default, aten.celu.default, aten.selu.default, aten.mish.default)
by_parts(aten.binary_cross_entropy_with_logits.default, aten.cross_entropy_loss.default)


def as_real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def promoted(a: Any, b: Any) -> list[Tensor]:
    """Two operands as tensors of the type that they have together."""
    dtype, device = torch.result_type(a, b), (a if isinstance(a, Tensor) else b).device
    return [
        x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype, device=device)
        for x in (a, b)
    ]


# Exponentials and logarithms


@formula(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    """The ratio makes up for what rounding did to 1 + x."""
    x = as_real(x)
    rounded = (1 + x) - 1
    return torch.where(
        rounded == 0, x, torch.log(1 + x) * torch.where(rounded == x, 1, x / rounded)
    )


@formula(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    x = as_real(x)
    tanh = torch.tanh(x / 2)
    return torch.where(x.abs() < 0.5, 2 * tanh / (1 - tanh), x.exp() - 1)


@formula(aten.sigmoid.default, only="onnx")
def _sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's own is 0 from -18 down."""
    return 1 / (1 + torch.exp(-as_real(x)))


# The Chebyshev fit in Numerical Recipes, whose relative error is below 1.2e-7 everywhere. Highest
# power first.
_ERFC = (
    0.17087277,
    -0.82215223,
    1.48851587,
    -1.13520398,
    0.27886807,
    -0.18628806,
    0.09678418,
    0.37409196,
    1.00002368,
    -1.26551223,
)


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(|x|)."""
    t = 1 / (1 + x.abs() / 2)
    polynomial = torch.zeros_like(t)
    for coefficient in _ERFC:
        polynomial = polynomial * t + coefficient
    return t * polynomial.exp()


@formula(aten.erfc.default)
def _erfc(x: Tensor) -> Tensor:
    """1 - erf(x) is 0 from 4 up."""
    x = as_real(x)
    tail = _scaled_tail(x) * torch.exp(-x * x)
    return torch.where(x < 0, 2 - tail, tail)


@formula(aten.special_erfcx.default)
def _erfcx(x: Tensor) -> Tensor:
    x = as_real(x)
    tail = _scaled_tail(x)
    return torch.where(x < 0, 2 * torch.exp(x * x) - tail, tail)


@formula(aten.log_sigmoid_forward.default)
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    small = torch.exp(-x.abs())
    return x.clamp(max=0) - small.log1p(), small


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """Equal infinities are no distance apart."""
    return torch.where(a == b, 0, (a - b).abs())


@formula(aten.logaddexp.default)
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + torch.exp(-_gap(a, b)).log1p()


@formula(aten.logaddexp2.default)
def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + torch.exp(-_gap(a, b) * math.log(2)).log1p() / math.log(2)


@formula(aten.hypot.default)
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    long, short = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    length = long * (1 + torch.where(long == 0, 0, short / long) ** 2).sqrt()
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


# Division


@formula(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(a: object, b: object) -> Tensor:
    a, b = promoted(a, b)
    rest = torch.fmod(a, b)
    return torch.where(_signs_differ(rest, b), rest + b, rest)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


@formula(aten.fmod.Tensor, aten.fmod.Scalar, only="onnx")
def _fmod(a: object, b: object) -> Tensor:
    a, b = promoted(a, b)
    return (
        NotImplemented if a.is_floating_point() else a - torch.div(a, b, rounding_mode="trunc") * b
    )


@formula(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_divide(a: object, b: object) -> Tensor:
    """Not the floor of the rounded quotient: 1.0 // 0.1 is 9."""
    a, b = promoted(a, b)
    rest = torch.fmod(a, b)
    step_down = _signs_differ(rest, b).to(a.dtype)
    if not a.is_floating_point():
        return torch.div(a, b, rounding_mode="trunc") - step_down
    quotient = (a - rest) / b - step_down
    floor = quotient.floor()
    return torch.where(b == 0, a / b, torch.where(quotient - floor > 0.5, floor + 1, floor))


@formula(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: object, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return a / b
    return _floor_divide(a, b) if rounding_mode == "floor" else NotImplemented


# Under their other names, torch.onnx does not bring the operands to one type.
by_parts(aten.divide.Tensor, aten.divide.Tensor_mode, aten.multiply.Tensor, aten.subtract.Tensor)


@formula(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(base: Any, exponent: Any) -> Any:
    """Of integers, by squaring. The runtimes go through floats."""
    if torch.result_type(base, exponent).is_floating_point:
        return NotImplemented
    # Any more would overflow.
    bits = exponent.bit_length() if type(exponent) is int and exponent >= 0 else 6
    base, exponent = promoted(base, exponent)
    result, square, rest = torch.ones_like(base * exponent), base, exponent.abs()
    for _ in range(bits):
        half = torch.div(rest, 2, rounding_mode="trunc")
        result, square, rest = (
            torch.where(rest != half * 2, result * square, result),
            square * square,
            half,
        )
    is_zero = ((exponent < 0) & (base.abs() != 1)) | ((base == 0) & (exponent != 0))
    return torch.where(is_zero, 0, result)


# Signs and bounds


@formula(aten.sign.default, aten.sgn.default)
def _sign(x: Tensor) -> Any:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@formula(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0) if x.is_floating_point() else x < 0


@formula(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(x: Tensor, sign: object) -> Tensor:
    x, sign = map(as_real, promoted(x, sign))
    return torch.where(sign.signbit(), -x.abs(), x.abs())


formula(aten.fmax.default)(lambda a, b: torch.where((a > b) | (b != b), a, b))
formula(aten.fmin.default)(lambda a, b: torch.where((a < b) | (b != b), a, b))


@formula(aten.heaviside.default)
def _heaviside(x: Tensor, values: Tensor) -> Tensor:
    return torch.where(x == 0, values, (x > 0).to(x.dtype))


@formula(aten.atan2.default)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = map(as_real, promoted(y, x))
    slope = torch.where(y == 0, 0, torch.where(y.abs() == x.abs(), 1, (y / x).abs()))
    angle = torch.where(x.signbit(), math.pi - slope.atan(), slope.atan())
    return torch.where(x != x, x, torch.where(y.signbit(), -angle, angle))


@formula(aten.angle.default)
def _angle(x: Tensor) -> object:
    if x.is_complex():
        return NotImplemented
    x = as_real(x)
    return torch.where(x != x, x, (x < 0).to(x.dtype) * math.pi)


@formula(aten.clamp.default)
def _clamp(x: Tensor, min: object = None, max: object = None) -> Any:
    """For a bound that is left out, the converters take the largest finite number.

    Core ML has it only for floats.
    """
    if x.is_floating_point() and min is not None and max is not None:
        return NotImplemented
    return _clamp_by_tensors(x, min, max)


@formula(aten.clamp.Tensor)
def _clamp_by_tensors(x: Tensor, min: object = None, max: object = None) -> Tensor:
    x = x if min is None else torch.maximum(*promoted(x, min))
    return x if max is None else torch.minimum(*promoted(x, max))


formula(aten.clamp_min.default, aten.clamp_min.Tensor)(lambda x, min: x.clamp(min=min))
formula(aten.clamp_max.default, aten.clamp_max.Tensor)(lambda x, max: x.clamp(max=max))
by_parts(aten.clip.default, aten.clip.Tensor)


# Fills and random numbers


@formula(aten.fill.Scalar)
def _fill(x: Tensor, value: Any) -> Tensor:
    return torch.full_like(
        x, float(value) if x.is_floating_point() and type(value) in (int, bool) else value
    )


@formula(aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(x: Tensor, p: Any, **_: object) -> Any:
    return (torch.rand_like(x, dtype=torch.float32) < p).to(x.dtype)


formula(aten.zero.default)(lambda x: _fill(x, 0))
formula(aten.bernoulli.default)(lambda x, **_: _bernoulli(x, x))
formula(aten.uniform.default)(lambda x, low=0, high=1, **_: torch.rand_like(x) * (high - low) + low)
formula(aten.normal_functional.default)(
    lambda x, mean=0, std=1, **_: torch.randn_like(x) * std + mean
)
formula(aten.exponential.default)(lambda x, rate=1, **_: torch.log(1 - torch.rand_like(x)) / -rate)
