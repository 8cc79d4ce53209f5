"""How a write to a view becomes a new value of the tensor that it is a view of."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.fx import Node

if TYPE_CHECKING:
    from graphtap.lowering.functionaliser import Functionaliser, ViewOrigin

aten = torch.ops.aten


def _scatter(op: object) -> Callable[[Functionaliser, ViewOrigin, Node, Node], Node]:
    def undo(functionaliser: Functionaliser, view: ViewOrigin, whole: Node, part: Node) -> Node:
        return functionaliser.node(
            op,
            (whole, part, *view.args),
            view.kwargs,
            functionaliser.layouts.like(whole.meta["val"]),
        )

    return undo


def _dimension(view: ViewOrigin, position: int) -> object:
    return view.args[position] if len(view.args) > position else 0


def _unbind(functionaliser: Functionaliser, view: ViewOrigin, whole: Node, part: Node) -> Node:
    args = whole, part, _dimension(view, 0), view.position
    return functionaliser.node(
        aten.select_scatter.default, args, {}, functionaliser.layouts.like(whole.meta["val"])
    )


def _split(functionaliser: Functionaliser, view: ViewOrigin, whole: Node, part: Node) -> Node:
    sizes, index = view.args[0], view.position or 0
    start = sum(sizes[:index]) if isinstance(sizes, (list, tuple)) else sizes * index
    dim = _dimension(view, 1)
    args = whole, part, dim, start, start + part.meta["val"].shape[dim]
    return functionaliser.node(
        aten.slice_scatter.default, args, {}, functionaliser.layouts.like(whole.meta["val"])
    )


def _reshape(functionaliser: Functionaliser, view: ViewOrigin, whole: Node, part: Node) -> Node:
    if not part.meta["val"].is_contiguous():
        part = functionaliser.contiguous(part)
    return functionaliser.view(aten.view.default, part, list(whole.meta["val"].shape))


def _again(functionaliser: Functionaliser, view: ViewOrigin, whole: Node, part: Node) -> Node:
    return functionaliser.view(view.op, part, *view.args)


def _permute(functionaliser: Functionaliser, view: ViewOrigin, whole: Node, part: Node) -> Node:
    order = [dim % len(view.args[0]) for dim in view.args[0]]
    return functionaliser.view(
        aten.permute.default, part, [order.index(dim) for dim in range(len(order))]
    )


# By the view's name. Each takes the viewed tensor as it was and the view as it is now.
UNDO: dict[str, Callable[[Functionaliser, ViewOrigin, Node, Node], Node]] = {
    "slice": _scatter(aten.slice_scatter.default),
    "select": _scatter(aten.select_scatter.default),
    "diagonal": _scatter(aten.diagonal_scatter.default),
    "unbind": _unbind,
    "permute": _permute,
    **dict.fromkeys(
        ["split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"], _split
    ),
    **dict.fromkeys(
        ["view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "expand"], _reshape
    ),
    **dict.fromkeys(["t", "transpose"], _again),
    **dict.fromkeys(["alias", "detach"], lambda functionaliser, view, whole, part: part),
}
