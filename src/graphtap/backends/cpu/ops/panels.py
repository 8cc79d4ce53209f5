"""Packs frozen weights that are narrower than float32, in the layout of kernels/panels.h."""

from __future__ import annotations

from typing import NamedTuple

import torch

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.sizes import hint
from graphtap.compiler.ir.values import Recipe, View

PANEL, CELL_BYTES, ENCODING_BYTES = 32, 4, 64
BFLOAT16, FLOAT16, INT8, INT4 = 1, 2, 3, 5  # gt::Kind
COLUMNS_AT_ONCE = 64 * PANEL  # which bounds the temporaries


class Encoding(NamedTuple):
    kind: int
    bias: int = 0
    has_zeros: bool = False


def padded_depth(depth: int, group: int) -> int:
    return depth + -depth % max(group, 8)


def packed_panels(
    b: Builder, values: View, scales: View | None, zeros: View | None, group: int
) -> View:
    """`values` is [columns, depth]. For each column, the others have an element for each group."""
    columns, depth = hint(values.shape[0]), padded_depth(hint(values.shape[1]), group)
    trailers = sum(4 * depth // group for numbers in (scales, zeros) if numbers)
    trailers += CELL_BYTES if scales else 0  # for the column's sum
    most = (columns + -columns % PANEL) * (depth * values.dtype.itemsize + trailers)
    recipe = Recipe(pack_panels, (values, scales, zeros, group), fills=True)
    return b.once(
        ("panels", *recipe.args), lambda: b.constant(recipe, (ENCODING_BYTES + most,), torch.uint8)
    )


def pack_panels(
    values: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    group: int,
    out: torch.Tensor,
) -> torch.Tensor:
    """Returns the part of `out` that it has used. How much that is depends on the values."""
    if zeros is not None and not zeros.any():
        zeros = None
    encoding = _encoding(values, is_scaled=scales is not None, has_zeros=zeros is not None)
    header = out[:ENCODING_BYTES].zero_().view(torch.int32)
    header[: len(encoding)] = torch.tensor(encoding, dtype=torch.int32, device=out.device)
    depth, end = padded_depth(values.shape[1], group), ENCODING_BYTES
    groups = depth // group if group else 1
    for first in range(0, len(values), COLUMNS_AT_ONCE):
        columns = slice(first, first + COLUMNS_AT_ONCE)
        parts = [_cells(values[columns], depth, encoding)]
        parts += [
            numbers[columns].flatten(1).float().view(torch.int32)
            for numbers in (scales, zeros)
            if numbers is not None
        ]
        cells = torch.cat([part.reshape(len(part), groups, -1) for part in parts], 2).flatten(1)
        if scales is not None:
            shifts = None if zeros is None else zeros[columns]
            sums = _column_sums(values[columns], scales[columns], shifts, group)
            cells = torch.cat([cells, sums.view(torch.int32)], 1)
        cells = torch.nn.functional.pad(cells, (0, 0, 0, -len(cells) % PANEL))
        panels = cells.unflatten(0, (-1, PANEL)).transpose(1, 2)
        start, end = end, end + CELL_BYTES * panels.numel()
        out[start:end].view(torch.int32).view(panels.shape).copy_(panels)
    return out[:end]


def _column_sums(
    values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, group: int
) -> torch.Tensor:
    """Of the dequantised weights, as [columns, 1]."""

    def by_group(rows: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % group))
        return padded.reshape(len(rows), -1, group).sum(2, dtype=torch.int32).double()

    sums = by_group(values)
    if zeros is not None:
        sums -= zeros.flatten(1) * by_group(torch.ones_like(values[:1]))
    return torch.sum(sums * scales.flatten(1), 1, keepdim=True).float()


def _encoding(values: torch.Tensor, *, is_scaled: bool, has_zeros: bool) -> Encoding:
    if values.is_floating_point():
        return Encoding(BFLOAT16 if values.dtype is torch.bfloat16 else FLOAT16)
    if is_scaled:
        lowest, highest = map(int, values.aminmax())
        for bias in (8, 0):
            if lowest + bias >= 0 and highest + bias < 16:
                return Encoding(INT4, bias, has_zeros)
    return Encoding(INT8, 128 if values.dtype is torch.int8 else 0, has_zeros)


def _cells(values: torch.Tensor, depth: int, encoding: Encoding) -> torch.Tensor:
    """[columns, steps], as int32."""
    padded = values.new_zeros(len(values), depth)
    padded[:, : values.shape[1]] = values
    if encoding.kind in (INT8, INT4):
        padded.view(torch.uint8).add_(encoding.bias)
    cells = padded.view(torch.int32)
    return cells[:, ::2] | cells[:, 1::2] << 4 if encoding.kind == INT4 else cells
