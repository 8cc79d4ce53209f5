"""The arguments that convolution and pooling kernels share: kernels/image.h from this side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..builder import Builder
from ..sizes import Shape, Size, hint
from ..steps import Stage
from ..values import CHANNELS_LAST, Unsupported, View


class Axis(NamedTuple):
    taps: Size
    stride: int
    padding: int  # in front; the number of outputs implies the rest
    dilation: int
    outputs: Size


class Window(NamedTuple):
    y: Axis
    x: Axis


def pair(values: Any) -> tuple[int, int]:
    """An op's argument for both directions, which may be given once."""
    given = list(values) if isinstance(values, Sequence) else [values]
    if not all(isinstance(value, int) for value in given):
        raise Unsupported
    return given[0], given[-1]


def window(taps: Shape, stride: Any, padding: Any, dilation: Any, outputs: Shape) -> Window:
    return Window(*map(Axis, taps, pair(stride), pair(padding), pair(dilation), outputs))


def fields(prefix: str, values: Sequence[View | Size]) -> tuple[str, dict[str, Any]]:
    """A braced list of the values for a kernel's code, and the arguments that it names."""
    arguments = {f"{prefix}{index}": value for index, value in enumerate(values)}
    return "{" + ", ".join(f"${name}" for name in arguments) + "}", arguments


def geometry(image: View, window: Window) -> tuple[str, dict[str, Any]]:
    """Code for a gt::Image followed by a gt::Window, and its arguments."""
    (image_code, a), (y_code, y), (x_code, x) = (
        fields("image", (image, *image.shape, *image.strides)),
        fields("y", window.y),
        fields("x", window.x),
    )
    return f"{image_code}, {{{y_code}, {x_code}}}", a | y | x


def slide(
    b: Builder, header: str, function: str, image: View, window: Window, filters: Size, *, cost: Size, flops: Size = 0,
    weights: View | None = None, packed: bool = False, groups: Size = 1, by_rows: bool = True,
) -> View:  # fmt: skip
    """The output of a kernel that takes a gt::Conv. `cost` and `flops` are for each tap of each output.

    `by_rows` says that the header has `function`_rows too.
    """
    out = new_image(b, (image.shape[0], filters, window.y.outputs, window.x.outputs))
    shapes, arguments = geometry(image, window)
    if weights:
        arguments["weights"] = weights
    conv = f"{{{shapes}, {'$weights' if weights else 'nullptr'}, {str(packed).lower()}, $out, $filters, $groups, &bad}}"
    operands = f"{conv}, gt::Epilogue($epilogue)"
    reach, taps = (window.y.taps - 1) * window.y.dilation + 1, out.numel * window.y.taps * window.x.taps
    count = hint(weights.numel) if weights else 0
    light = count <= max(hint(image.numel), hint(out.numel))  # or else threads had better share the weights
    stage = Stage(f"{{gt::{function}_rows, {operands}}}", image, out, window.y.stride, reach, count)
    b.library(
        header, f"gt::{function}({operands}, thread, threads);", work=cost * taps, flops=flops * taps,
        result=as_matrix(b, out), stage=stage if by_rows and light else None, out=out, filters=filters, groups=groups,
        can_fail=weights is not None, **arguments,
    )  # fmt: skip
    return out


def adjacent_channels(b: Builder, image: View) -> View:
    return image if image.strides[1] == 1 or image.shape[1] == 1 else b.dense(image, CHANNELS_LAST)


def new_image(b: Builder, shape: Shape, dtype: torch.dtype = torch.float32) -> View:
    return b.empty(shape, dtype, CHANNELS_LAST)


def as_matrix(b: Builder, image: View) -> View:
    """A row for each pixel."""
    batch, channels, height, width = image.shape
    return b.reshape(image.permute(CHANNELS_LAST), (batch * height * width, channels))
