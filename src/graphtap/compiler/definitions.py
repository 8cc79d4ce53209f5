"""Flattens the recipes of constants into a plan's list of definitions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from graphtap.compiler.ir.sizes import Shape, hint
from graphtap.compiler.ir.values import Buffer, Recipe, View
from graphtap.compiler.names import Namer
from graphtap.compiler.plan import (
    Constants,
    Defined,
    Definition,
    Evaluation,
    FrozenInput,
    LaidOut,
    TensorLayout,
    ViewOfDefined,
)
from graphtap.graph.trees import all_leaves, map_tree

_Item: TypeAlias = Buffer | Recipe


def define_constants(buffers: Sequence[Buffer], namer: Namer) -> Constants:
    indices = _in_order(buffers)
    definitions = [_define(item, indices, namer) for item in indices]
    return Constants(definitions, {indices[buffer]: _layout(buffer) for buffer in buffers})


def _in_order(buffers: Sequence[Buffer]) -> dict[_Item, int]:
    """Numbers them and all that they are made from, each after its ingredients."""
    indices: dict[_Item, int] = {}
    pending: list[_Item] = list(reversed(buffers))
    while pending:
        missing = [item for item in _ingredients(pending[-1]) if item not in indices]
        if missing:
            pending += missing
        else:
            indices.setdefault(pending.pop(), len(indices))
    return indices


def _ingredients(item: _Item) -> Iterable[_Item]:
    if isinstance(item, Recipe):
        found = (
            x.buffer if isinstance(x, View) else x for x in all_leaves((item.args, item.kwargs))
        )
        return [x for x in found if isinstance(x, Buffer | Recipe)]
    if item.recipe is None:
        return []
    return _ingredients(item.recipe) if item.recipe.fills else [item.recipe]


def _define(item: _Item, indices: Mapping[_Item, int], namer: Namer) -> Definition:
    def argument(x: object) -> object:
        if isinstance(x, View):
            return ViewOfDefined(
                indices[x.buffer], _ints(x.shape), _ints(x.strides), hint(x.offset)
            )
        return Defined(indices[x]) if isinstance(x, Recipe) else namer.static(x)

    def evaluation(recipe: Recipe, layout: TensorLayout | None = None) -> Evaluation:
        args, kwargs = map_tree(argument, (recipe.args, recipe.kwargs))
        return Evaluation(namer.reference(recipe.function), args, kwargs, layout)

    if isinstance(item, Recipe):
        return evaluation(item)
    if item.input is not None:
        return FrozenInput(item.input)
    assert item.recipe
    if item.recipe.fills:
        return evaluation(item.recipe, _layout(item))
    return LaidOut(item.name, Defined(indices[item.recipe]), _layout(item))


def _layout(buffer: Buffer) -> TensorLayout:
    return TensorLayout(buffer.dtype, _ints(buffer.shape), _ints(buffer.strides))


def _ints(sizes: Shape) -> tuple[int, ...]:
    """A constant has no symbolic sizes, so their hints are exact."""
    return tuple(map(hint, sizes))
