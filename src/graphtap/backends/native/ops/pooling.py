"""Max and average pooling of images, on kernels/pool*.h."""

from __future__ import annotations

from typing import Any

import torch

from ..builder import Builder, lowering
from ..sizes import Size
from ..values import CHANNELS_LAST, Unsupported, View
from .matmul import require_floats
from .widening import narrowed, widened
from .windows import Window, adjacent_channels, as_matrix, geometry, new_image, pair, slide, window

aten = torch.ops.aten

TAP_COST = 8


def _check(x: View) -> None:
    require_floats(x)
    if x.ndim != 4:
        raise Unsupported


def _work(out: View, window: Window) -> Size:
    return TAP_COST * out.numel * window.y.taps * window.x.taps


@lowering(aten.max_pool2d_with_indices.default)
def max_pool(
    b: Builder, x: View, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[View | None]:
    (x,), dtype = widened(b, x), x.dtype
    _check(x)
    x, shape = adjacent_channels(b, x), b.meta(0).shape
    slid = window(pair(size), stride or size, padding, dilation, shape[2:])
    if not b.uses(1):
        return [narrowed(b, slide(b, "pool.h", "max_pool", x, slid, shape[1], cost=TAP_COST), dtype), None]
    out, (shapes, arguments) = new_image(b, shape), geometry(x, slid)
    indices = new_image(b, out.shape, torch.int64)
    code = f"gt::max_pool_with_indices({shapes}, $out, $indices, thread, threads);"
    results: dict[str, Any] = {"out": out, "indices": indices}
    b.library("pool_indices.h", code, work=_work(out, slid), outputs=results, **results, **arguments)
    return [narrowed(b, out, dtype), indices]


@lowering(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(
    b: Builder, gradient: View, x: View, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool,
    indices: View,
) -> View:  # fmt: skip
    _check(x)
    require_floats(gradient)
    out = new_image(b, x.shape)
    batch, channels, height, width = x.shape
    code = "gt::max_pool_gradient($gradient, $indices, $out, $batch, $channels, $pooled, $pixels, thread, threads);"
    b.library(
        "pool_indices.h", code, work=16 * out.numel,
        gradient=b.dense(gradient, CHANNELS_LAST), indices=b.dense(indices, CHANNELS_LAST), out=out,
        batch=batch, channels=channels, pixels=height * width, pooled=gradient.shape[2] * gradient.shape[3],
    )  # fmt: skip
    return out


@lowering(aten.avg_pool2d.default)
def avg_pool(
    b: Builder, x: View, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> View:  # fmt: skip
    (x,), dtype = widened(b, x), x.dtype
    _check(x)
    out = new_image(b, b.meta().shape)
    slid = window(pair(size), stride or size, padding, 1, out.shape[2:])
    shapes, arguments = geometry(adjacent_channels(b, x), slid)
    b.library(
        "pool_average.h",
        f"gt::avg_pool({shapes}, $count_padding, $divisor, $out, gt::Epilogue($epilogue), thread, threads);",
        work=_work(out, slid), result=as_matrix(b, out), out=out, count_padding=int(count_include_pad),
        divisor=divisor_override or 0, **arguments,
    )  # fmt: skip
    return narrowed(b, out, dtype)
