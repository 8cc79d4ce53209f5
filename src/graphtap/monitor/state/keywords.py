"""The order of a call's keyword arguments, which is guarded only if the program may have seen it.

It lives on only in `**kwargs` dicts. So it is seen when C code goes through such a dict or is given
its items, or when the dict outlives the call.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import CodeType


class KeywordOrder:
    def __init__(self) -> None:
        self.is_seen = False
        self._names: frozenset[str] = frozenset()
        self._carriers: set[int] = set()  # ids. One that is used again costs only a guard

    def follow(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)

    def is_in(self, mapping: object) -> bool:
        """Whether the dict has enough of the names to show it."""
        return type(mapping) is dict and sum(name in mapping for name in self._names) > 1

    def entered(self, code: CodeType, arguments: tuple[object, ...]) -> None:
        if code.co_flags & inspect.CO_VARKEYWORDS and self.is_in(arguments[-1]):
            self._carriers.add(id(arguments[-1]))

    def is_carrier(self, container: object) -> bool:
        return id(container) in self._carriers

    def read(self, container: object) -> None:
        """Something goes through the container in order."""
        if self.is_carrier(container) and self.is_in(container):
            self.is_seen = True
