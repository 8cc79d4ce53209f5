"""The hand-written kernels in kernels/, by the names that a `LibraryCall` gives them.

In a row's code, `$name` is one of the call's arguments or attributes: a pointer to a view's first
element, an int64_t, a double, a bool, or a braced list of those. `$epilogue` is the functor
(value, row, column, lanes) that must be applied to each element of the call's `result`.

Each of `threads` threads runs the code. It sets `bad` on meeting data that it leaves to ATen. The
.cpp file beside a header, if there is one, is compiled once for all models.
"""

from __future__ import annotations

from typing import NamedTuple


class LibraryKernel(NamedTuple):
    header: str
    code: str
    in_chain: str | None = None  # a gt::Stage, for a kernel that can compute a range of rows


_WINDOWS = "$image, {$y, $x}"  # a gt::Image and a gt::Window
_CONV = "{" + _WINDOWS + ", $weights, $packed, $out, $filters, $groups, &bad}, gt::Epilogue($epilogue)"
_ATTENTION = (
    "{$q, $k, $v, $mask, $out, $lse, $batches, $heads, $kv_heads, $queries, $keys, $size, float($scale), $causal}"
)


def _sliding(header: str, function: str, *, by_rows: bool = True) -> LibraryKernel:
    in_chain = f"{{gt::{function}_rows, {_CONV}}}" if by_rows else None
    return LibraryKernel(header, f"gt::{function}({_CONV}, thread, threads);", in_chain)


LIBRARY = {
    "gemm": LibraryKernel(
        "gemm.h",
        "gt::gemm({{$a, $a_row, $a_k}, {$b, $b_k, $b_col, $packed}, $out, $m, $n, $k,"
        " $batches, $a_batch, $b_batch}, gt::Epilogue($epilogue), thread, threads);",
    ),
    "conv": _sliding("conv.h", "conv"),
    "winograd_conv": _sliding("winograd.h", "winograd_conv", by_rows=False),
    "depthwise_conv": _sliding("depthwise.h", "depthwise_conv"),
    "flip_weights": LibraryKernel(
        "conv_backward.h",
        "gt::flip_weights($weights, $out, $filters, $channels, $taps, thread, threads);",
    ),
    "weight_gradient": LibraryKernel(
        "conv_backward.h",
        f"gt::weight_gradient({_WINDOWS}, $gradient, $filters, $out, $parts, thread, threads);",
    ),
    "max_pool": _sliding("pool.h", "max_pool"),
    "max_pool_with_indices": LibraryKernel(
        "pool_indices.h",
        f"gt::max_pool_with_indices({_WINDOWS}, $out, $indices, thread, threads);",
    ),
    "max_pool_gradient": LibraryKernel(
        "pool_indices.h",
        "gt::max_pool_gradient($gradient, $indices, $out, $batch, $channels, $pooled, $pixels, thread, threads);",
    ),
    "avg_pool": LibraryKernel(
        "pool_average.h",
        f"gt::avg_pool({_WINDOWS}, $count_padding, $divisor, $out, gt::Epilogue($epilogue), thread, threads);",
    ),
    # Which results a NaN or an infinity reaches depends on how ATen cuts its blocks.
    "attend": LibraryKernel("attention.h", f"bad = !gt::attend({_ATTENTION}, thread, threads);"),
    "attend_backward": LibraryKernel(
        "attention.h",
        f"bad = !gt::attend_backward({_ATTENTION}, {{$dout, $dq, $dk, $dv}}, thread, threads);",
    ),
    "add_rows": LibraryKernel(
        "scatter.h",
        "add_rows($out, $rows, $width, $grad, $indices, $count, $skipped, thread, threads);",
    ),
    "running_sums": LibraryKernel("scatter.h", "running_sums($out, $x, $rows, $length, thread, threads);"),
    "transpose_matrices": LibraryKernel(
        "transpose.h",
        "gt::transpose_matrices($out, $x, $batch_stride, $row_stride, $batches, $rows, $cols, thread, threads);",
    ),
}
