"""Python's arithmetic on sizes. torch.onnx's own rounds `//` toward zero, and uses float32."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnxscript import ir, opset18

op: Any = opset18  # its annotations do not allow for the values that tracing passes
FLOAT, DOUBLE, INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64
INT32, UINT8 = ir.DataType.INT32, ir.DataType.UINT8


def _is_float(number: object) -> bool:
    if isinstance(number, ir.Value):
        return number.dtype is not None and number.dtype.is_floating_point()
    return isinstance(number, float)


def _double(number: Any) -> object:
    """torch.onnx wants every float to be a float32.

    So each is a cast of a double, and the next step reads the double.
    """
    if not isinstance(number, ir.Value):
        return op.Constant(value=ir.tensor(np.float64(number)))
    maker = number.producer()
    return maker.meta["double"] if maker and "double" in maker.meta else op.Cast(number, to=DOUBLE)


def _float(double: Any) -> object:
    result: Any = op.Cast(double, to=FLOAT)
    result.producer().meta["double"] = double
    return result


def _integer(number: Any) -> object:
    return (
        op.Cast(number, to=INT64)
        if isinstance(number, ir.Value)
        else op.Constant(value_int=int(number))
    )


def _arithmetic(
    on_integers: Callable[..., object], on_floats: Callable[..., object] | None = None
) -> Callable[..., object]:
    def translate(a: object, b: object) -> object:
        if _is_float(a) or _is_float(b):
            return _float((on_floats or on_integers)(_double(a), _double(b)))
        return on_integers(_integer(a), _integer(b))

    return translate


def _comparison(compare: Callable[..., object]) -> Callable[..., object]:
    def translate(a: object, b: object) -> object:
        convert = _double if _is_float(a) or _is_float(b) else _integer
        return compare(convert(a), convert(b))

    return translate


def _rounding(step: Callable[[object], object]) -> Callable[..., object]:
    return lambda a: op.Cast(step(_double(a)), to=INT64)


def _modulo(a: object, b: object) -> object:
    """Of doubles, with the sign of the divisor."""
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Less(op.Mul(rest, b), _double(0)), op.Add(rest, b), rest)


def _item(tensor: Any) -> object:
    scalar = op.Reshape(tensor, op.Constant(value=ir.tensor(np.zeros(0, np.int64))))
    if tensor.dtype == ir.DataType.BOOL:
        return scalar
    return _float(op.Cast(scalar, to=DOUBLE)) if _is_float(tensor) else op.Cast(scalar, to=INT64)


def _scalar_tensor(
    s: object, dtype: int = FLOAT, layout: str = "", device: str = "", pin_memory: bool = False
) -> object:
    return op.Cast(
        _double(s) if _is_float(s) else _integer(s), to=FLOAT if dtype in (None, -1) else dtype
    )


def _divide(a: object, b: object, rounding_mode: str | None = None) -> object:
    """Of tensors, without taking integers through floats. The formulas have dealt with "floor"."""
    quotient = op.Div(a, b)
    if rounding_mode is None or not _is_float(a):
        return quotient
    return op.Mul(op.Floor(op.Abs(quotient)), op.Sign(quotient))


def _integer_product(a: object, b: object) -> object:
    """Of int8 matrices, moved to uint8. On x86 without VNNI, a signed product may saturate."""
    (a, a_zero), (b, b_zero) = _unsigned(a), _unsigned(b)
    return op.MatMulInteger(a, b, a_zero, b_zero)


def _unsigned(x: Any) -> tuple[object, object]:
    """With the number that now stands for zero."""
    zero = 0 if x.dtype == UINT8 else 128
    if zero:
        shift = op.Constant(value=ir.tensor(np.int32(zero)))
        x = op.Cast(op.Add(op.Cast(x, to=INT32), shift), to=UINT8)
    return x, op.Constant(value=ir.tensor(np.uint8(zero)))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    operator.add: _arithmetic(op.Add),
    operator.sub: _arithmetic(op.Sub),
    operator.mul: _arithmetic(op.Mul),
    operator.pow: _arithmetic(op.Pow),
    operator.mod: _arithmetic(op.Mod, _modulo),
    operator.floordiv: _arithmetic(
        lambda a, b: op.Div(op.Sub(a, op.Mod(a, b)), b),
        lambda a, b: op.Round(op.Div(op.Sub(a, _modulo(a, b)), b)),
    ),
    operator.truediv: lambda a, b: _float(op.Div(_double(a), _double(b))),
    operator.neg: lambda a: _float(op.Neg(_double(a))) if _is_float(a) else op.Neg(a),
    operator.eq: _comparison(op.Equal),
    operator.ne: _comparison(lambda a, b: op.Not(op.Equal(a, b))),
    operator.lt: _comparison(op.Less),
    operator.le: _comparison(op.LessOrEqual),
    operator.gt: _comparison(op.Greater),
    operator.ge: _comparison(op.GreaterOrEqual),
    math.floor: _rounding(op.Floor),
    math.ceil: _rounding(op.Ceil),
    math.trunc: _rounding(op.Identity),
    round: _rounding(op.Round),
    torch.sym_max: _arithmetic(op.Max),
    torch.sym_min: _arithmetic(op.Min),
    torch.sym_float: lambda a: _float(_double(a)),
    torch.sym_sqrt: lambda a: _float(op.Sqrt(_double(a))),
    torch.ops.aten._local_scalar_dense.default: _item,
    torch.ops.aten._int_mm.default: _integer_product,
    torch.ops.aten.div.Tensor_mode: _divide,
    torch.ops.aten.item.default: _item,
    torch.ops.aten.scalar_tensor.default: _scalar_tensor,
}
