"""The formulas that only Core ML needs.

Some give ops of Core ML's own, to which coremltools converts no ATen op unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from graphtap.export.formulas.indexing import scatter_reduce
from graphtap.export.formulas.pointwise import as_real, promoted
from graphtap.export.formulas.table import by_parts, formula

aten = torch.ops.aten
_formula = partial(formula, only="coreml")
_SQUARE_ABSORBS_ONE = 2.0**12  # from here on, x * x + 1 is x * x in float32
_LONGEST_STABLE_SORT = math.isqrt(2**31 - 1)  # its keys are int32

_LIBRARY = torch.library.Library("graphtap", "FRAGMENT")
_LIBRARY.define("select(Tensor cond, Tensor a, Tensor b) -> Tensor")
_LIBRARY.define("floor_div(Tensor x, Tensor y) -> Tensor")
_LIBRARY.define("mod(Tensor x, Tensor y) -> Tensor")
_LIBRARY.define("scatter(Tensor x, int axis, Tensor indices, Tensor updates, str mode) -> Tensor")
_SELECT, _FLOOR_DIV = torch.ops.graphtap.select.default, torch.ops.graphtap.floor_div.default
_MOD, _SCATTER = torch.ops.graphtap.mod.default, torch.ops.graphtap.scatter.default


def _shape_of(*operands: Tensor) -> Any:
    return torch.broadcast_shapes(*(x.shape for x in operands))


def _broadcast(*operands: Tensor) -> Tensor:
    return operands[-1].new_empty(_shape_of(*operands))


for _op in (_SELECT, _FLOOR_DIV, _MOD):
    torch.library.register_fake(_op, _broadcast, lib=_LIBRARY)
# torch computes ops on constants while it traces.
for _name, _kernel in {
    "select": torch.where,
    "floor_div": torch.floor_divide,
    "mod": torch.remainder,
}.items():
    _LIBRARY.impl(_name, _kernel, "CPU")
torch.library.register_fake(_SCATTER, lambda x, *_: x.new_empty(x.shape), lib=_LIBRARY)


@_formula(aten.where.self)
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Any:
    """coremltools broadcasts the operands itself, and gets dynamic sizes and scalars wrong."""
    a, b = promoted(a, b)
    if not statically_known_true(sym_eq(_shape_of(a, b), _shape_of(condition, a, b))):
        # MIL takes the result's shape from these two alone.
        b = (
            torch.logical_and(b, condition | ~condition)
            if b.dtype is torch.bool
            else b * torch.ones_like(condition, dtype=b.dtype)
        )
    return _SELECT(condition, a, b)


@_formula(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: object, b: object, *, rounding_mode: str | None) -> Any:
    """coremltools takes integers through float32."""
    a, b = promoted(a, b)
    if rounding_mode is None:
        return a / b
    if a.is_floating_point():
        return torch.floor_divide(a, b) if rounding_mode == "floor" else (a / b).trunc()
    quotient = _FLOOR_DIV(a.abs(), b.abs()) * a.sign() * b.sign()
    if rounding_mode == "trunc":
        return quotient
    was_rounded_up = (quotient * b != a) & (a.sign() != b.sign())
    return quotient - was_rounded_up.to(a.dtype)


@_formula(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(a: object, b: object) -> Tensor:
    """On magnitudes, since MIL does not say which sign its remainder has."""
    a, b = promoted(a, b)
    rest = _MOD(a.abs(), b.abs())
    return torch.where(a < 0, -rest, rest)


@_formula(aten.scalar_tensor.default)
def _scalar_tensor(number: object, *, dtype: torch.dtype | None = None, **options: object) -> Any:
    """coremltools leaves a size an integer, whatever the type that is asked for."""
    dtype = dtype or torch.get_default_dtype()
    if not (isinstance(number, torch.SymInt) and dtype.is_floating_point):
        return NotImplemented
    return torch.scalar_tensor(number, dtype=torch.int32, **options).to(dtype)  # type: ignore[arg-type]


@_formula(aten.full_like.default)
def _full_like(x: Tensor, value: float, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """coremltools goes by the type of the value, or of `x`."""
    dtype = dtype or x.dtype
    if type(value) not in (bool, int, float):
        return NotImplemented
    value = (
        float(value)
        if dtype.is_floating_point
        else bool(value)
        if dtype is torch.bool
        else int(value)
    )
    return torch.full_like(x.to(dtype), value, **options)


@_formula(aten.trunc.default, aten.fix.default)
def _trunc(x: Tensor) -> Tensor:
    """coremltools goes through int32."""
    return torch.where(x < 0, x.ceil(), x.floor()) if x.is_floating_point() else x.clone()


@_formula(aten.div.Tensor, aten.true_divide.Tensor)
def _true_divide(a: object, b: object) -> Tensor:
    return torch.div(*map(as_real, promoted(a, b)))


@_formula(aten.log.default)
def _log(x: Tensor) -> Tensor:
    """Core ML's own adds the least float, so it never gives -inf."""
    return torch.where(x == 0, -math.inf, as_real(x).log())


_formula(aten.log2.default)(lambda x: x.log() / math.log(2))
_formula(aten.log10.default)(lambda x: x.log() / math.log(10))


