"""Convolution and its gradients one tap at a time, on kernels/taps.h. Results are channels-last."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from graphtap.backends.cpu.ops.windows import Axis
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.expressions import apply, checked, load
from graphtap.compiler.ir.operations import Arguments, LibraryCall
from graphtap.compiler.ir.sizes import Shape, Size, hint, product
from graphtap.compiler.ir.values import View

AXES = 3  # kAxes in kernels/taps.h
# The gradient of small weights is summed in this many parts, so that threads can share the pixels.
GRADIENT_PARTS, SMALL_WEIGHTS = 8, 1 << 15
# With fewer, the products are too shallow or too narrow.
FEWEST_CHANNELS, FEWEST_IN_GROUP = 16, 64
SMALL_WINDOW = 9  # taps
DEPTHWISE_COST = 4  # in FLOPs of a matrix product, for each of its own


def channels_last(ndim: int) -> list[int]:
    return [0, *range(2, ndim), 1]


def is_faster(
    x: View, weight: View, result: View, axes: Sequence[Axis], groups: int, *, transposed: bool
) -> bool:
    """Than ATen, for this convolution or its gradients."""
    if weight.shape[:2] == (groups, 1):
        # ATen is about as fast on a small window, but it would have to change the layout first.
        has_small_window = hint(product(weight.shape[2:])) <= SMALL_WINDOW
        return groups >= FEWEST_CHANNELS and (x.strides[1] == 1 or not has_small_window)
    smaller, larger = (x, result) if transposed else (result, x)
    reached = hint(product(smaller.shape[2:])) * math.prod(axis.stride for axis in axes)
    is_mostly_padding = hint(product(larger.shape[2:])) > 2 * reached
    if is_mostly_padding or (x.ndim == 5 and not transposed):
        return False
    channels = min(hint(weight.shape[0]) // groups, hint(weight.shape[1]))
    return channels >= (FEWEST_CHANNELS if groups == 1 else FEWEST_IN_GROUP)


def convolve(
    b: Builder, x: View, weight: View, axes: Sequence[Axis], groups: int, *, transposed: bool
) -> View:
    """`weight` is as ATen takes it, so its first two dimensions change places if `transposed`."""
    first, second, taps = weight.shape[0] // groups, weight.shape[1], product(weight.shape[2:])
    by_group = b.reshape(weight, (groups, first, second, taps))
    by_tap = b.dense(by_group.permute((3, 0, 1, 2) if transposed else (3, 0, 2, 1)))
    filters = groups * by_tap.shape[3]
    shape = (x.shape[0], filters, *(axis.outputs for axis in axes))
    out = b.empty(shape, torch.float32, channels_last(x.ndim))
    arguments = _geometry(b, x, axes, filters, groups) | {"weights": by_tap, "out": out}
    flops = 2 * (x if transposed else out).numel * second * taps
    call = LibraryCall(
        "convolve_taps",
        arguments,
        attributes={"transposed": transposed},
        work=flops * (DEPTHWISE_COST if second == 1 else 1),
        flops=flops,
        can_fail=True,
    )
    b.library(call)
    return out


def weight_gradient(
    b: Builder, gradient: View, x: View, shape: Shape, axes: Sequence[Axis], groups: int
) -> View:
    """Of a convolution that is not transposed, whose weight has this shape."""
    (filters, channels), taps = shape[:2], product(shape[2:])
    parts = gradient_parts(shape)
    sums = b.empty((parts, taps, groups, channels, filters // groups), torch.float32)
    arguments = _geometry(b, x, axes, filters, groups)
    arguments |= {"out": sums, "parts": parts}
    arguments["gradient"] = b.dense(gradient, channels_last(x.ndim))
    flops = 2 * gradient.numel * channels * taps
    work = flops * (DEPTHWISE_COST if channels == 1 else 1)
    b.library(LibraryCall("tap_gradients", arguments, work=work, flops=flops))
    total = (sums if parts == 1 else b.reduce("add", load(sums), [0])).squeeze(0)
    require_finite(b, total.narrow(0, 0, 1).narrow(2, 0, 1))
    return b.reshape(b.dense(total.permute((1, 3, 2, 0))), shape)


def gradient_parts(shape: Shape) -> int:
    return GRADIENT_PARTS if hint(product(shape)) <= SMALL_WEIGHTS else 1


def require_finite(b: Builder, one_tap: View) -> None:
    """A gradient that is not finite makes NaN of the padding that it meets, which ATen may skip.

    It reaches every tap of its filter, so one tap of the weight's gradient is enough to test.
    """
    b.pointwise(checked(load(one_tap), apply("abs", load(one_tap)) < math.inf))


def _geometry(b: Builder, x: View, axes: Sequence[Axis], filters: Size, groups: int) -> Arguments:
    """The fields of a gt::Taps."""
    if x.strides[1] != 1 and x.shape[1] != 1:
        x = b.dense(x, channels_last(x.ndim))
    missing = AXES - len(axes)
    all_axes = [Axis(1, 1, 0, 1, 1)] * missing + [*axes]
    arguments: Arguments = {name: tuple(axis) for name, axis in zip("zyx", all_axes)}
    return arguments | {
        "data": x,
        "batch": x.shape[0],
        "channels": x.shape[1],
        "batch_stride": x.strides[0],
        "sizes": (1,) * missing + x.shape[2:],
        "strides": (0,) * missing + x.strides[2:],
        "filters": filters,
        "groups": groups,
    }
