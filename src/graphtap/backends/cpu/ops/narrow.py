"""Matrix products and convolutions whose weights stay 16-bit floats or small integers."""

from __future__ import annotations

import math

import torch

from graphtap.backends.cpu import toolchain
from graphtap.backends.cpu.ops.panels import packed_panels, padded_depth
from graphtap.backends.cpu.ops.table import lowers_on_cpu
from graphtap.backends.cpu.ops.widening import has_matrix_unit, widened
from graphtap.backends.cpu.ops.windows import Window, adjacent_channels, as_matrix, new_image
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.quantized import Quantized, find_quantized
from graphtap.compiler.ir.expressions import BYTES, ROUNDINGS, load
from graphtap.compiler.ir.operations import Argument, Arguments, LibraryCall
from graphtap.compiler.ir.sizes import hint, product
from graphtap.compiler.ir.values import CHANNELS_LAST, Unsupported, View

aten = torch.ops.aten

SMALLEST_GROUP, LARGEST_GROUP = 8, 128  # in the kernels
FEW_COLUMNS = 4  # a panel would be mostly padding
# A product of no more rows than this waits for memory, however fast the processor multiplies.
FEW_ROWS = 8
SMALL_PRODUCT = 1 << 21  # multiplications that take less time than starting ATen's kernel


def narrow_product(b: Builder, x: View, weight: View) -> View | None:
    """Of [batches, m, k] and [batches, k, n], in float32. None if it is best done in float32."""
    columns = weight.permute((0, 2, 1))
    if x.dtype not in (torch.float32, *ROUNDINGS) or weight.dtype is not x.dtype:
        raise Unsupported
    quantized = _as_quantized(b, columns)
    # The portable kernels multiply floats faster than bytes.
    if quantized and quantized.scales and toolchain.instruction_set() != "portable":
        rows = _as_quantized(b, x)
        if rows and rows.scales and rows.scales.shape[1] == 1:
            return _multiply(b, "gemm_integer", rows, quantized, torch.float32)
    if not quantized and (x.dtype is torch.float32 or hint(weight.shape[2]) <= FEW_COLUMNS):
        return None
    if x.dtype in ROUNDINGS:
        _require_faster(b, x, weight)
    return _multiply(b, "gemm_narrow", Quantized(x), quantized or Quantized(columns), torch.float32)


@lowers_on_cpu(aten._int_mm.default)
def integer_product(b: Builder, x: View, weight: View) -> View:
    if x.dtype not in BYTES or weight.dtype is not torch.int8:
        raise Unsupported
    x, weight = x.unsqueeze(0), weight.unsqueeze(0)
    _require_faster(b, x, weight)
    rows, columns = Quantized(x), Quantized(weight.permute((0, 2, 1)))
    return _multiply(b, "gemm_integer", rows, columns, torch.int32).squeeze(0)


@lowers_on_cpu(aten._weight_int8pack_mm.default)
def scaled_product(b: Builder, x: View, weight: View, scales: View) -> View:
    if weight.dtype is not torch.int8 or not x.is_dense or not weight.is_dense:
        raise Unsupported
    rows, columns = Quantized(x.unsqueeze(0)), Quantized(weight.unsqueeze(0))
    product = _multiply(b, "gemm_narrow", rows, columns, torch.float32).squeeze(0)
    return b.pointwise(load(product) * scales, x.dtype)


def narrow_convolution(b: Builder, image: View, weight: View, window: Window) -> View:
    """Of 16-bit floats, with one group. The result is in float32."""
    image = adjacent_channels(b, image)
    (batch, channels, height, width), filters = image.shape, weight.shape[0]
    out = new_image(b, (batch, filters, window.y.outputs, window.x.outputs))
    columns = b.reshape(weight.permute(CHANNELS_LAST), (1, filters, product(weight.shape[1:])))
    rows = _factor(b, "x", Quantized(image))
    rows |= {"channels": channels, "height": height, "width": width}
    rows |= {"image_stride": image.strides[0], "row_stride": image.strides[2]}
    rows |= {"pixel_stride": image.strides[3], "down": tuple(window.y), "across": tuple(window.x)}
    pixels = as_matrix(b, out).unsqueeze(0)
    _call(b, "conv_narrow", rows, Quantized(columns), pixels, can_fail=True)
    return out


