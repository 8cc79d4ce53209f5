"""The first lines of `explain`: where a program's time went, and what that suggests."""

from __future__ import annotations

from collections.abc import Iterator

from graphtap import _C
from graphtap.analysis.units import duration
from graphtap.runtime.timesheet import Activity

Seconds = dict[Activity, float]

_RUNNING = {
    Activity.NATIVE: "native",
    Activity.ATEN: "on ATen",
    Activity.AUTOGRAD: "through autograd",
    Activity.PYTHON: "as Python",
    Activity.GUARDS: "in guards",
}
_LARGE_SHARE = 1 / 3
_LEAST_FOR_ADVICE = 0.05  # seconds


def seconds_on(timesheet: _C.Timesheet) -> Seconds:
    return {activity: timesheet.seconds(activity) for activity in Activity}


def running_time(seconds: Seconds) -> float:
    return sum(seconds[activity] for activity in _RUNNING)


def labels(*, has_own_backend: bool) -> dict[Activity, str]:
    return _RUNNING | ({Activity.NATIVE: "in your backend"} if has_own_backend else {})


def summary(seconds: Seconds, *, has_own_backend: bool) -> Iterator[str]:
    names = labels(has_own_backend=has_own_backend)
    if total := running_time(seconds):
        shares = (f"{seconds[activity] / total:.0%} {label}" for activity, label in names.items())
        yield f"Running took {duration(total)}: {', '.join(shares)}."
    yield from warming(seconds)


def warming(seconds: Seconds) -> Iterator[str]:
    parts = [
        f"{duration(seconds[activity])} {label}"
        for activity, label in (
            (Activity.RECORDING, "recording"),
            (Activity.COMPILING, "compiling"),
            (Activity.COMPILING_IN_BACKGROUND, "compiling in the background"),
        )
        if seconds[activity]
    ]
    if parts:
        yield f"Warming up took {', '.join(parts)}."


def advice(seconds: Seconds, *, is_compiling: bool, is_native: bool) -> Iterator[str]:
    """What to do about the shares that run at eager's speed. Python's has reasons of its own."""
    if is_compiling:
        yield "Kernels are still being compiled. Until they are ready, replays call ATen's ops."
    total = running_time(seconds)
    if is_compiling or not is_native or total < _LEAST_FOR_ADVICE:
        return
    if seconds[Activity.AUTOGRAD] > _LARGE_SHARE * total:
        yield (
            "Ops that go through autograd run at eager's speed. For inference, call it under "
            "torch.no_grad(). For training, compile the whole step, with backward()."
        )
    if seconds[Activity.ATEN] > _LARGE_SHARE * total:
        yield (
            "Ops on ATen run at eager's speed: those before the kernels were ready, and those "
            "that have none. `graphtap bench --profile` lists them."
        )
