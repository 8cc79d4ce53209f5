"""The table itself, and the call that a row is given."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from graphtap.monitor.numbers import Pending

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor


class Call(NamedTuple):
    function: Any  # a method is unbound, with its object first in `args`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_direct: bool = False  # whether the running instruction makes this very call, which may then be replaced

    @property
    def values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())


Row = Callable[["Monitor", Call], Pending]
ROWS: dict[Any, Row] = {}  # by the callable; or by (type, name) for a method; or by (type, None) for the rest of them


def row(*callables: Any, of: Any = (), named: str = "") -> Callable[[Row], Row]:
    """Register a row for callables, and for the names that it finds in the modules or types `of`."""

    def register(function: Row) -> Row:
        ROWS.update(dict.fromkeys(callables, function))
        for owner in of if isinstance(of, tuple) else (of,):
            for name in named.split() or [None]:  # type: ignore[list-item]
                if isinstance(owner, type):
                    ROWS[owner, name] = function
                elif hasattr(owner, name):
                    ROWS[getattr(owner, name)] = function
        return function

    return register


WITHOUT_EFFECTS: set[Row] = set()


def without_effects(function: Row) -> Row:
    """Marks a row that asks no more than `use` of every argument, so that C code may call it out of our sight."""
    WITHOUT_EFFECTS.add(function)
    return function


DICTS: tuple[Any, ...] = (dict, collections.OrderedDict, collections.defaultdict)
SEQUENCES = (list, collections.deque)
VIEWS = tuple(type(view) for kind in DICTS[:2] for view in (kind().keys(), kind().values(), kind().items()))
