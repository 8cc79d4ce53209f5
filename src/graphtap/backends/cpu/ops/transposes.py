"""Copies that change the innermost dimension. A generated loop would move one element at a time."""

from __future__ import annotations

import torch

from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import dense_strides, hint, memory_order, product
from graphtap.compiler.ir.values import View

MIN_SIDE, MIN_ELEMENTS = 8, 1 << 12


def transposition(source: View, output: View) -> LibraryCall | None:
    """A call that makes the copy, if that transposes matrices large enough to repay it."""
    order = [dim for dim in memory_order(output.strides) if output.shape[dim] != 1]
    shape = [output.shape[dim] for dim in order]
    dense = output.permute(order).has_strides(dense_strides(shape))
    if source.dtype is not torch.float32 or not dense or hint(output.numel) < MIN_ELEMENTS:
        return None
    for middle in range(1, len(order)):
        for first in range(middle):
            batches, cols, rows = (
                product(shape[:first]),
                product(shape[first:middle]),
                product(shape[middle:]),
            )
            x = source.permute(order).reshape((batches, cols, rows))
            if (
                x
                and x.strides[1] == 1
                and min(hint(rows), hint(cols), hint(x.strides[2])) >= MIN_SIDE
            ):
                arguments: Arguments = {"x": x, "out": output, "rows": rows, "cols": cols}
                arguments |= {
                    "batch_stride": x.strides[0],
                    "row_stride": x.strides[2],
                    "batches": batches,
                }
                return LibraryCall(
                    "transpose_matrices", arguments, work=16 * output.numel, label="transpose"
                )
    return None
