"""All that the row of a known builtin may use: the monitor's state, and its hold on the running
instruction.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from graphtap import _C
from graphtap.frames import watch
from graphtap.monitor.state.attributes import Attributes
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.containers import Containers
from graphtap.monitor.state.numbers import Pending
from graphtap.monitor.tensors.observer import TensorObserver
from graphtap.recorder.calls import Calls


class Call(NamedTuple):
    function: Any  # a method is unbound, with its object first in `args`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Whether the running instruction makes this very call, which may then be replaced.
    is_direct: bool = False

    @property
    def values(self) -> tuple[object, ...]:
        return (*self.args, *self.kwargs.values())


class Context:
    def __init__(self, builder: RecordingBuilder) -> None:
        self.builder = builder
        self.numbers = builder.numbers
        self.containers = Containers(builder)
        self.attributes = Attributes(builder, self.containers)
        self.tensors = TensorObserver(builder, self.containers, self.attributes)
        self.calls = Calls(builder.recorder)
        self.must_not_raise: str | None = None  # what is running, if its failure cannot be replayed
        self.on_raise: Callable[[], None] | None = None
        builder.recorder.observer = self.tensors

    def close(self) -> None:
        """The parts refer to each other, and the call's objects should not have to wait for the
        garbage collector.
        """
        tensors, containers = self.tensors, self.containers
        inner = (
            tensors.backward,
            tensors.backward_calls,
            tensors.hooks,
            tensors.warned,
            tensors.outside_tensors,
            containers.arrays.settings,
        )
        for part in (
            *inner,
            tensors,
            self.attributes,
            containers,
            self.builder.recorder,
            self.builder,
            self,
        ):
            vars(part).clear()

    def use(self, *things: object) -> None:
        """C code is about to compare, hash, print or compute with these, to any depth."""
        for thing in things:
            self.containers.use(thing)

    def uses_keys(self, mapping: Any) -> None:
        for key in dict.keys(mapping):
            self.containers.use_key(key)

    def reads_pairs(self, pairs: object) -> None:
        """C code takes `pairs` apart for keys and values."""
        if isinstance(pairs, list | tuple):
            self.containers.scan(pairs)
            for pair in pairs:
                self.containers.scan(pair)
        else:
            if hasattr(type(pairs), "keys"):
                self.attributes.load(pairs, "keys")
            self.containers.scan(pairs)

    def replace(
        self, call: Call, stand_in: Callable[..., object], /, *args: object, **kwargs: object
    ) -> None:
        """Have the program make another call in place of this one, unwatched."""
        if call.is_direct:
            _C.replace_callee(
                functools.partial(_muted, functools.partial(stand_in, *args, **kwargs))
            )
        else:
            self.builder.refuse(
                f"{call.function.__name__} is called through a wrapper written in C"
            )

    def either(
        self, on_result: Callable[[object], object], on_raise: Callable[[], None]
    ) -> Pending:
        """Hear how the running instruction ends, whichever way that is."""
        self.on_raise = on_raise

        def ended(result: object) -> object:
            self.on_raise = None
            return on_result(result)

        return ended

    def note_created(self, thing: object) -> None:
        self.builder.created[id(thing)] = thing


@watch.mutes
def _muted(action: Callable[[], object], /, *_: object, **__: object) -> object:
    return action()
