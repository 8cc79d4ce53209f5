"""The arguments that convolution and pooling kernels share: kernels/image.h from this side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from graphtap.backends.cpu.library import LIBRARY
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.operations import Arguments, LibraryCall, Stencil
from graphtap.compiler.ir.sizes import Shape, Size, hint
from graphtap.compiler.ir.values import CHANNELS_LAST, Unsupported, View

# An op's argument for both directions, which may be given once.
Ints: TypeAlias = Sequence[int] | int


class Axis(NamedTuple):
    taps: Size
    stride: int
    padding: int  # in front; the number of outputs implies the rest
    dilation: int
    outputs: Size


class Window(NamedTuple):
    y: Axis
    x: Axis


def pair(values: Ints) -> tuple[int, int]:
    given = list(values) if isinstance(values, Sequence) else [values]
    if not all(isinstance(value, int) for value in given):
        raise Unsupported
    return given[0], given[-1]


def window(taps: Shape, stride: Ints, padding: Ints, dilation: Ints, outputs: Shape) -> Window:
    return Window(*map(Axis, taps, pair(stride), pair(padding), pair(dilation), outputs))


def geometry(image: View, window: Window) -> Arguments:
    """The fields of a gt::Image, and of the two axes of a gt::Window."""
    return {
        "image": (image, *image.shape, *image.strides),
        "y": tuple(window.y),
        "x": tuple(window.x),
    }


def slide(
    b: Builder,
    op: str,
    image: View,
    window: Window,
    filters: Size,
    *,
    cost: Size,
    flops: Size = 0,
    weights: View | None = None,
    packed: bool = False,
    groups: Size = 1,
) -> View:
    """The output of a kernel that takes a gt::Conv. `cost` and `flops` are for each tap of it."""
    out = new_image(b, (image.shape[0], filters, window.y.outputs, window.x.outputs))
    taps = out.numel * window.y.taps * window.x.taps
    weight_count = hint(weights.numel) if weights else 0
    # With more weights than pixels, threads had better share the weights than the rows.
    is_light = weight_count <= max(hint(image.numel), hint(out.numel))
    reach = (window.y.taps - 1) * window.y.dilation + 1
    stencil = Stencil(image, out, window.y.stride, reach, weight_count)
    call = LibraryCall(
        op,
        {
            "out": out,
            "filters": filters,
            "groups": groups,
            **geometry(image, window),
            "weights": weights,
        },
        attributes={"packed": packed},
        work=cost * taps,
        flops=flops * taps,
        result=as_matrix(b, out),
        stencil=stencil if is_light and LIBRARY[op].in_chain else None,
        can_fail=weights is not None,
    )
    b.library(call)
    return out


def adjacent_channels(b: Builder, image: View) -> View:
    return image if image.strides[1] == 1 or image.shape[1] == 1 else b.dense(image, CHANNELS_LAST)


def new_image(b: Builder, shape: Shape, dtype: torch.dtype = torch.float32) -> View:
    return b.empty(shape, dtype, CHANNELS_LAST)


def as_matrix(b: Builder, image: View) -> View:
    """A row for each pixel."""
    batch, channels, height, width = image.shape
    return b.reshape(image.permute(CHANNELS_LAST), (batch * height * width, channels))
