"""Lists that a loop appends tensors to, for `torch.stack` or `torch.cat` to join afterwards.

Each pass would give the state another form. So all the items but the last are kept joined, in one
`Pile`, whose tensor grows.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from graphtap.export.flow.relays import Pile
from graphtap.monitor.context import Call

Join = tuple[object, int]  # torch.stack or torch.cat, and the dimension

_PASSES_BEFORE_PILING = 3


class Appends:
    """What one run appends to the lists that it makes."""

    def __init__(self) -> None:
        self._lists: list[object] = []  # so that no other gets one of their ids
        # By the id of a list and by a line, the segments in which that line appended to it.
        self._segments: dict[int, dict[object, set[int]]] = defaultdict(lambda: defaultdict(set))

    def note(self, items: object, line: object, segment: int) -> None:
        self._lists.append(items)
        self._segments[id(items)][line].add(segment)

    def lines_in_loops(self, items: object) -> list[object]:
        """Those that appended to the list again and again, with branches in between."""
        lines = self._segments.get(id(items), {}).items()
        return [line for line, segments in lines if len(segments) >= _PASSES_BEFORE_PILING]


def appends_tensor(call: Call) -> bool:
    return call.function is list.append and [*map(type, call.args)] == [list, Tensor]


def join_of(call: Call) -> Join | None:
    if call.function not in (torch.stack, torch.cat) or not call.args:
        return None
    dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", 0)
    return (call.function, dim) if type(dim) is int and call.kwargs.keys() <= {"dim"} else None


def piles_in(thing: object) -> list[Pile]:
    """Among the items of a list or a tuple."""
    items = thing if type(thing) is list or type(thing) is tuple else ()
    return [item for item in items if type(item) is Pile]