_formula(aten.exp2.default)(lambda x: torch.pow(*promoted(2.0, as_real(x))))
_formula(aten.round.decimals)(lambda x, *, decimals: (x * 10.0**decimals).round() / 10.0**decimals)


@_formula(aten.hardtanh.default)
def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Any:
    """Between equal bounds coremltools makes a constant, even of a NaN."""
    return NotImplemented if low < high else x.clamp(min=low).clamp(max=high)


@_formula(aten.rms_norm.default)
def _rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """coremltools divides by the largest element before adding `eps`, so zeros give NaN."""
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    result = x / ((x * x).mean(list(range(-len(shape), 0)), True) + eps).sqrt()
    return result if weight is None else result * weight


def _upsample_nearest(x: Tensor, size: Sequence[int] | None, factors: Any) -> Any:
    """Core ML's own agrees with torch only if it repeats each element equally often."""
    if factors and all(float(factor).is_integer() for factor in factors):
        return NotImplemented
    for i, old in enumerate(x.shape[2:]):
        new = size[i] if size else torch.sym_int(old * factors[i])
        sizes = [torch.scalar_tensor(each, device=x.device) for each in (old, new)]
        step = sizes[0] / sizes[1] if size else 1 / factors[i]
        places = (torch.arange(new, device=x.device).float() * step).floor()
        x = x.index_select(i + 2, torch.minimum(places, sizes[0] - 1).long())
    return x


_formula(*(getattr(aten, f"upsample_nearest{rank}d").vec for rank in (1, 2, 3)))(_upsample_nearest)


@_formula(aten.asinh.default)
def _asinh(x: Tensor) -> Tensor:
    size = as_real(x).abs()
    near = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return torch.where(size > _SQUARE_ABSORBS_ONE, size.log() + math.log(2), near).copysign(x)


@_formula(aten.acosh.default)
def _acosh(x: Tensor) -> Tensor:
    x = as_real(x)
    near = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > _SQUARE_ABSORBS_ONE, x.log() + math.log(2), near)


@_formula(aten.unfold.default, aten.unfold_copy.default)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Any:
    if not x.dim():
        return x.reshape(1)[:size]
    dim, count = dim % x.dim(), (x.shape[dim] - size) // step + 1
    places = torch.arange(count, device=x.device)[:, None] * step + torch.arange(
        size, device=x.device
    )
    return x.index_select(dim, places.flatten()).unflatten(dim, (count, size)).movedim(dim + 1, -1)


@_formula(aten.scatter_reduce.two)
def _scatter_reduce(*args: Any, include_self: bool = True) -> Any:
    return scatter_reduce(_scatter, *args, include_self=include_self)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Any:
    return _SCATTER(
        x, dim, index, source, {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}[reduce]
    )


@_formula(aten.sort.stable)
def _stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Core ML's sort may swap equal elements.

    A second one, by run of equals and then by place, puts them back.
    """
    values, indices = aten.sort.default(x, dim, descending)
    if not stable or not x.dim():
        return values, indices
    length = x.shape[dim]
    torch._check(
        length <= _LONGEST_STABLE_SORT, lambda: "the sort is too long to be made stable in Core ML"
    )
    places = torch.arange(length, device=x.device)
    previous = values.index_select(dim, (places - 1).clamp(min=0))
    starts_run = (values != previous) & ((values == values) | (previous == previous))
    order = aten.sort.default(starts_run.long().cumsum(dim) * length + indices, dim)[1]
    return values, indices.gather(dim, order)


@_formula(aten.reciprocal.default)
def _reciprocal(x: Tensor) -> Tensor:
    """Core ML's own adds 1e-4 to the divisor, and its rsqrt 1e-12."""
    return torch.div(*promoted(1.0, as_real(x)))


_formula(aten.rsqrt.default)(lambda x: _reciprocal(as_real(x).sqrt()))


@_formula(aten.gelu.default)
def _gelu(x: Tensor, *, approximate: str = "none") -> Any:
    """coremltools overlooks `approximate`."""
    if approximate == "none":
        return NotImplemented
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _logical(op: Any, *operands: object) -> Any:
    are_flags = all(isinstance(x, Tensor) and x.dtype is torch.bool for x in operands)
    return op(*operands) if are_flags else NotImplemented


by_parts(aten.__and__.Tensor, aten.__or__.Tensor, aten.__xor__.Tensor, only="coreml")
_formula(aten.bitwise_or.Tensor)(partial(_logical, torch.logical_or))
_formula(aten.bitwise_xor.Tensor)(partial(_logical, torch.logical_xor))


def _with_alpha(op: Any, a: Tensor, b: Tensor | float, *, alpha: float = 1) -> Any:
    """coremltools overlooks `alpha`."""
    return NotImplemented if type(alpha) is int and alpha == 1 else op(a, b * alpha)


_formula(aten.add.Tensor)(partial(_with_alpha, torch.add))
_formula(aten.sub.Tensor)(partial(_with_alpha, torch.sub))
_formula(aten.rsub.Tensor)(lambda a, b, *, alpha=1: torch.sub(b, a, alpha=alpha))


@_formula(aten.index_add.default)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Any:
    if not x.dim():
        return NotImplemented
    spread = index.reshape([-1] + [1] * (x.dim() - 1 - dim % x.dim())).expand(source.shape)
    return _scatter(x, dim, spread, source * alpha, "sum")
