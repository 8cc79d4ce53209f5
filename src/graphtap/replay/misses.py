"""Why a call missed: which guards failed, in the user's terms, and what that says will
vary again.
"""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphtap import _C
from graphtap.errors import CheckFailedError
from graphtap.graph import Value
from graphtap.graph.printer import show_leaf
from graphtap.graph.signatures import short_name
from graphtap.monitor import Hints, Recording, Step
from graphtap.monitor.state import kinds
from graphtap.monitor.state.arrays import array_state
from graphtap.monitor.state.builder import FOLLOWED
from graphtap.monitor.state.steps import ANYTHING, ARGS, KWARGS, PROGRAM, TensorType
from graphtap.monitor.tensors.overlap import are_apart
from graphtap.replay.executable import Failure
from graphtap.signals import reraise_interrupt

_REGISTRIES = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")
_NAMESPACE = re.compile(r"vars\(([^()]*)\)\['([^']*)'\]")
# Their results would tell a reader nothing.
_UNREADABLE = (array_state, are_apart, _C.distinct, operator.is_)
_LONGEST_SHOWN = 200  # characters
_FOLLOWED = "It is an input from now on."
_EACH_OUTCOME = "Each outcome gets a trace of its own."
_EACH_VALUE = "Each value gets a trace of its own."


@dataclass(frozen=True)
class Miss:
    what: str
    source: object = None
    advice: str = ""


@dataclass
class _Change:
    step: Step
    before: Any
    now: Any


def diagnose(
    recordings: list[Recording], call: tuple[object, ...], hints: Hints
) -> tuple[Miss | None, Recording | None]:
    """Compare a call with the nearest of these recordings, and note in `hints` all that has
    changed.

    That recording is given too if it insists on an object that has been replaced, and so only keeps
    it alive.
    """
    surveys = [
        (changes, recording) for recording in recordings if (changes := _survey(recording, call))
    ]
    if not surveys:
        return None, None
    changes, nearest = min(
        surveys, key=lambda pair: (sum(not _can_generalise(c) for c in pair[0]), len(pair[0]))
    )
    is_stale = any(
        _can_generalise(c) and not isinstance(c.before, (tuple, *FOLLOWED)) for c in changes
    )
    advice = [_learn(change, hints) for change in changes]
    first = changes[0]
    more = f" (and {len(changes) - 1} more)" if len(changes) > 1 else ""
    before, now = _show(first.before), _show(first.now)
    what = f"{readable(first.step.path)}: {before} -> {'another' if now == before else now}{more}"
    if first.step.path == "the keyword arguments":
        what = f"{first.step.path}: {_added_and_dropped(first.before, first.now)}"
    elif first.step.function in _UNREADABLE or len(before) > _LONGEST_SHOWN:
        what = f"{readable(first.step.path)}: changed{more}"
    return Miss(what, first.step.source, advice[0]), nearest if is_stale else None


def _added_and_dropped(before: tuple[str, ...], now: tuple[str, ...]) -> str:
    changes = {"with": set(now) - set(before), "without": set(before) - set(now)}
    return "; ".join(f"{how} {', '.join(sorted(names))}" for how, names in changes.items() if names)


def readable(path: str) -> str:
    while (shorter := _NAMESPACE.sub(r"\1.\2", path)) != path:
        path = shorter
    return _REGISTRIES.sub(r".\1", path)


def named(number: Value) -> str:
    """A followed number in the user's terms: where it was read, or what it was computed from."""
    first = number
    while sources := [
        value
        for value in first.node.inputs
        if not value.is_tensor and first.node.target is not None
    ]:
        first = sources[0]
    node, tensors = first.node, [value.name for value in first.node.inputs]
    if node.target is Tensor.size and first in node.outputs and len(node.args) == 1:
        name = f"{tensors[0]}.size({node.outputs.index(first)})"
    else:
        name = first.name if node.target is None else f"the result of {short_name(node.target)}()"
    return readable(name if first is number else f"a value computed from {name}")


def _survey(recording: Recording, call: tuple[object, ...]) -> list[_Change]:
    """Run the guards, going on past those that fail."""
    held: dict[Step, object] = dict(zip((PROGRAM, ARGS, KWARGS), call))
    changes: list[_Change] = []
    for step in recording.guards:
        if step.path == "tensors":
            with torch._C.DisableTorchFunction():
                changes += _tensor_changes(recording, held)
        if not all(arg in held for arg in step.args if type(arg) is Step):
            continue
        # Going on would fill the cache.
        if step.path.endswith(" is cached") and not step.function(*step.args):
            return [*changes, _Change(step, True, False)]
        try:
            now = held[step] = step.function(
                *(held[arg] if type(arg) is Step else arg for arg in step.args)
            )
            is_same = step.expected is ANYTHING or _C.same(now, step.expected)
        except Exception as error:
            reraise_interrupt(error)
            now, is_same = _C.MISSING, False
        if not is_same and not (step.path == "tensors" and changes):
            changes.append(_Change(step, step.expected, now))
            # The later guards on such an object would ask it what does not apply to it.
            is_other_kind = step.function is type or step.path.endswith(".is_leaf")
            if is_other_kind and type(step.args[0]) is Step:
                del held[step.args[0]]
    return changes


