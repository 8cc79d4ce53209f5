"""Programs that can tell when an object is freed. A replay never makes the object, and a recording holds it longer."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import cpython
from graphtap.monitor import audit
from graphtap.monitor.world import World


def refuse_finaliser(world: World, cls: Any) -> None:
    """The program is about to make an instance."""
    if isinstance(cls, type) and _C.type_attribute(cls, "__del__") is not MISSING:
        world.refuse(f"the program makes a {cls.__name__}, which has a __del__")


def refuse_if_only_we_hold(world: World, reference: weakref.ref[Any]) -> None:
    """The program is about to follow the reference. Refusing lets go of the call's objects, before it does."""
    key = id(reference())
    if key not in world.touched and key not in world.born:
        return
    from_others = audit.count_references(world, [])[key]  # lasting state, into which the call has put it
    from_new = audit.count_references(world, [world.touched, world.born])[key] - from_others
    if sys.getrefcount(reference()) - 1 <= from_new:
        world.refuse(f"the program follows a weak reference to a {type(reference()).__name__} that it may have dropped")


def refuse_open_generators(world: World) -> None:
    """Dropping a generator that is inside a `try` or a `with` runs the rest of that block."""
    for thing in world.live_generators().values():
        if thing.gi_frame and cpython.is_in_block(thing.gi_frame):
            world.refuse(f"the program leaves the generator {thing.__qualname__} inside a try or with block")
