"""Where the time of a compiled program's calls goes. csrc/timesheet.cpp keeps the count.

`timesheet(activity, function, *args)` makes a call. Beneath it, `_C.spend_time_on` says what the
thread does next, and that holds until it says otherwise or the call ends.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from graphtap import _C


class Activity(enum.IntEnum):
    NATIVE = 0  # in a backend's plan
    ATEN = 1
    AUTOGRAD = 2  # on ATen, while autograd records each op
    PYTHON = 3
    GUARDS = 4  # and the rest of what a replay does around its ops
    RECORDING = 5
    COMPILING = 6
    COMPILING_IN_BACKGROUND = 7


@contextmanager
def spending_time_on(activity: Activity) -> Iterator[None]:
    before = _C.spend_time_on(activity)
    try:
        yield
    finally:
        _C.spend_time_on(before)
