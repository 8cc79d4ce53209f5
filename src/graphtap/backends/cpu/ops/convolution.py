"""Convolution and its gradients. Results are channels-last."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from graphtap.backends.cpu.ops import taps
from graphtap.backends.cpu.ops.matmul import STRIP, packed, require_floats
from graphtap.backends.cpu.ops.narrow import narrow_convolution
from graphtap.backends.cpu.ops.table import lowers_on_cpu
from graphtap.backends.cpu.ops.widening import (
    has_matrix_unit,
    multiplies_bfloat16,
    narrowed,
    widener,
)
from graphtap.backends.cpu.ops.windows import (
    Axis,
    Ints,
    Window,
    adjacent_channels,
    geometry,
    slide,
)
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.expressions import ROUNDINGS, load
from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import Size, hint, is_static, product
from graphtap.compiler.ir.values import Unsupported, View

aten = torch.ops.aten

# With fewer channels, as in a photograph, an image is read in whatever layout it has. With fewer
# filters as well, vectors would be mostly empty, and ATen is faster.
FEW_CHANNELS = 8
SMALL_IMAGE = 1 << 12  # for which calling ATen costs more than that
WINOGRAD_MIN_FILTERS = 16
NARROW_MIN_DEPTH = 128  # with shorter sums, the float32 kernels gain more from their chains


def _as_image(x: View) -> View:
    """A signal is an image one pixel wide."""
    if x.ndim not in (3, 4):
        raise Unsupported
    return x.unsqueeze(3) if x.ndim == 3 else x


def _window(axes: Sequence[Axis]) -> Window:
    return Window(axes[0], axes[1] if len(axes) == 2 else Axis(1, 1, 0, 1, 1))


def _dense_image(b: Builder, x: View) -> View:
    return _as_image(b.dense(x, taps.channels_last(x.ndim)))


def _without_pad(b: Builder, x: View, window: Window) -> tuple[View, Window]:
    """Reads what an explicit pad of zeros read, and pads in the kernel."""
    source = b.node.args[0]
    if (
        not isinstance(source, Node)
        or source.target is not aten.constant_pad_nd.default
        or source.kwargs
    ):
        return x, window
    inner, pads, value = (*source.args, 0)[:3]
    if (
        not isinstance(inner, Node)
        or not isinstance(pads, Sequence)
        or value != 0
        or len(pads) > 2 * (x.ndim - 2)
    ):
        return x, window
    sizes = [n for n in pads if isinstance(n, int) and n >= 0]
    unpadded = b.value(inner)
    if len(sizes) != len(pads) or not isinstance(unpadded, View) or 0 in unpadded.shape:
        return x, window
    in_front = [*(sizes + [0] * 4)[: 2 * (x.ndim - 2) : 2][::-1], 0]
    return unpadded, Window(
        *(axis._replace(padding=axis.padding + n) for axis, n in zip(window, in_front))
    )


def _suits_winograd(channels: Size, filters: Size, window: Window) -> bool:
    plain = all((axis.taps, axis.stride, axis.dilation) == (3, 1, 1) for axis in window)
    return (
        plain
        and is_static(channels)
        and channels % STRIP == 0
        and hint(filters) >= WINOGRAD_MIN_FILTERS
    )


def _work(out: View, channels: Size, window: Window) -> Size:
    return 2 * out.numel * channels * window.y.taps * window.x.taps


def _dense(
    b: Builder, x: View, weights: View, is_packed: bool, filters: Size, groups: int, window: Window
) -> View:
    channels = x.shape[1]
    x = x if hint(channels) < FEW_CHANNELS else adjacent_channels(b, x)
    winograd = groups == 1 and _suits_winograd(channels, filters, window)
    op, flops = "winograd_conv" if winograd else "conv", 2 * (channels // groups)
    return slide(
        b,
        op,
        x,
        window,
        filters,
        cost=flops,
        flops=flops,
        weights=weights,
        packed=is_packed,
        groups=groups,
    )


def _convolve(b: Builder, x: View, weight: View, groups: int, window: Window) -> View:
    filters = weight.shape[0]
    if max(hint(filters), hint(x.shape[1])) < FEW_CHANNELS and hint(x.numel) > SMALL_IMAGE:
        b.aten_is_faster()
    if groups > 1 and x.shape[1] == groups == filters:
        x, weight = adjacent_channels(b, x), b.dense(weight)
        return slide(b, "depthwise_conv", x, window, filters, cost=4, flops=2, weights=weight)
    if groups > 1 and hint(filters) <= groups * FEW_CHANNELS and hint(x.numel) > SMALL_IMAGE:
        b.aten_is_faster()
    by_group = b.reshape(b.dense(weight), (groups, filters // groups, product(weight.shape[1:])))
    weights = packed(b, by_group.permute((0, 2, 1))) if by_group.is_constant else by_group
    return _dense(b, x, weights, by_group.is_constant, filters, groups, window)


def _axes(weight: View, result: View, *options: Ints) -> list[Axis]:
    """`options` are the stride, the padding and the dilation."""
    count = weight.ndim - 2
    given = [list(x) if isinstance(x, Sequence) else [x] for x in options]
    if not all(isinstance(n, int) for values in given for n in values):
        raise Unsupported
    by_axis = (values * count if len(values) == 1 else values for values in given)
    return list(map(Axis, weight.shape[2:], *by_axis, result.shape[2:]))


def _forward(b: Builder, x: View, weight: View, axes: Sequence[Axis], groups: int) -> View:
    if x.ndim > 4:
        return taps.convolve(b, x, weight, axes, groups, transposed=False)
    return _convolve(b, _as_image(x), weight, groups, _window(axes)).squeeze(*range(x.ndim, 4))


def _stays_narrow(x: View, weight: View, axes: Sequence[Axis]) -> bool:
    """Whether 16-bit floats are multiplied as they are. If not, both sides are widened."""
    if x.dtype not in ROUNDINGS or x.ndim > 4:
        return False
    filters, channels = weight.shape[:2]
    is_small = min(hint(filters), hint(channels)) < FEW_CHANNELS
    if is_small or hint(product(weight.shape[1:])) < NARROW_MIN_DEPTH:
        return False
    has_bfloat16_products = x.dtype is torch.bfloat16 and multiplies_bfloat16()
    if _suits_winograd(channels, filters, _window(axes)) and not has_bfloat16_products:
        return False
    # Reordering the weights on every call would cost more than widening them.
    return weight.is_constant or weight.strides[1] == 1


@lowers_on_cpu(aten.convolution.default)
def convolution(
    b: Builder,
    x: View,
    weight: View,
    bias: View | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> View:
    if not isinstance(groups, int) or x.ndim != weight.ndim:
        raise Unsupported
    axes = _axes(weight, b.meta(), stride, padding, dilation)
    if not transposed and x.ndim <= 4:
        x, window = _without_pad(b, x, _window(axes))
        axes = list(window[: len(axes)])
    elif not taps.is_faster(x, weight, b.meta(), axes, groups, transposed=transposed):
        b.aten_is_faster()
    if any(other.dtype is not x.dtype for other in (weight, bias) if other):
        raise Unsupported
    if x.dtype in ROUNDINGS and has_matrix_unit():
        b.aten_is_faster()
    if not transposed and groups == 1 and _stays_narrow(x, weight, axes):
        image = narrow_convolution(b, _as_image(x), _as_image(weight), _window(axes))
        out = image.squeeze(*range(x.ndim, 4))
    else:
        x, weight = map(widener(b, x, weight), (x, weight))
        require_floats(x, weight)
        if transposed:
            out = taps.convolve(b, x, weight, axes, groups, transposed=True)
        else:
            out = _forward(b, x, weight, axes, groups)
    if bias is not None:
        out = b.pointwise(load(out) + b.reshape(bias, (*bias.shape, *[1] * len(axes))))
    return narrowed(b, out, b.meta().dtype)


def _input_gradient(b: Builder, gradient: View, x: View, weight: View, window: Window) -> View:
    """Convolves the gradient with the weights turned round, their channels and filters swapped."""
    filters, channels = weight.shape[:2]
    area = window.y.taps * window.x.taps
    flipped = b.empty(((channels + STRIP - 1) // STRIP, filters * area, STRIP), torch.float32)
    arguments: Arguments = {"weights": b.dense(weight), "out": flipped}
    arguments |= {"filters": filters, "channels": channels, "taps": area}
    b.library(LibraryCall("flip_weights", arguments, work=16 * weight.numel))
    axes = (
        axis._replace(padding=_padding_back(axis), outputs=size)
        for axis, size in zip(window, _as_image(x).shape[2:])
    )
    out = _dense(b, _dense_image(b, gradient), flipped, True, channels, 1, Window(*axes))
    return out.squeeze(*range(x.ndim, 4))


def _padding_back(axis: Axis) -> int:
    return axis.dilation * (hint(axis.taps) - 1) - axis.padding


def _weight_gradient(b: Builder, gradient: View, x: View, weight: View, window: Window) -> View:
    filters, depth = weight.shape[0], product(weight.shape[1:])
    gradient, x = _dense_image(b, gradient), _as_image(x)
    parts = taps.gradient_parts(weight.shape)
    sums = b.empty((parts, depth, filters), torch.float32)
    arguments: Arguments = {"gradient": gradient, "filters": filters, "out": sums, "parts": parts}
    arguments |= geometry(x if hint(x.shape[1]) < FEW_CHANNELS else adjacent_channels(b, x), window)
    work = _work(gradient, x.shape[1], window)
    b.library(LibraryCall("weight_gradient", arguments, work=work, flops=work))
    total = sums if parts == 1 else b.reduce("add", load(sums), [0])
    if window.y.padding or window.x.padding:
        taps.require_finite(b, total.narrow(1, 0, 1))
    return b.reshape(total.squeeze(0).permute((1, 0)), weight.shape)


@lowers_on_cpu(aten.convolution_backward.default)
def convolution_backward(
    b: Builder,
    gradient: View,
    x: View,
    weight: View,
    bias_sizes: object,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> list[View | None]:
    require_floats(gradient, x, weight)
    if not isinstance(groups, int):
        raise Unsupported
    # A transposed convolution is the gradient of an ordinary one, from its output to its input.
    before, after = (gradient, x) if transposed else (x, gradient)
    axes = _axes(weight, after, stride, padding, dilation)
    of_input, of_weight, of_bias = (wanted[index] and b.uses(index) for index in range(3))
    is_plain = groups == 1 and x.ndim <= 4
    is_reversible = is_static(*weight.shape) and all(
        axis.stride == 1 and _padding_back(axis) >= 0 for axis in axes
    )
    needs_taps = not is_plain or (of_input and not transposed and not is_reversible)
    if needs_taps and not taps.is_faster(x, weight, gradient, axes, groups, transposed=transposed):
        raise Unsupported

    results: list[View | None] = [None] * 3
    if of_input and transposed:
        results[0] = _forward(b, gradient, weight, axes, groups)
    elif of_input and needs_taps:
        back = [axis._replace(outputs=size) for axis, size in zip(axes, x.shape[2:])]
        results[0] = taps.convolve(b, gradient, weight, back, groups, transposed=True)
    elif of_input:
        results[0] = _input_gradient(b, gradient, x, weight, _window(axes))
    if of_weight:
        if is_plain:
            total = _weight_gradient(b, after, before, weight, _window(axes))
        else:
            total = taps.weight_gradient(b, after, before, weight.shape, axes, groups)
        # An optimizer reads it beside the weight, and a loop is slow on two layouts.
        results[1] = b.with_strides(total, b.meta(1).strides)
    if of_bias:
        others = [0, *range(2, x.ndim)]
        results[2] = b.reduce("add", load(gradient), others).squeeze(*others)
    return results
