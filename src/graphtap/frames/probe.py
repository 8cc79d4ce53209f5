"""Tries out the private details of CPython that cpython.py and csrc/cpython.h rely on, when they
are first needed.
"""

from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

from graphtap import _C
from graphtap.errors import warn_of_fallback
from graphtap.frames import watch
from graphtap.signals import reraise_interrupt

_passed = False


def obstacle() -> str | None:
    """Why this thread's instructions cannot be watched now, or None."""
    global _passed
    if not _C.can_trace():
        return "a debugger is on, and has to see every call"
    if _passed:
        return None
    probe, number = _Probe(), complex(3, 4)
    watch.start(probe, {})
    try:
        result = _sample(number)
    finally:
        watch.stop()
    _passed = result == 7 and probe.heard == [
        (_sample, (number,)),
        ("real", number),
        (round, (3.0,), {"ndigits": 1}),
    ]
    if _passed:
        return None
    cause = (
        "this CPython's instructions cannot be watched "
        f"({probe.error or 'its frames are not as expected'})"
    )
    warn_of_fallback(f"graphtap runs programs as plain Python, since {cause}")
    return cause


def _sample(number: complex) -> float:
    return round(number.real, ndigits=1)


class _Probe:
    """Notes what it hears of `_sample`, and replaces the result of its call."""

    def __init__(self) -> None:
        self.heard: list[tuple[object, ...]] = []
        self.error: Exception | None = None

    def classify(self, code: CodeType) -> int:
        return watch.FRAMES | watch.INSTRUCTIONS if code is _sample.__code__ else 0

    def enter(self, *details: object) -> None:
        self.heard.append(details)

    on_load_attribute = enter

    def on_call(self, *details: object) -> Callable[[object], int]:
        self.heard.append(details)
        return lambda _: _C.copy_number(7)

    def raised(self, error: BaseException) -> None:
        pass

    def fail(self, error: Exception) -> None:
        reraise_interrupt(error)
        self.error = error


@cache
def versions_follow_changes() -> bool:
    """Whether guards may be skipped while a dict's or a class's version stays. 3.13.0 misses writes
    to attributes.
    """

    class Sample:
        field = 0

    def notices(holder: Any, watched: Any) -> bool:
        for turn in range(100):  # enough for the interpreter to specialise the write
            before = _C.version_of(watched)
            holder.field = turn
            if holder.field == turn and before and _C.version_of(watched) == before:
                return False
        return True

    instance = Sample()
    if notices(instance, vars(instance)) and notices(Sample, Sample):
        return True
    message = (
        "graphtap checks every guard on every call, which is slower, "
        "since this CPython does not report changes"
    )
    warn_of_fallback(f"{message}. Its latest patch release does.")
    return False
