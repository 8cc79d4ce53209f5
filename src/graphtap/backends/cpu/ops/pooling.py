"""Max and average pooling of images, on kernels/pool*.h."""

from __future__ import annotations

import torch

from graphtap.backends.cpu.ops.matmul import require_floats
from graphtap.backends.cpu.ops.table import lowers_on_cpu
from graphtap.backends.cpu.ops.widening import narrowed, widener
from graphtap.backends.cpu.ops.windows import (
    Ints,
    Window,
    adjacent_channels,
    as_matrix,
    geometry,
    new_image,
    pair,
    slide,
    window,
)
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import Size
from graphtap.compiler.ir.values import CHANNELS_LAST, Unsupported, View

aten = torch.ops.aten

TAP_COST = 8


def _check(x: View) -> None:
    require_floats(x)
    if x.ndim != 4:
        raise Unsupported


def _work(out: View, window: Window) -> Size:
    return TAP_COST * out.numel * window.y.taps * window.x.taps


@lowers_on_cpu(aten.max_pool2d_with_indices.default)
def max_pool(
    b: Builder,
    x: View,
    size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> list[View | None]:
    x, dtype = widener(b, x)(x), x.dtype
    _check(x)
    x, shape = adjacent_channels(b, x), b.meta(0).shape
    slid = window(pair(size), stride or size, padding, dilation, shape[2:])
    if not b.uses(1):
        return [narrowed(b, slide(b, "max_pool", x, slid, shape[1], cost=TAP_COST), dtype), None]
    out, indices = new_image(b, shape), new_image(b, shape, torch.int64)
    arguments: Arguments = {"out": out, "indices": indices, **geometry(x, slid)}
    b.library(
        LibraryCall(
            "max_pool_with_indices", arguments, _work(out, slid), outputs=("out", "indices")
        )
    )
    return [narrowed(b, out, dtype), indices]


@lowers_on_cpu(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(
    b: Builder,
    gradient: View,
    x: View,
    size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: View,
) -> View:
    _check(x)
    require_floats(gradient)
    out = new_image(b, x.shape)
    batch, channels, height, width = x.shape
    arguments: Arguments = {
        "gradient": b.dense(gradient, CHANNELS_LAST),
        "indices": b.dense(indices, CHANNELS_LAST),
        "out": out,
        "batch": batch,
        "channels": channels,
        "pixels": height * width,
        "pooled": gradient.shape[2] * gradient.shape[3],
    }
    b.library(LibraryCall("max_pool_gradient", arguments, work=16 * out.numel))
    return out


@lowers_on_cpu(aten.avg_pool2d.default)
def avg_pool(
    b: Builder,
    x: View,
    size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> View:
    x, dtype = widener(b, x)(x), x.dtype
    _check(x)
    out = new_image(b, b.meta().shape)
    slid = window(pair(size), stride or size, padding, 1, out.shape[2:])
    arguments: Arguments = {
        "out": out,
        "count_padding": int(count_include_pad),
        "divisor": divisor_override or 0,
    }
    arguments |= geometry(adjacent_channels(b, x), slid)
    b.library(LibraryCall("avg_pool", arguments, _work(out, slid), result=as_matrix(b, out)))
    return narrowed(b, out, dtype)
