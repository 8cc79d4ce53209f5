"""`warnings.catch_warnings`, and the filters that a program adds inside it.

A replay opens no block. Each warning carries the filters that were added when it was given.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from types import CodeType

from graphtap._C import MISSING
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.warned import Filters, Warned

_ENTER = warnings.catch_warnings.__enter__.__code__
_EXIT = warnings.catch_warnings.__exit__.__code__
_ADD_FILTER = vars(warnings)["_add_filter"].__code__
# The monitor hears of these frames, and not of their instructions. By the id of the code.
FRAMES = frozenset(map(id, (_ENTER, _EXIT, _ADD_FILTER)))


class WarningBlocks:
    def __init__(self, builder: RecordingBuilder, warned: Warned) -> None:
        self._builder, self._warned = builder, warned
        self._open: list[tuple[object, Filters]] = []  # each, with the filters from before it

    def enter(
        self, code: CodeType, arguments: tuple[object, ...]
    ) -> Callable[[object], None] | None:
        self._builder.effect(_forget_what_was_shown)
        if code is _ENTER:
            self._begin(arguments[0])
        elif code is _EXIT:
            self._end(arguments[0])
        elif not self._open or arguments[0]:
            self._builder.refuse(
                "the program changes the warning filters for good, or appends to them",
                "Add a filter inside warnings.catch_warnings(), or outside the compiled function.",
            )
        return self._added if code is _ADD_FILTER else None

    def _begin(self, block: object) -> None:
        builder = self._builder
        if builder.find(block) or vars(block)["_record"]:
            builder.refuse("the program records warnings, or did not make its catch_warnings")
        self._warned.guard_filters()
        builder.track_by_identity(warnings.simplefilter, "simplefilter")  # which it calls unseen
        self._open.append((block, self._warned.filters))
        builder.refuse_at_end_unless(
            lambda: not self._open, "the program leaves catch_warnings open"
        )

    def _end(self, block: object) -> None:
        space = self._builder.tracked.get(id(vars(warnings)))
        if not self._open or self._open[-1][0] is not block or (space and space.before is not None):
            self._builder.refuse("catch_warnings puts back something that graphtap cannot")
        if self._open:
            self._warned.filters = self._open.pop()[1]

    def _added(self, result: object) -> None:
        if result is not MISSING:
            if warnings.filters[0][0] == "error":
                self._builder.refuse("the program turns warnings into errors")
            self._warned.filter_added()


def _forget_what_was_shown() -> None:
    """Any change to the filters does that."""
    with warnings.catch_warnings():
        pass
