"""Copies of long runs of adjacent elements, as when a KV cache grows."""

from __future__ import annotations

from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import hint, product
from graphtap.compiler.ir.values import View

SHORTEST_RUN = 128  # bytes


def copy_of_runs(source: View, output: View) -> LibraryCall | None:
    """A call that makes the copy, if both are rows of adjacent elements, each long enough."""
    if source.dtype is not output.dtype:
        return None
    for dim in range(source.ndim):
        runs, length = product(source.shape[:dim]), product(source.shape[dim:])
        x, out = source.reshape((runs, length)), output.reshape((runs, length))
        is_long = hint(length) * source.dtype.itemsize >= SHORTEST_RUN
        if x and out and is_long and x.strides[1] == out.strides[1] == 1:
            arguments: Arguments = {"x": x, "out": out, "runs": runs, "length": length}
            arguments |= {"x_stride": x.strides[0], "out_stride": out.strides[0]}
            return LibraryCall("copy_runs", arguments, work=8 * output.numel, label="copy")
    return None
