"""Matrix products, on kernels/gemm.h unless their weights are narrow."""

from __future__ import annotations

import torch

from graphtap.backends.cpu.ops.narrow import narrow_product
from graphtap.backends.cpu.ops.table import lowers_on_cpu
from graphtap.backends.cpu.ops.widening import narrowed, widener
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.sequences import Multiply, product_of_step
from graphtap.compiler.ir.expressions import cast, computed_as, load
from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import hint
from graphtap.compiler.ir.values import Number, Recipe, Unsupported, View

aten = torch.ops.aten

STRIP = 16  # kStrip in kernels/gemm_tile.h
FEW_COLUMNS = 4  # kDotCols in kernels/gemm_dot.h: a strip would be mostly padding
# ATen is quicker to get through very many tiny products, or very many tiny rows.
MANY_BATCHES, TINY_PRODUCT = 64, 512
MANY_ROWS = 2048


def require_floats(*tensors: object) -> None:
    if not all(isinstance(x, View) and x.dtype is torch.float32 for x in tensors if x is not None):
        raise Unsupported


def pack_strips(weight: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    whole, rest = divmod(weight.shape[-1], STRIP)
    out[..., :whole, :, :] = (
        weight[..., : whole * STRIP].unflatten(-1, (whole, STRIP)).transpose(-2, -3)
    )
    if rest:
        out[..., whole, :, :] = torch.nn.functional.pad(
            weight[..., whole * STRIP :], (0, STRIP - rest)
        )
    return out


def packed(b: Builder, weight: View) -> View:
    """A constant [..., k, n] in strips of columns, [..., strip, k, column], as kernels like it."""
    *groups, depth, columns = weight.shape
    shape = (*groups, (columns + STRIP - 1) // STRIP, depth, STRIP)
    recipe = Recipe(pack_strips, (weight,), fills=True)
    return b.once(("packed", weight), lambda: b.constant(recipe, shape, torch.float32))


def _worth_packing(weight: View) -> bool:
    narrow = weight.strides[1] == 1 and hint(weight.shape[2]) <= FEW_COLUMNS
    return weight.is_constant and weight.shape[0] == 1 and not narrow


def _product(b: Builder, x: View, weight: View) -> View:
    """Of [batches, m, k] and [batches, k, n]. 16-bit floats give float32."""
    (batches, m, k), n = x.shape, weight.shape[2]
    if hint(batches) > MANY_BATCHES and hint(m * n * k) <= TINY_PRODUCT:
        b.aten_is_faster()
    if hint(m) >= MANY_ROWS and max(hint(n), hint(k)) <= FEW_COLUMNS:
        b.aten_is_faster()
    is_by_rows = weight.strides[1] != 1 and not weight.is_constant
    if hint(k) >= MANY_ROWS and max(hint(m), hint(n)) <= FEW_COLUMNS and is_by_rows:
        b.aten_is_faster()
    if x.dtype is weight.dtype and computed_as(x.dtype) is not torch.float32:
        b.aten_is_faster()
        return b.reduce("add", load(x.unsqueeze(3)) * weight.unsqueeze(1), [2]).squeeze(2)
    if weight.strides[0] == 0 and (rows := x.reshape((1, batches * m, k))):
        x, weight = rows, weight.narrow(0, 0, 1)
    product = narrow_product(b, x, weight) or _float_product(b, x, weight)
    return b.reshape(product, (batches, m, n))


def _float_product(b: Builder, x: View, weight: View) -> View:
    x, weight = map(widener(b, x, weight), (x, weight))
    require_floats(x, weight)
    (batches, m, k), n = x.shape, weight.shape[2]
    out = b.empty((batches, m, n), torch.float32)
    pack = _worth_packing(weight)
    (a_batch, a_row, a_k), (b_batch, b_k, b_col) = x.strides, weight.strides
    arguments: Arguments = {"a": x, "b": packed(b, weight) if pack else weight, "out": out}
    arguments |= {"m": m, "n": n, "k": k, "batches": batches}
    arguments |= {"a_batch": a_batch, "a_row": a_row, "a_k": a_k}
    arguments |= {"b_batch": b_batch, "b_k": b_k, "b_col": b_col}
    call = LibraryCall(
        "gemm",
        arguments,
        attributes={"packed": pack},
        # Reading a weight takes about as long as multiplying it by four rows.
        work=2 * batches * (m + 4) * n * k,
        flops=2 * batches * m * n * k,
        result=b.reshape(out, (batches * m, n)),
    )
    b.library(call)
    return out


def bmm(b: Builder, x: View, weight: View) -> View:
    return _product(b, x, weight)


def mm(b: Builder, x: View, weight: View) -> View:
    return product_of_step(b, x, weight, _matrix_product) or _matrix_product(b, x, weight)


def _matrix_product(b: Builder, x: View, weight: View) -> View:
    return _product(b, x.unsqueeze(0), weight.unsqueeze(0)).squeeze(0)


def mv(b: Builder, matrix: View, vector: View) -> View:
    return mm(b, vector.unsqueeze(0), matrix.permute((1, 0))).squeeze(0)


PRODUCTS: dict[object, Multiply] = {aten.mm.default: mm, aten.bmm.default: bmm, aten.mv.default: mv}
ADDED: dict[object, Multiply] = {
    aten.addmm.default: mm,
    aten.baddbmm.default: bmm,
    aten.addmv.default: mv,
}


@lowers_on_cpu(*PRODUCTS)
def plain_product(b: Builder, x: View, weight: View) -> View:
    return narrowed(b, PRODUCTS[b.node.target](b, x, weight), b.meta().dtype)


@lowers_on_cpu(*ADDED)
def add_product(
    b: Builder, bias: View, x: View, weight: View, *, beta: Number = 1, alpha: Number = 1
) -> View:
    if bias.dtype is not x.dtype:
        raise Unsupported
    # With a factor of 0, whether a NaN on that side shows is up to the BLAS for alpha. It never
    # does for beta.
    if not isinstance(alpha, int | float) or not isinstance(beta, int | float) or alpha == 0:
        raise Unsupported
    # The factors are rounded as ATen rounds them.
    dtype = b.meta().dtype
    factor_dtype = dtype if b.node.target is aten.addmv.default else computed_as(dtype)
    product = load(ADDED[b.node.target](b, x, weight))
    total = product if alpha == 1 else product * cast(alpha, factor_dtype)
    if beta != 0:
        total = total + (load(bias) if beta == 1 else load(bias) * cast(beta, factor_dtype))
    return b.pointwise(total, dtype)
