"""What a loop computes for one element: a tree of typed primitives over views and numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from graphtap.compiler.ir.sizes import Polynomial, Size, hint, is_static
from graphtap.compiler.ir.values import Buffer, Number, Object, Unsupported, View

# The dtypes that an element can have. A target may take fewer.
DTYPES = frozenset(
    {torch.float32, torch.float64, torch.bfloat16, torch.float16}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
)
BYTES = (torch.int8, torch.uint8)
# A 16-bit float is held as the float32 that equals it. These ops round a float32 to one.
ROUNDINGS = {torch.bfloat16: "round_bfloat16", torch.float16: "round_float16"}
NUMBER_TYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}

# Element i of this buffer is i, so that a view of it is any linear function of the position.
POSITIONS = Buffer("position", torch.int64, (), ())


class Primitive(NamedTuple):
    """A function of elements. Each target says how to spell it."""

    kinds: str  # what its operands may be: f float32, d float64, i integer, b bool
    cost: int = 1  # in FLOPs, roughly
    compares: bool = False
    by_libm: str = ""  # the kinds for which it is the C library's function, an element at a time


# ATen and the C library have the same names for these.
LIBM_UNARY = "tan asin acos atan sinh cosh asinh acosh atanh exp2 log2 log10 erfc".split()

PRIMITIVES = {
    **dict.fromkeys(("add", "sub", "mul", "neg", "fma", "abs"), Primitive("fdi")),
    "div": Primitive("fd", 6),
    **dict.fromkeys(("and", "or", "xor", "not"), Primitive("ib")),
    **dict.fromkeys(("lt", "le"), Primitive("fdi", compares=True)),
    **dict.fromkeys(("eq", "ne"), Primitive("fdib", compares=True)),
    **dict.fromkeys(("max", "min"), Primitive("fdi", 2)),
    # These give the first operand unless the second is beyond it, as clamp does.
    **dict.fromkeys(("at_least", "at_most"), Primitive("fdi")),
    **dict.fromkeys(("floor_divide", "trunc_divide"), Primitive("i", 100)),
    "sqrt": Primitive("fd", 8),
    "round": Primitive("fd", 4),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh"), Primitive("fd", 20, by_libm="d")),
    **dict.fromkeys(("erf", "sin", "cos"), Primitive("fd", 30, by_libm="d")),
    **dict.fromkeys(
        (*LIBM_UNARY, "pow", "atan2", "hypot", "fmod", "copysign"),
        Primitive("fd", 200, by_libm="fd"),
    ),
}


def computed_as(dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES:
        raise Unsupported
    return torch.float32 if dtype in ROUNDINGS else dtype


def _kind(dtype: torch.dtype) -> str:
    return {torch.float32: "f", torch.float64: "d", torch.bool: "b"}.get(dtype, "i")


def calls_libm(op: str, dtype: torch.dtype) -> bool:
    return op in PRIMITIVES and _kind(dtype) in PRIMITIVES[op].by_libm


def _operator(op: str, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


@dataclass(frozen=True, eq=False, slots=True)
class Expr:
    op: str  # a key of PRIMITIVES, or load, gather, number, cast, where, checked or a rounding
    dtype: torch.dtype
    args: tuple[Expr, ...] = ()
    view: View | None = None  # what a load reads, or a gather's table
    indices: tuple[Index, ...] = ()  # of a gather
    number: float | Polynomial | Object | None = None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise Unsupported  # a rule branches on a number that is known only at run time

    def walk(self, seen: set[Expr] | None = None) -> Iterator[Expr]:
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            for arg in self.args:
                yield from arg.walk(seen)
            yield self

    @property
    def views(self) -> Sequence[View]:
        """Those that this node reads itself."""
        return [self.view, *(index.view for index in self.indices)] if self.view else []

    @property
    def cost(self) -> int:
        return PRIMITIVES[self.op].cost if self.op in PRIMITIVES else int(self.op != "number")

    @property
    def calls_libm(self) -> bool:
        return calls_libm(self.op, self.dtype)

    @property
    def divides_integers(self) -> bool:
        return self.op in ("floor_divide", "trunc_divide")

    @property
    def can_fail(self) -> bool:
        may_divide_by_zero = self.divides_integers and not literal(self.args[1])
        return self.op in ("gather", "checked") or may_divide_by_zero


Operand: TypeAlias = Expr | View | Number


class Index(NamedTuple):
    """Moves a gather by `stride` times each element of `view`, which must be in [lowest, size)."""

    view: View
    stride: Size
    size: Size
    lowest: Size = 0  # -size where negative indices count from the end


def literal(expr: Expr) -> float | None:
    return expr.number if isinstance(expr.number, int | float) else None


def needs_rounding(expr: Expr, dtype: torch.dtype) -> bool:
    """Whether a float32 may lie between two values of that 16-bit dtype."""
    if expr.op in ("load", "gather"):
        return expr.views[0].dtype is not dtype
    if expr.op in ("neg", "abs", "max", "min", "at_least", "at_most", "where"):
        return any(needs_rounding(x, dtype) for x in expr.args if x.dtype is not torch.bool)
    # Every 16-bit float holds small integers.
    return expr.op != ROUNDINGS[dtype] and literal(expr) not in range(-256, 257)


def _fits(value: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(value) < torch.inf
    return dtype is torch.bool or torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def cast(value: Operand, dtype: torch.dtype) -> Expr:
    """The value as an element of that dtype."""
    target = computed_as(dtype)
    if isinstance(value, View) and value.buffer.fill is not None and value.dtype is dtype:
        value = value.buffer.fill
    if isinstance(value, View):
        if value.dtype is dtype:
            return Expr("load", target, view=value)
        value = cast(value, value.dtype)
    if isinstance(value, Expr):
        expr = value if value.dtype is target else Expr("cast", target, (value,))
    elif isinstance(value, int | float) and _fits(value, dtype):
        expr = Expr("number", target, number=value)
    elif isinstance(value, Polynomial) or (
        isinstance(value, Object) and value.kind in NUMBER_TYPES
    ):
        is_float = isinstance(value, Object) and value.kind is float
        is_bool = isinstance(value, Object) and value.kind is bool
        always_fits = is_bool or dtype.is_floating_point or (dtype is torch.int64 and not is_float)
        if not always_fits:
            # Whether it fits, and so whether eager raises, is known only at run time.
            raise Unsupported
        expr = Expr("number", target, number=value)
    else:
        raise Unsupported
    return Expr(ROUNDINGS[dtype], target, (expr,)) if dtype in ROUNDINGS else expr


def load(view: View) -> Expr:
    return cast(view, view.dtype)


def _alike(operands: Sequence[Operand]) -> list[Expr]:
    dtype = computed_as(next(x.dtype for x in operands if isinstance(x, Expr | View)))
    return [cast(x, dtype) for x in operands]


def apply(op: str, *operands: Operand) -> Expr:
    """Numbers take the type of the first operand that has one."""
    args, primitive = _alike(operands), PRIMITIVES[op]
    if _kind(args[0].dtype) not in primitive.kinds:
        raise Unsupported
    return Expr(op, torch.bool if primitive.compares else args[0].dtype, tuple(args))


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    first, second = _alike((a, b))
    return Expr("where", first.dtype, (cast(condition, torch.bool), first, second))


def checked(value: Expr, condition: Expr) -> Expr:
    """The value. Where the condition does not hold, the plan gives up and leaves all to ATen."""
    return Expr("checked", value.dtype, (value, condition))


def position(shape: Sequence[Size], dim: int) -> Expr:
    """Each element's index along one dimension."""
    return load(View(POSITIONS, tuple(shape), tuple(int(d == dim) for d in range(len(shape)))))


def narrow_position(shape: Sequence[Size], dim: int) -> Expr:
    """As an int32 if that certainly holds it, since an int64 halves the lanes of a whole loop."""
    fits = is_static(shape[dim]) and hint(shape[dim]) < 2**31
    return (
        Expr("load", torch.int32, view=position(shape, dim).view) if fits else position(shape, dim)
    )


def gather(table: View, *indices: Index) -> Expr:
    """`table` has the result's shape, and is what the result would be if all indices were zero."""
    if any(index.view.dtype not in (torch.int64, torch.int32) for index in indices):
        raise Unsupported
    return Expr("gather", computed_as(table.dtype), view=table, indices=indices)
