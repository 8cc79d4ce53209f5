"""The write-back of inputs that the graph changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from .builder import Builder
from .expressions import cast
from .sizes import Size, dense_strides
from .steps import Call, Commit, places
from .values import View


def write_back(b: Builder, copies: Mapping[Node, Any]) -> None:
    """Copies each (input, value) pair as if all at once, after every step that can fail."""
    written = set(places([target for target, _ in copies.values()]))
    pending = []
    for node, (target, source) in copies.items():
        b.node = node
        native = isinstance(target, View) and isinstance(source, View) and target.is_dense
        for part, value in (list(_changes(target, source)) if native else []) or [(target, source)]:
            if isinstance(value, View) and value.buffer in written:
                value = b.copy(value, dense_strides(value.shape))
            pending.append((part, value, native))
    if pending:
        b.steps.append(Commit())
    for part, value, native in pending:
        if native:
            b.store(part, cast(value, part.dtype))
        else:
            b.steps.append(Call(torch.Tensor.copy_, (part, value), {}, None, True, places(part)))


def _changes(target: View, source: View) -> Iterator[tuple[View, View]]:
    """Leaves out the pieces that are copied onto themselves, so that setting a row of a large table costs a row."""
    whole = source.buffer.view
    if _same(target, source):
        return
    fitting = source.buffer.pieces and source.shape == target.shape and source.numel == whole.numel
    like_whole = [view.reshape(whole.shape) for view in (target, source)] if fitting else [None, None]
    if not (source.buffer.pieces and like_whole[0] and like_whole[1] and _same(like_whole[1], whole)):
        yield target, source
        return
    dim, pieces = source.buffer.pieces
    start: Size = 0
    for piece in pieces:
        yield from _changes(like_whole[0].narrow(dim, start, piece.shape[dim]), piece)
        start += piece.shape[dim]


def _same(a: View, b: View) -> bool:
    return (a.buffer, a.shape, a.offset) == (b.buffer, b.shape, b.offset) and a.has_strides(b.strides)