def _tensor_changes(recording: Recording, held: dict[Step, object]) -> list[_Change]:
    changes = []
    for step, before in recording.tensor_types.items():
        now = tensor = held.get(step, before)
        if isinstance(tensor, Tensor) and tensor.layout is torch.strided and not tensor.is_nested:
            shape, strides = (
                _masked(*pair)
                for pair in ((tensor.shape, before.shape), (tensor.stride(), before.strides))
            )
            now = TensorType(
                before.path,
                type(tensor),
                shape,
                strides,
                tensor.dtype,
                tensor.device,
                tensor.requires_grad,
            )
        if not isinstance(tensor, Tensor | TensorType) or (
            isinstance(now, TensorType) and now != before
        ):
            changes.append(_Change(step, before, now))
    return changes


def _masked(sizes: tuple[int, ...], guarded: tuple[int | None, ...]) -> tuple[int | None, ...]:
    is_comparable = len(sizes) == len(guarded)
    return (
        tuple(None if old is None else size for size, old in zip(sizes, guarded))
        if is_comparable
        else tuple(sizes)
    )


def _can_generalise(change: _Change) -> bool:
    before, now = change.before, change.now
    if type(before) is not type(now):
        return False
    if isinstance(before, TensorType):
        is_resized = len(before.shape) == len(now.shape) and before.shape != now.shape
        return is_resized and not hasattr(before.cls, "__tensor_flatten__")
    if type(before) in (tuple, torch.Size):
        is_nested = any(type(item) is tuple for item in before)
        return len(before) == len(now) and (change.step.function is array_state or not is_nested)
    return type(before) in FOLLOWED or not (
        kinds.is_plain(before) or isinstance(before, kinds.GLOBAL)
    )


def _learn(change: _Change, hints: Hints) -> str:
    before, now, path = change.before, change.now, change.step.path
    if not _can_generalise(change):
        return _EACH_VALUE
    if isinstance(before, TensorType):
        hints.sizes.setdefault(path, set()).update(
            i for i, size in enumerate(before.shape) if size != now.shape[i]
        )
        if len(now.shape) > 1 and now.shape[0] is not None:
            hints.batch_sizes.add(now.shape[0])
        return (
            "Those sizes are left open from now on."
            if hints.dynamic is not False and not hints.fixed_sizes
            else _EACH_VALUE
        )
    is_new = path not in hints.varying
    hints.varying.add(path)
    is_number = type(before) in (*FOLLOWED, tuple, torch.Size)
    return _FOLLOWED if is_new and not (is_number and hints.dynamic is False) else _EACH_VALUE


def _show(thing: object) -> str:
    if isinstance(thing, TensorType):
        sizes = ", ".join("*" if size is None else str(size) for size in thing.shape)
        text = f"{str(thing.dtype).removeprefix('torch.')}[{sizes}]"
        notes = ([f"on {thing.device}"] if thing.device.type != "cpu" else []) + (
            ["requiring grad"] if thing.requires_grad else []
        )
        if (
            None not in thing.strides
            and not torch.empty_strided(thing.shape, thing.strides, device="meta").is_contiguous()  # type: ignore[arg-type]
        ):
            notes.append(f"with strides {thing.strides}")
        return " ".join([text, *notes])
    if thing is _C.MISSING or thing is ANYTHING:
        return "absent" if thing is _C.MISSING else "present"
    if isinstance(thing, type) or (callable(thing) and hasattr(thing, "__qualname__")):
        return str(thing.__qualname__)
    return show_leaf(thing) if kinds.is_plain(thing) else f"a {type(thing).__name__}"


def describe_failure(failure: Failure) -> Miss:
    """Why a replay whose guards held did not finish."""
    node, error = failure.node, failure.error
    source = node.source if node else None
    if isinstance(error, CheckFailedError):
        return Miss(
            "a size or value that the program depends on changed", error.place, _EACH_OUTCOME
        )
    if error:
        return Miss(f"{node.name if node else 'an op'} raised {type(error).__name__}", source)
    if node is None or node.kind != "check":
        return Miss(f"{node.name if node else 'a call'} gave a result of another form", source)
    value, expected = node.args
    if type(expected) is bool:
        return Miss(f"a condition is no longer {expected}", source, _EACH_OUTCOME)
    advice = (
        "Python needs the value itself here, as range() or a key "
        "does, so each gets a trace of its own."
    )
    return Miss(f"{named(value)} is no longer {show_leaf(expected)}", source, advice)
