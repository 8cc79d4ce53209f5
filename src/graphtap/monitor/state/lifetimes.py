"""Programs that can tell when an object is freed. A replay never makes the object, and a recording holds it longer."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import cpython
from graphtap.monitor.state import audit
from graphtap.monitor.state.builder import RecordingBuilder


def refuse_finaliser(builder: RecordingBuilder, cls: Any) -> None:
    """The program is about to make an instance."""
    if isinstance(cls, type) and _C.type_attribute(cls, "__del__") is not MISSING:
        builder.refuse(f"the program makes a {cls.__name__}, which has a __del__")


def refuse_if_only_we_hold(builder: RecordingBuilder, reference: weakref.ref[Any]) -> None:
    """The program is about to follow the reference. Refusing lets go of the call's objects, before it does."""
    key = id(reference())
    if key not in builder.presumed_new and key not in builder.created:
        return
    from_others = audit.count_references(builder, [])[key]  # lasting state, into which the call has put it
    from_new = audit.count_references(builder, [builder.presumed_new, builder.created])[key] - from_others
    if sys.getrefcount(reference()) - 1 <= from_new:
        builder.refuse(
            f"the program follows a weak reference to a {type(reference()).__name__} that it may have dropped"
        )


def refuse_open_generators(builder: RecordingBuilder) -> None:
    """Dropping a generator that is inside a `try` or a `with` runs the rest of that block."""
    for thing in builder.live_generators().values():
        if thing.gi_frame and cpython.is_in_block(thing.gi_frame):
            builder.refuse(f"the program leaves the generator {thing.__qualname__} inside a try or with block")