def _require_faster(b: Builder, x: View, weight: View) -> None:
    """A large product is ATen's if that has a matrix unit, or if we would transpose the rows."""
    is_large = hint(x.numel * weight.shape[2]) > SMALL_PRODUCT and hint(x.shape[1]) > FEW_ROWS
    if is_large and (has_matrix_unit() or x.strides[2] != 1):
        b.aten_is_faster()


def _as_quantized(b: Builder, lines: View) -> Quantized | None:
    """What the kernels can take of [1, lines, depth]. Its values keep the batch dimension."""
    found = find_quantized(b, lines.squeeze(0)) if lines.shape[0] == 1 else None
    if found is None or (found.zeros and not found.scales):
        return None
    found = found._replace(values=found.values.unsqueeze(0))
    return found if not found.scales or _group(found) >= SMALLEST_GROUP else None


def _group(matrix: Quantized) -> int:
    """The kernel's groups are a power of two long, so the matrix's may have to be cut up."""
    if not matrix.scales:
        return 0
    depth, groups = hint(matrix.values.shape[2]), hint(matrix.scales.shape[1])
    return math.gcd(padded_depth(depth, 32) if groups == 1 else depth // groups, LARGEST_GROUP)


def _repeated(numbers: View | None, depth: int, group: int) -> View | None:
    """[lines, groups, repeats], for the kernel's shorter groups."""
    if numbers is None:
        return None
    repeats = padded_depth(depth, group) // group // hint(numbers.shape[1])
    return numbers.unsqueeze(2).expand((*numbers.shape, repeats))


def _float_matrix(b: Builder, numbers: View | None) -> tuple[Argument, ...]:
    """The fields of a gt::Matrix, which are all zero if none is given."""
    if numbers is None:
        return ()
    if numbers.dtype is not torch.float32:
        numbers = widened(b, numbers)
    matrix = b.reshape(numbers, (numbers.shape[0], math.prod(map(hint, numbers.shape[1:]))))
    return (matrix, *matrix.strides)


def _factor(b: Builder, name: str, matrix: Quantized) -> Arguments:
    """The fields of a gt::Factor."""
    return {
        name: matrix.values,
        **{f"{name}_{field}": n for field, n in zip(("batch", "line", "k"), matrix.values.strides)},
        f"{name}_scales": _float_matrix(b, matrix.scales),
        f"{name}_zeros": _float_matrix(b, matrix.zeros),
    }


def _weights(b: Builder, weight: Quantized) -> tuple[Arguments, bool]:
    """The arguments for [batches, n, k], and whether that is packed."""
    values, group = weight.values, _group(weight)
    scales, zeros = (_repeated(numbers, hint(values.shape[2]), group) for numbers in weight[1:])
    is_packed = values.shape[0] == 1 and all(part.is_constant for part in weight if part)
    if is_packed:
        panels = packed_panels(b, values.squeeze(0), scales, zeros, group)
        weight = Quantized(panels.unsqueeze(0).unsqueeze(0))
    else:
        weight = Quantized(values if 1 in values.strides[1:] else b.dense(values), scales, zeros)
    return _factor(b, "w", weight) | {"group": group}, is_packed


def _multiply(b: Builder, op: str, x: Quantized, weight: Quantized, dtype: torch.dtype) -> View:
    """The values are [batches, m, k] and [batches, n, k]."""
    if x.values.strides[2] != 1:
        x = x._replace(values=b.dense(x.values))
    out = b.empty((*x.values.shape[:2], weight.values.shape[1]), dtype)
    _call(b, op, _factor(b, "x", x), weight, out, can_fail=x.scales is not None)
    return out


def _call(
    b: Builder, op: str, rows: Arguments, weight: Quantized, out: View, *, can_fail: bool
) -> None:
    (batches, m, n), k = out.shape, weight.values.shape[2]
    columns, is_packed = _weights(b, weight)
    call = LibraryCall(
        op,
        rows | columns | {"out": out, "batches": batches, "m": m, "n": n, "k": k},
        attributes={"packed": is_packed},
        work=batches * (m + 4) * n * k,
        flops=2 * batches * m * n * k,
        result=b.reshape(out, (batches * m, n)),
        can_fail=can_fail,
    )
    b.library(call)
