"""`searchsorted` and `bucketize`, on kernels/search.h."""

from __future__ import annotations

import torch

from graphtap.backends.cpu.ops.table import lowers_on_cpu
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import hint
from graphtap.compiler.ir.values import Unsupported, View

aten = torch.ops.aten

DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
PROBE_COST = 16


@lowers_on_cpu(aten.searchsorted.Tensor)
def searchsorted(
    b: Builder,
    boundaries: View,
    values: View,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: View | None = None,
) -> View:
    if sorter is not None or values.dtype is not boundaries.dtype or values.dtype not in DTYPES:
        raise Unsupported
    is_shared = boundaries.ndim == 1
    rows_match = boundaries.ndim > 1 and boundaries.shape[:-1] == values.shape[:-1]
    sides_agree = side in (None, "right") or (side == "left" and not right)
    if not (sides_agree and (is_shared or rows_match)):
        raise Unsupported  # ATen raises eager's error
    out, length = b.empty(values.shape, b.meta().dtype), boundaries.shape[-1]
    arguments: Arguments = {"out": out, "boundaries": b.dense(boundaries), "length": length}
    arguments |= {"values": b.dense(values), "count": values.numel}
    arguments |= {"per_row": values.numel if is_shared else values.shape[-1]}
    work = PROBE_COST * hint(length).bit_length() * values.numel
    b.library(LibraryCall("search_sorted", arguments, work, {"right": right or side == "right"}))
    return out


@lowers_on_cpu(aten.bucketize.Tensor)
def bucketize(
    b: Builder,
    values: View,
    boundaries: View,
    *,
    out_int32: bool = False,
    right: bool = False,
) -> View:
    if boundaries.ndim != 1:
        raise Unsupported
    return searchsorted(b, boundaries, values, right=right)
