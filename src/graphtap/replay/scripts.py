"""Replays what a whole script does again and again: its modules, its optimizers' steps, and those
of its own functions that it keeps calling.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from torch import nn
from torch.optim import Optimizer

from graphtap import _C
from graphtap.frames.interception import as_call
from graphtap.replay.inner import InnerFrames, StandIn, is_candidate, under_hook
from graphtap.replay.names import library_of
from graphtap.replay.options import Options
from graphtap.runtime.timesheet import Activity

T = TypeVar("T")

_CALLS_BEFORE_RECORDING = 3  # so that `main` is not recorded, with all its epochs
_OPTIMIZER_STEP = Optimizer.profile_hook_step(lambda: None).__code__
_NEW_WEIGHT = nn.Parameter.__new__.__code__


class ScriptFrames(InnerFrames):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._calls_of: Counter[CodeType] = Counter()
        self._dropped: WeakValueDictionary[int, object] = WeakValueDictionary()  # by id

    def run_script(self, script: Callable[[], T]) -> T:
        hooked = partial(under_hook, self._decide_in_script, self._ignored_in_methods)
        return cast(
            T, self.timesheet(Activity.PYTHON, _C.call_with_headroom, hooked, script, (), {})
        )

    def _decide_in_script(
        self, function: FunctionType, arguments: tuple[Any, ...]
    ) -> StandIn | None:
        code = function.__code__
        if _C.is_watching():
            return None
        if code is _NEW_WEIGHT:
            self._drop_traces()
            return None
        if code is _OPTIMIZER_STEP:
            return self._optimizer_step(function, *as_call(code, arguments))
        is_generated = code.co_filename.startswith("<")
        if not is_candidate(code) or is_generated or library_of(code.co_filename):
            return self._decide_in_method(function, arguments)
        self._calls_of[code] += 1
        if self._calls_of[code] <= _CALLS_BEFORE_RECORDING:
            return None
        replayer = self._replayer_for(code, name=function.__qualname__)
        if replayer is None or replayer.is_trivial:
            self._ignored_in_methods[id(code)] = code
        whole = self._stand_in(replayer, function, *as_call(code, arguments))
        return whole or self._split.stand_in(function, arguments)

    def _optimizer_step(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, object]
    ) -> StandIn | None:
        """One that is given a closure runs the framework's own code, around the script's."""
        optimizer, others = args[0], [*args[1:], *kwargs.values()]
        if any(map(callable, others)):
            return None
        step = MethodType(function, optimizer)
        return self._stand_in(self._replayer_for(optimizer), step, args[1:], kwargs)

    def _drop_traces(self) -> None:
        """The script is making another model, and traces must not keep the last one alive.

        What is called again after that is here to stay.
        """
        for key, frame in [*self.frames.items()]:
            if id(frame.owner) not in self._dropped:
                self._dropped[id(frame.owner)] = frame.owner
                del self.frames[key]
