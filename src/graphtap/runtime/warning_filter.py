"""Takes a thread's warnings before any filter sees them, those of C code too."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any

from graphtap.frames.watch import mutes


class WarningTrap:
    """While entered, each warning of this thread goes to `handler(text, category, module)` and
    nowhere else.

    `warnings.catch_warnings` would take other threads' warnings too, and make Python forget which
    it has shown. This is instead an entry of `warnings.filters`, in which it stands for the pattern
    of the text, the category and the pattern of the module. CPython consults both patterns, and
    then the category.
    """

    def __init__(self, handler: Callable[[str, type[Warning], str], None]) -> None:
        self._handler, self._thread = handler, get_ident()
        self._entry: object = ("ignore", self, self, self, 0)
        self._filters: Any = warnings.filters
        self._texts = "", ""
        self.is_set = False

    def __enter__(self) -> None:
        self._filters.insert(0, self._entry)
        self.is_set = True

    def __exit__(self, *_: object) -> None:
        self.is_set = False
        with suppress(ValueError):
            self._filters.remove(self._entry)

    def come_first(self) -> None:
        """A filter has been added in front."""
        if self.is_set:
            filters: Any = warnings.filters
            filters.remove(self._entry)
            filters.insert(0, self._entry)

    @mutes
    def match(self, text: str) -> bool:
        if get_ident() == self._thread:
            self._texts = self._texts[1], text
        return True

    @mutes
    def __subclasscheck__(self, category: type[Warning]) -> bool:
        if not self.is_set or get_ident() != self._thread:
            return False
        text, module = self._texts
        self._handler(text, category, module)
        return True
