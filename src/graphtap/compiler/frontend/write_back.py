"""Writes back the inputs that the graph changes. Setting a few rows costs only those rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import torch
from torch._ops import OpOverload
from torch.fx import Node

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.schemas import map_nodes, operand
from graphtap.compiler.ir.expressions import cast
from graphtap.compiler.ir.operations import Commit, HostCall, Place, places
from graphtap.compiler.ir.sizes import Size, dense_strides, hint
from graphtap.compiler.ir.values import View
from graphtap.graph.trees import leaves, map_tree

aten = torch.ops.aten

# For each op that changes a tensor at some indices: its in-place form, and a read that fails on
# the same indices.
INDEXED_WRITES: dict[object, tuple[OpOverload[..., object], OpOverload[..., object]]] = {
    aten.index_put.default: (aten.index_put_.default, aten.index.Tensor),
    aten.index_copy.default: (aten.index_copy_.default, aten.index_select.default),
    aten.index_add.default: (aten.index_add_.default, aten.index_select.default),
}
# An indexed write is made in place if its operands are this many times smaller than the table.
SPARSENESS = 4


def indexed_write(b: Builder, copy: Node) -> Node | None:
    """The op that makes the input's new value, if it is better repeated in place than copied."""
    source = copy.args[1]
    if (
        not isinstance(source, Node)
        or source.target not in INDEXED_WRITES
        or source.args[0] is not copy.args[0]
    ):
        return None
    table, *operands = (
        b.symbols.buffer("", node.meta.get("val")) for node in source.all_input_nodes
    )
    indices = (node.meta["val"] for node in leaves(source.args[1:3], Node))
    if (
        table is None
        or None in operands
        or any(x.dtype in (torch.bool, torch.uint8) for x in indices)
    ):
        return None
    return (
        source
        if sum(hint(x.view.numel) for x in operands if x) * SPARSENESS < hint(table.view.numel)
        else None
    )


def write_back(b: Builder, copies: Sequence[Node]) -> None:
    """Makes the copies as if all at once, after every operation that can fail."""
    written = set(places([b.value(operand(copy)) for copy in copies]))

    writes = [write for copy in copies for write in _writes(b, copy, written)]
    if writes:
        b.add(Commit())
    for write in writes:
        if isinstance(write, HostCall):
            b.add(write)
        else:
            b.store(write[0], cast(write[1], write[0].dtype))


def _writes(
    b: Builder, copy: Node, written: Collection[Place]
) -> Sequence[HostCall | tuple[View, View]]:
    def saved_view(view: View) -> View:
        """A copy, if it lies in an input that is about to change."""
        return b.copy(view, dense_strides(view.shape)) if view.buffer in written else view

    def saved(value: object) -> object:
        return saved_view(value) if isinstance(value, View) else value

    b.node, target = copy, b.value(operand(copy))
    if update := indexed_write(b, copy):
        in_place, check = INDEXED_WRITES[update.target]
        args = map_tree(saved, map_nodes(b.value, update.args[1:]))
        b.add(HostCall(check, (target, *args[: len(check._schema.arguments) - 1]), can_fail=True))
        kwargs = {name: map_nodes(b.value, x) for name, x in update.kwargs.items()}
        return [HostCall(in_place, (target, *args), kwargs, can_fail=True, mutates=places(target))]
    source = map_nodes(b.value, copy.args[1])
    if isinstance(target, View) and isinstance(source, View) and target.is_dense:
        changes = list(_changes(target, source)) or [(target, source)]
        return [(part, saved_view(value)) for part, value in changes]
    return [
        HostCall(torch.Tensor.copy_, (target, saved(source)), can_fail=True, mutates=places(target))
    ]


def _changes(target: View, source: View) -> Iterator[tuple[View, View]]:
    """Leaves out the pieces that would be copied onto themselves."""
    if target.same_as(source):
        return
    whole = source.buffer.view
    fitting = source.buffer.pieces and source.shape == target.shape and source.numel == whole.numel
    ours, theirs = (view.reshape(whole.shape) if fitting else None for view in (target, source))
    if not (source.buffer.pieces and ours and theirs and theirs.same_as(whole)):
        yield target, source
        return
    dim, pieces = source.buffer.pieces.dim, source.buffer.pieces.views
    start: Size = 0
    for piece in pieces:
        yield from _changes(ours.narrow(dim, start, piece.shape[dim]), piece)
        start += piece.shape[dim]
