"""Where a program cannot be replayed whole, it runs as Python, and the frame hook replays the
largest frames inside.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from graphtap import _C
from graphtap.frames import watch
from graphtap.frames.interception import as_call
from graphtap.replay.options import Options
from graphtap.replay.replayer import Args, Kwargs, Program, Replayer
from graphtap.replay.resume import SplitFunctions

MAX_FRAMES = 1024  # that get a replayer
_TRIAL = 16  # calls of the program in which some inner frame has to hit, or the hook is left off
_MODULE_CALL = nn.Module._call_impl.__code__
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class InnerFrames:
    def __init__(self, options: Options) -> None:
        self._options = replace(
            options, dynamic=options.dynamic if isinstance(options.dynamic, bool) else None
        )
        # By the id of a module or a code object, which is held.
        self.replayers: dict[int, tuple[nn.Module | CodeType, Replayer]] = {}
        self._ignored: dict[int, CodeType] = {}  # the hook does not ask about these again
        self.split = SplitFunctions(self._options, self._ignored)
        self._calls = 0
        self._last_useful_call = 0
        self._hits_counted = 0

    def run(self, program: Program, args: Args, kwargs: Kwargs) -> object:
        self._calls += 1
        if not self._is_worth_the_hook():
            return _C.call_at_eager_depth(program, args, kwargs)
        root = getattr(program, "__func__", program)
        if isinstance(root, FunctionType) and root.__code__ not in self.split:
            self._ignored[id(root.__code__)] = root.__code__
        outer = None
        try:  # Ctrl-C may come as soon as the hook is on
            outer = _C.set_interceptor((partial(self._decide, program), self._ignored))
            # The user's own, which comes first.
            if outer is not None and not isinstance(outer, tuple):
                _C.set_interceptor(outer)
            return _C.call_at_eager_depth(program, args, kwargs)
        finally:
            _C.set_interceptor(outer)

    def all_replayers(self) -> list[tuple[nn.Module | CodeType, Replayer]]:
        return [*self.replayers.values(), *self.split.replayers]

    def _is_worth_the_hook(self) -> bool:
        """Hits are counted once in each trial's length."""
        idle_calls = self._calls - self._last_useful_call
        if idle_calls <= _TRIAL:
            return True
        if idle_calls % _TRIAL != 1:
            return False
        hits = sum(replayer.statistics.hits for _, replayer in self.all_replayers())
        if hits == self._hits_counted:
            return False
        self._hits_counted, self._last_useful_call = hits, self._calls
        return True

    def _decide(
        self, root: Program, function: FunctionType, arguments: tuple[Any, ...]
    ) -> Callable[[], object] | None:
        """What the hook is to run in the frame's place, if anything."""
        code = function.__code__
        if _C.is_watching():
            return None
        if code is _MODULE_CALL:
            module, args, kwargs = arguments
            replayer = None if module is root else self._replayer_for(module)
            return self._stand_in(replayer, MethodType(function, module), args, kwargs)
        is_root = code is getattr(getattr(root, "__func__", root), "__code__", None)
        replayer = self._replayer_for(code) if _is_candidate(code) and not is_root else None
        if (replayer is None or replayer.is_trivial) and code not in self.split:
            self._ignored[id(code)] = code
            return None
        whole = self._stand_in(replayer, function, *as_call(code, arguments))
        return whole or self.split.stand_in(function, arguments)

    def _replayer_for(self, key: nn.Module | CodeType) -> Replayer | None:
        if id(key) in self.split.too_long:
            return None
        if id(key) not in self.replayers:
            if len(self.replayers) >= MAX_FRAMES:
                return None
            replayer = Replayer(
                self._options,
                on_refusal=self.split.refused,
                is_inner=True,
                by_identity=not isinstance(key, CodeType),
            )
            self.replayers[id(key)] = key, replayer
        return self.replayers[id(key)][1]

    def _stand_in(
        self, replayer: Replayer | None, program: Program, args: Args, kwargs: Kwargs
    ) -> Callable[[], object] | None:
        if replayer is None or replayer.is_trivial or replayer.skips_call():
            return None
        return partial(self._replay, replayer, program, args, kwargs)

    def _replay(self, replayer: Replayer, program: Program, args: Args, kwargs: Kwargs) -> object:
        ours = _C.set_interceptor(None)
        try:
            return _C.call_with_headroom(replayer.call, program, args, kwargs)
        finally:
            _C.set_interceptor(ours)
            if replayer.statistics.recordings <= 2 and not replayer.cache.roots:
                self._last_useful_call = self._calls  # the frames inside it have yet to be tried


def _is_candidate(code: CodeType) -> bool:
    """A module's `forward` is replayed as a call of the module, hooks and all."""
    is_users = watch.origin(code.co_filename) is watch.Origin.USER
    is_named = code.co_name == "<lambda>" or not code.co_name.startswith(("<", "__", "forward"))
    return is_users and (is_named or code.co_name == "__call__") and not code.co_flags & _SUSPENDS
