"""Python that takes the place of C code which would fix a number, so that it compares it instead.

The monitor watches these functions, and each comparison in them is a branch like the program's own.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch


def counted(start: int, stop: int | None, step: int, has_first: bool, /) -> Iterator[int]:
    """`range`, or without a stop `itertools.count`. `has_first` spares the first test."""
    while has_first or stop is None or (start < stop if step > 0 else start > stop):
        has_first = False
        yield start
        start = start + step


def rows(tensor: Any) -> Iterator[Any]:
    """Going through a tensor whose length varies."""
    count = len(tensor)
    index = count - count  # a plain 0 would make each pass look unlike the last
    while index < count:
        yield tensor[index]
        index = index + 1


def summed(items: Iterator[Any], /, start: Any = 0) -> Any:
    """`sum`, whose total so far would be out of sight in C."""
    for item in items:
        start = start + item
    return start


class Pile(SimpleNamespace):
    """Stands in a list for several tensors. Its `tensor` is what its `join` makes of them."""


def piled(join: Any, items: list[Any], item: object) -> None:
    """`items.append(item)`"""
    if items:
        items[:] = [Pile(tensor=joined(join, items), join=join)]
    items.append(item)


def joined(join: Any, items: Any) -> Any:
    """`torch.stack(items, dim)` or `torch.cat(items, dim)`"""
    function, dim = join
    parts = []
    for item in items:
        if type(item) is Pile:
            parts.append(item.tensor)
        else:
            parts.append(item.unsqueeze(dim) if function is torch.stack else item)
    return torch.cat(parts, dim)


class Picker:
    """Stands for a sequence, or a dict with ints for keys, that is about to be indexed."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> object:
        items, index = self.items, int(key)
        if isinstance(items, dict):
            for candidate in items:
                if index == candidate:
                    return items[candidate]
            raise KeyError("an int that the dict lacks")
        count = len(items)
        if abs(2 * index + 1) > 2 * count:
            raise IndexError(f"the index is out of range for {count} items")
        for candidate in range(count - 1):
            if index % count == candidate:
                return items[candidate]
        return items[count - 1]


_RELAYS: Any = (counted, rows, summed, piled, joined, Picker.__getitem__)
CODE = frozenset(relay.__code__ for relay in _RELAYS)
