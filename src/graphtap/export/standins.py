"""An op that stands in for a call whose lowering is written in the format's own language."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from graphtap.export.hooks import Lowering
from graphtap.graph import Node, Value
from graphtap.graph.trees import leaves, map_tree

_NUMBERS = itertools.count()
_LIVE: WeakValueDictionary[int, StandIn] = WeakValueDictionary()
_LIBRARY = torch.library.Library("graphtap", "FRAGMENT")
_LIBRARY.define("stand_in(Tensor[] tensors, int number) -> Tensor[]")
OP = torch.ops.graphtap.stand_in.default


@dataclass(eq=False)
class StandIn:
    """It lives as long as the format that is being written keeps it."""

    node: Node
    lowering: Lowering
    arguments: dict[str, object]

    def trace(self) -> list[Tensor]:
        _LIVE[number := next(_NUMBERS)] = self
        results: list[Tensor] = OP(leaves(self.arguments, Tensor), number)
        return results

    def arguments_with(self, tensors: list[object]) -> dict[str, object]:
        """The call's arguments, with the converter's own values in place of tensors."""
        given = iter(tensors)
        return dict(
            map_tree(lambda leaf: next(given) if isinstance(leaf, Tensor) else leaf, self.arguments)
        )

    def shapes(self, tensors: list[Tensor]) -> list[list[Any]]:
        """Of the results.

        A size that one of the arguments had when recorded is taken to follow that argument's.
        """
        recorded = [value.shape for value in leaves(self.node.arguments, Value) if value.is_tensor]
        now = dict(reversed([(shape, tensor.shape) for shape, tensor in zip(recorded, tensors)]))
        sizes = {(i, size): new[i] for shape, new in now.items() for i, size in enumerate(shape)}
        return [
            list(
                now.get(value.shape)
                or [sizes.get(place, place[1]) for place in enumerate(value.shape)]
            )
            for value in self.node.outputs
        ]


def numbered(number: int) -> StandIn:
    return _LIVE[number]


def _results(tensors: list[Tensor], number: int) -> list[Tensor]:
    stand_in = _LIVE[number]
    pairs = zip(stand_in.shapes(tensors), stand_in.node.outputs)
    return [torch.empty(shape, dtype=value.dtype, device=value.device) for shape, value in pairs]


torch.library.register_fake(OP, _results, lib=_LIBRARY)
