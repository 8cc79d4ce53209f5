"""An embedding's gradient and running sums, on kernels/scatter.h."""

from __future__ import annotations

import torch

from graphtap.backends.cpu.ops.table import lowers_on_cpu
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.ops.views import axis
from graphtap.compiler.ir.expressions import ROUNDINGS, cast
from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import Size, product
from graphtap.compiler.ir.values import Unsupported, View

aten = torch.ops.aten


@lowers_on_cpu(aten.embedding_dense_backward.default)
def embedding_backward(
    b: Builder, grad: View, indices: View, rows: Size, padding_idx: Size, by_frequency: bool
) -> View:
    if by_frequency or grad.dtype is not torch.float32 or indices.dtype is not torch.int64:
        raise Unsupported
    out = b.empty(b.meta().shape, grad.dtype)
    arguments: Arguments = {"out": out, "rows": rows, "width": out.shape[1], "grad": b.dense(grad)}
    arguments |= {"indices": b.dense(indices), "count": indices.numel, "skipped": padding_idx}
    b.library(LibraryCall("add_rows", arguments, work=8 * (out.numel + grad.numel)))
    return out


@lowers_on_cpu(aten.cumsum.default)
def cumsum(b: Builder, x: View, dim: int, **_: object) -> View:
    dtype = b.meta().dtype
    if not x.ndim:
        raise Unsupported
    if dtype in (torch.int64, torch.int32):
        return _running_sums(b, x, dim, dtype)
    b.aten_is_faster()
    # Eager sums float32 in float64, and narrower floats in float32.
    wide = torch.float32 if dtype in ROUNDINGS else torch.float64
    terms = b.pointwise(cast(x, dtype), dtype, x.shape)
    sums = _running_sums(b, terms, dim, wide if dtype.is_floating_point else torch.int64)
    return b.pointwise(cast(sums, dtype), dtype, x.shape)


def _running_sums(b: Builder, x: View, dim: int, dtype: torch.dtype) -> View:
    order = [d for d in range(x.ndim) if d != axis(dim, x.ndim)] + [axis(dim, x.ndim)]
    terms = b.dense(x if x.dtype is dtype else b.pointwise(cast(x, dtype), shape=x.shape), order)
    out, rows = b.empty(x.shape, dtype, order), product(x.shape[d] for d in order[:-1])
    arguments: Arguments = {"out": out, "x": terms, "rows": rows, "length": x.shape[dim]}
    b.library(LibraryCall("running_sums", arguments, work=32 * x.numel))
    return out
