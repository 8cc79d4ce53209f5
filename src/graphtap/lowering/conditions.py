"""Conditions on sizes that eager tests and meta functions do not. Without them a plan would accept
bad input.

tests/replay/test_bad_sizes.py looks for more.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from graphtap.errors import CheckFailedError
from graphtap.lowering.layouts import Layouts
from graphtap.lowering.writes import LoweringError

aten = torch.ops.aten

_VARIANCES = (
    aten.var.correction,
    aten.std.correction,
    aten.var_mean.correction,
    aten.std_mean.correction,
)
_SCATTERED = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}


def require_sizes(op: object, args: Any, kwargs: object, layouts: Layouts) -> None:
    """Comparing symbolic sizes makes the answer a condition of the plan."""
    if op in (aten.select.int, aten.select_scatter.default):  # torch 2.10 does not test the index
        size, index = args[0].shape[args[-2]], args[-1]
        if not -size <= index < size:
            raise CheckFailedError(f"{op} is given an index that is out of range")
    if op in _VARIANCES and _freedom(args, kwargs) <= 0:
        raise LoweringError(f"at these sizes {op} warns that it has no degrees of freedom")
    if any(ours != theirs for ours, theirs in _equal_sizes(op, args, kwargs, layouts)):
        raise CheckFailedError(f"{op} is given sizes that do not match")


def _freedom(args: Any, kwargs: Any) -> Any:
    shape, correction = args[0].shape, kwargs.get("correction")
    dims = args[1] if len(args) > 1 and args[1] else range(len(shape))
    count = math.prod(shape[dim] for dim in dims) if shape else 1
    return count - (1 if correction is None else correction)


def _equal_sizes(
    op: Any, args: Any, kwargs: Any, layouts: Layouts
) -> Iterator[tuple[object, object]]:
    if view := _SCATTERED.get(op):
        yield from zip(args[1].shape, layouts.view(view, (args[0], *args[2:]), {}).shape)
    elif op in (aten.index_put.default, aten.index_put_.default):
        sizes = iter(args[0].shape)
        for index in args[1]:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                yield from zip(index.shape, sizes)
            else:
                next(sizes)
    elif op is aten._scaled_dot_product_flash_attention_for_cpu.default:
        query, key, value = args[:3]
        yield from zip(key.shape, value.shape)
        if (mask := kwargs.get("attn_mask")) is not None:
            scores = (*query.shape[:3], key.shape[2])
            yield from (pair for pair in zip(mask.shape[::-1], scores[::-1]) if pair[0] != 1)
