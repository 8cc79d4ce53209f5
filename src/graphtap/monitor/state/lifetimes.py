"""Programs that can tell when an object is freed.

A replay never makes the object, and a recording holds it longer.
"""

from __future__ import annotations

import sys
import weakref

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import cpython
from graphtap.monitor.state import audit, kinds
from graphtap.monitor.state.builder import RecordingBuilder, TrackedObject


def refuse_finaliser(builder: RecordingBuilder, cls: object) -> None:
    """The program is about to make an instance."""
    if isinstance(cls, type) and _C.type_attribute(cls, "__del__") is not MISSING:
        builder.refuse(f"the program makes a {cls.__name__}, which has a __del__")


def refuse_to_drop(builder: RecordingBuilder, thing: object) -> None:
    """Lasting state is about to lose `thing`.

    A replay would run its finaliser only with the effects.
    """
    if has_finaliser(thing):
        builder.refuse(
            f"the program lets go of a {type(thing).__name__}, whose end runs a finaliser"
        )


def guard_dropped_entry(builder: RecordingBuilder, mapping: TrackedObject, key: object) -> None:
    """What the program has not read is not guarded, and may have a finaliser next time."""
    refuse_to_drop(builder, _C.item(mapping.thing, key))
    if type(key) is str and key not in mapping.known and not mapping.whole:
        dropped = builder.guard(_C.item, (mapping.operand, key))
        builder.guard(
            has_finaliser, (dropped,), False, f"whether {mapping.path}[{key!r}] has a finaliser"
        )


def has_finaliser(thing: object) -> bool:
    """Or, if it is a container, whether one of its items has."""
    if type(thing) in kinds.PLAIN:
        return False
    if type(thing) is dict or type(thing) is list or type(thing) is tuple:
        return any(map(_has_own_finaliser, thing.values() if type(thing) is dict else thing))
    return _has_own_finaliser(thing)


def _has_own_finaliser(thing: object) -> bool:
    if kinds.is_python(_C.type_attribute(type(thing), "__del__")):
        return True
    if isinstance(thing, kinds.GLOBAL):  # which lives on elsewhere
        return False
    return any(
        type(reference) is weakref.ref and _shows(reference.__callback__)
        for reference in weakref.getweakrefs(thing)
    )


def _shows(callback: object) -> bool:
    """Once torch.compile has been used, Dynamo keeps such books on every new module."""
    name = getattr(callback, "__qualname__", "")
    return callback is not None and not name.startswith("ExactWeakKeyDictionary.")


def refuse_if_only_we_hold(builder: RecordingBuilder, reference: weakref.ref[object]) -> None:
    """The program is about to follow the reference.

    Refusing lets go of the call's objects, before it does.
    """
    key = id(reference())
    if key not in builder.presumed_new and key not in builder.created:
        return
    # Lasting state, into which the call has put it.
    from_others = audit.count_references(builder, [])[key]
    from_new = (
        audit.count_references(builder, [builder.presumed_new, builder.created])[key] - from_others
    )
    if sys.getrefcount(reference()) - 1 <= from_new:
        builder.refuse(
            "the program follows a weak reference to a "
            f"{type(reference()).__name__} that it may have dropped"
        )


def refuse_open_generators(builder: RecordingBuilder) -> None:
    """Dropping a generator that is inside a `try` or a `with` runs the rest of that block."""
    for thing in builder.live_generators().values():
        if thing.gi_frame and cpython.runs_when_closed(thing.gi_frame):
            builder.refuse(
                f"the program leaves the generator {thing.__qualname__} inside a try or with block"
            )
