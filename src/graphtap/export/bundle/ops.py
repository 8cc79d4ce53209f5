"""Which ops are taken apart for a bundle, and how. The rest go to the compiler as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphtap.backends.cpu.standalone import STANDALONE
from graphtap.export import rewrites
from graphtap.export.formulas import table_for
from graphtap.export.formulas.table import not_reentered, standard

aten = torch.ops.aten

# ONNX's formulas serve for these, for which torch has no decomposition that suits.
_BY_FORMULA = (
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
    aten.adaptive_max_pool2d.default,
    aten.masked_select.default,
    aten.kthvalue.default,
    aten.median.dim,
    aten.cumprod.default,
    aten.cdist.default,
)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """With the conditions on sizes that eager tests and tracing does not."""
    torch._check(key.shape[-2] == value.shape[-2])
    if attn_mask is not None:
        attn_mask.expand(*attn_mask.shape[:-2], query.shape[-2], key.shape[-2])
    return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


CALLS = rewrites.CALLS | {F.scaled_dot_product_attention: _attention}


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is None or not _has_mask([index]):
            expanded.append(index)
            continue
        for ours, theirs in zip(index.shape, x.shape[len(expanded) :]):
            torch._check(ours == theirs)
        expanded += index.nonzero().unbind(1)
    return expanded


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> object:
    return aten.index(x, _without_masks(x, indices)) if _has_mask(indices) else NotImplemented


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> object:
    is_fill = len(indices) == 1 and values.dim() == 0 and not accumulate
    if not _has_mask(indices) or is_fill:
        return NotImplemented
    return aten.index_put(x, _without_masks(x, indices), values, accumulate)


def _nonzero(x: Tensor) -> object:
    return NotImplemented if x.dtype is torch.bool else (x != 0).nonzero()


def _item(x: Tensor) -> object:
    is_narrow = x.dtype in (torch.bfloat16, torch.float16)
    return aten._local_scalar_dense(x.float()) if is_narrow else NotImplemented


@cache
def decompositions() -> dict[Any, Callable[..., object]]:
    formulas = table_for("onnx")
    own: dict[Any, Callable[..., object]] = {
        aten.index.Tensor: _index,
        aten._unsafe_index.Tensor: aten.index.Tensor,
        aten.index_put.default: _index_put,
        aten.nonzero.default: _nonzero,
        aten._local_scalar_dense.default: _item,
    }
    table = {op: parts for op, parts in standard().items() if op not in STANDALONE.lowerings}
    table |= {op: formulas[op] for op in _BY_FORMULA}
    return table | {op: not_reentered(parts) for op, parts in own.items()}
