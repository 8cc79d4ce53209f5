"""Convolution in one and two dimensions, and its gradients. Results are channels-last."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from graphtap.backends.cpu.ops.matmul import STRIP, packed, require_floats
from graphtap.backends.cpu.ops.table import lowers_on_cpu
from graphtap.backends.cpu.ops.widening import has_matrix_unit, narrowed, widener
from graphtap.backends.cpu.ops.windows import (
    Axis,
    Ints,
    Window,
    adjacent_channels,
    geometry,
    pair,
    slide,
)
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.expressions import apply, checked, load
from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import Size, hint, is_static, product
from graphtap.compiler.ir.values import CHANNELS_LAST, Unsupported, View

aten = torch.ops.aten

# With fewer channels, as in a photograph, an image is read in whatever layout it has. With fewer
# filters as well, vectors would be mostly empty, and ATen is faster.
FEW_CHANNELS = 8
SMALL_IMAGE = 1 << 12  # for which calling ATen costs more than that
WINOGRAD_MIN_FILTERS = 16
# The gradient of small weights is summed in this many parts, so that threads can share the pixels.
GRADIENT_PARTS, SMALL_WEIGHTS = 8, 1 << 15


def _as_image(x: View) -> View:
    """A signal is an image one pixel wide."""
    if x.ndim not in (3, 4):
        raise Unsupported
    return x.unsqueeze(3) if x.ndim == 3 else x


def _window(weight: View, result: View, stride: Ints, padding: Ints, dilation: Ints) -> Window:
    axes = list(
        map(Axis, weight.shape[2:], pair(stride), pair(padding), pair(dilation), result.shape[2:])
    )
    return Window(axes[0], axes[1] if weight.ndim == 4 else Axis(1, 1, 0, 1, 1))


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
        raise Unsupported
    if groups > 1 and x.shape[1] == groups == filters:
        x, weight = adjacent_channels(b, x), b.dense(weight)
        return slide(b, "depthwise_conv", x, window, filters, cost=4, flops=2, weights=weight)
    by_group = b.reshape(b.dense(weight), (groups, filters // groups, product(weight.shape[1:])))
    weights = packed(b, by_group.permute((0, 2, 1))) if by_group.is_constant else by_group
    return _dense(b, x, weights, by_group.is_constant, filters, groups, window)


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
    if transposed or not isinstance(groups, int):
        raise Unsupported
    x, window = _without_pad(b, x, _window(weight, b.meta(), stride, padding, dilation))
    if not has_matrix_unit():
        widen = widener(b, x, weight, bias)
        x, weight, bias = widen(x), widen(weight), bias and widen(bias)
    require_floats(x, weight, bias)
    out = _convolve(b, _as_image(x), weight, groups, window)
    if bias is not None:
        out = b.pointwise(load(out) + bias.unsqueeze(1).unsqueeze(2))
    return narrowed(b, out.squeeze(3) if x.ndim == 3 else out, b.meta().dtype)


def _input_gradient(b: Builder, gradient: View, x: View, weight: View, window: Window) -> View:
    """Convolves the gradient with the weights turned round, their channels and filters swapped."""
    filters, channels = weight.shape[:2]
    taps = window.y.taps * window.x.taps
    flipped = b.empty(((channels + STRIP - 1) // STRIP, filters * taps, STRIP), torch.float32)
    arguments: Arguments = {"weights": b.dense(weight), "out": flipped}
    arguments |= {"filters": filters, "channels": channels, "taps": taps}
    b.library(LibraryCall("flip_weights", arguments, work=16 * weight.numel))
    axes = (
        axis._replace(padding=_padding_back(axis), outputs=size)
        for axis, size in zip(window, x.shape[2:])
    )
    return _dense(b, gradient, flipped, True, channels, 1, Window(*axes))


def _padding_back(axis: Axis) -> int:
    return axis.dilation * (hint(axis.taps) - 1) - axis.padding


def _weight_gradient(b: Builder, gradient: View, x: View, weight: View, window: Window) -> View:
    filters, depth = weight.shape[0], product(weight.shape[1:])
    parts = GRADIENT_PARTS if hint(weight.numel) <= SMALL_WEIGHTS else 1
    sums = b.empty((parts, depth, filters), torch.float32)
    arguments: Arguments = {"gradient": gradient, "filters": filters, "out": sums, "parts": parts}
    arguments |= geometry(x if hint(x.shape[1]) < FEW_CHANNELS else adjacent_channels(b, x), window)
    work = _work(gradient, x.shape[1], window)
    b.library(LibraryCall("weight_gradient", arguments, work=work, flops=work))
    total = sums if parts == 1 else b.reduce("add", load(sums), [0])
    if window.y.padding or window.x.padding:
        # A gradient that is not finite makes NaN of the padding that it meets, which ATen may skip.
        # It reaches every tap of its filter, so one tap is enough to test.
        one_tap = load(total.narrow(1, 0, 1))
        b.pointwise(checked(one_tap, apply("abs", one_tap) < math.inf))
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
    window = _window(weight, gradient, stride, padding, dilation)
    of_input, of_weight, of_bias = (wanted[index] and b.uses(index) for index in range(3))
    reversible = is_static(*weight.shape) and all(
        axis.stride == 1 and _padding_back(axis) >= 0 for axis in window
    )
    if transposed or groups != 1 or (of_input and not reversible):
        raise Unsupported
    image, gradient = _as_image(x), b.dense(_as_image(gradient), CHANNELS_LAST)
    return [
        _input_gradient(b, gradient, image, weight, window).squeeze(*range(x.ndim, 4))
        if of_input
        else None,
        _weight_gradient(b, gradient, image, weight, window) if of_weight else None,
        b.reduce("add", load(gradient), (0, 2, 3)).squeeze(0, 2, 3) if of_bias else None,
    ]
