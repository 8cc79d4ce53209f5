"""Replays the frames inside Python that is not replayed itself, through the frame hook.

That is a program which cannot be replayed whole, or a method of a compiled object.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.frames import watch
from graphtap.frames.interception import as_call
from graphtap.monitor.callees import Wrapper
from graphtap.monitor.state.length import TooManyCallsError
from graphtap.replay.options import Options
from graphtap.replay.replayer import Args, Kwargs, OnRefusal, Program, Replayer, is_serving
from graphtap.replay.resume import LoopFinder, SplitFunctions, leave_to_driver
from graphtap.runtime.timesheet import Activity

MAX_FRAMES = 1024  # that get a replayer
_TRIAL = 16  # calls in which the hook has to be of use, or it is left off
_MODULE_CALL = nn.Module._call_impl.__code__
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

StandIn = Callable[[], object]
_Decide = Callable[[FunctionType, tuple[object, ...]], StandIn | None]


@dataclass(frozen=True)
class InnerFrame:
    owner: nn.Module | Optimizer | CodeType
    is_forward: bool  # the module is entered by its `forward`, and so without its hooks
    replayer: Replayer
    name: str = ""  # of a function, which a decorator's code does not tell


@dataclass
class MethodUse:
    calls_with_modules: int = 0
    calls_without_modules: int = 0  # in a row
    timesheet: _C.Timesheet = field(default_factory=_C.Timesheet)


class InnerFrames:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.timesheet = _C.Timesheet()  # of the whole program
        dynamic = options.dynamic  # its names are those of the program's own arguments
        inner = replace(options, dynamic=dynamic if isinstance(dynamic, bool) else None)
        self._make_replayer = partial(Replayer, inner, on_refusal=self.refused, is_inner=True)
        self._options_of_pieces = replace(inner, fullgraph=False)
        # By the id of the owner, and `is_forward`.
        self.frames: dict[tuple[int, bool], InnerFrame] = {}
        self.own_forward: Replayer | None = None  # serves `compiled.forward`
        # By id, the code that the hook does not ask about again.
        self._ignored: dict[int, CodeType] = {}
        self._ignored_in_methods: dict[int, CodeType] = {}
        self._split = SplitFunctions(
            self._piece_replayer, [self._ignored, self._ignored_in_methods]
        )
        self._too_long: set[int] = set()  # the ids of modules and code that are not recorded again
        self._calls = 0
        self._last_useful_call = 0
        self._progress = 0
        self._modules_seen = 0
        self.methods: dict[str, MethodUse] = {}  # by name
        self._threads_in_methods: dict[int, LoopFinder] = {}

    # A program

    def run(self, program: Program, args: Args, kwargs: Kwargs) -> object:
        """Any module or function under it may be replayed."""
        self._calls += 1
        if not self._is_worth_the_hook():
            return _C.call_at_eager_depth(program, args, kwargs)
        return under_hook(partial(self._decide, program), self._ignored, program, args, kwargs)

    def refused(self, refusal: NotReplayableError, stack: watch.Stack) -> None:
        """A recording of the program, or of a frame inside it, stopped at these lines."""
        self._last_useful_call = self._calls  # other threads may have used up the trial meanwhile
        if isinstance(refusal, TooManyCallsError):
            self._too_long |= refusal.long_frames
        else:
            self._split.cut(stack)

    def _is_worth_the_hook(self) -> bool:
        """Progress is counted once in each trial's length.

        A new trace is progress too: other threads may have used up the trial while it was recorded.
        """
        idle_calls = self._calls - self._last_useful_call
        if idle_calls <= _TRIAL:
            return True
        if idle_calls % _TRIAL != 1:
            return False
        replayers = [frame.replayer for frame in [*self.frames.values()]]
        progress = sum(each.statistics.hits + bool(each.cache.roots) for each in replayers)
        if progress == self._progress:
            return False
        self._progress, self._last_useful_call = progress, self._calls
        return True

    def _decide(
        self, root: Program, function: FunctionType, arguments: tuple[Any, ...]
    ) -> StandIn | None:
        """What the hook is to run in the frame's place, if anything."""
        if _C.is_watching():
            return None
        return self._whole(root, function, arguments) or self._split.stand_in(function, arguments)

    def _whole(
        self, root: Program, function: FunctionType, arguments: tuple[Any, ...]
    ) -> StandIn | None:
        code = function.__code__
        if function is getattr(root, "__func__", root):
            return None
        if code is _MODULE_CALL:
            return None if arguments[0] is root else self._module_call(function, arguments)
        if module := _entered_by_forward(function, arguments):
            return None if module[0] is root else self._forward(function, arguments, *module)
        replayer = None
        if is_candidate(code):
            replayer = self._replayer_for(code, name=function.__qualname__)
        if replayer is None or replayer.is_trivial:
            if not _may_be_forward(function) and code not in self._split:
                self._ignored[id(code)] = code
            return None
        return self._stand_in(replayer, function, *as_call(code, arguments))

    # A method

    def run_forward(self, forward: Program, args: Args, kwargs: Kwargs) -> object:
        if self.own_forward is None:
            self.own_forward = Replayer(
                self.options, run_as_python=self.run, on_refusal=self.refused, by_identity=False
            )
        call = _C.call_with_headroom, self.own_forward.call, forward, args, kwargs
        return self.timesheet(Activity.GUARDS, _without_hook, *call)

    def run_method(
        self, method: Program, args: Args, kwargs: Kwargs, *, known_as: Program | None = None
    ) -> object:
        """Only modules are replayed, and the loops around them.

        The rest of such a method is seldom the same twice.
        """
        name, thread = getattr(known_as or method, "__name__", ""), threading.get_ident()
        use = self.methods.get(name) or self.methods.setdefault(name, MethodUse())
        idle_calls, seen = use.calls_without_modules, self._modules_seen
        use.calls_without_modules += 1
        is_on_trial = idle_calls < _TRIAL or idle_calls % _TRIAL == 0
        if not is_on_trial or thread in self._threads_in_methods:
            return method(*args, **kwargs)
        hooked = partial(under_hook, self._decide_in_method, self._ignored_in_methods)
        was_serving = is_serving.get()
        try:
            self._threads_in_methods[thread] = LoopFinder(sys._getframe())
            is_serving.set(True)
            call = _C.call_with_headroom, hooked, method, args, kwargs
            return self.timesheet(Activity.PYTHON, use.timesheet, Activity.PYTHON, *call)
        finally:
            self._threads_in_methods.pop(thread, None)
            is_serving.set(was_serving)
            if self._modules_seen != seen:
                use.calls_without_modules = 0
                use.calls_with_modules += 1

    def is_running_a_method(self) -> bool:
        return threading.get_ident() in self._threads_in_methods

    def _decide_in_method(
        self, function: FunctionType, arguments: tuple[Any, ...]
    ) -> StandIn | None:
        code = function.__code__
        if _C.is_watching():
            return None
        if code is _MODULE_CALL:
            self._split_loops_around(arguments[0])
            return self._module_call(function, arguments)
        if module := _entered_by_forward(function, arguments):
            whole = self._forward(function, arguments, *module)
            return whole or self._split.stand_in(function, arguments)
        if code.co_name == "__call__" and arguments and isinstance(arguments[0], Wrapper):
            self._modules_seen += 1
            self._split_loops_around(arguments[0])
            args, kwargs = as_call(code, arguments)  # it has its own replayer
            return partial(_without_hook, partial(function, *args, **kwargs))
        if not _may_be_forward(function) and code not in self._split:
            self._ignored_in_methods[id(code)] = code
        return self._split.stand_in(function, arguments)

    def _split_loops_around(self, module: object) -> None:
        """A user's backend is left to the modules."""
        finder = self._threads_in_methods.get(threading.get_ident())
        if finder and isinstance(self.options.backend, str):
            self._split.cut(tuple(finder.lines_repeating(module)), only_loops=True)

    # The frames under either

    def _module_call(self, function: FunctionType, arguments: tuple[Any, ...]) -> StandIn | None:
        module, args, kwargs = arguments
        self._modules_seen += 1
        replayer = self._replayer_for(module)
        return self._stand_in(replayer, MethodType(function, module), args, kwargs)

    def _forward(
        self, function: FunctionType, arguments: tuple[Any, ...], module: nn.Module, is_direct: bool
    ) -> StandIn | None:
        """If the module's own call could not be replayed, only a hook leaves hope for this."""
        if not is_direct and not (module._forward_hooks or module._forward_pre_hooks):
            return None
        self._modules_seen += 1
        args, kwargs = as_call(function.__code__, arguments)
        replayer = self._replayer_for(module, is_forward=True)
        return self._stand_in(replayer, MethodType(function, module), args[1:], kwargs)

    def _replayer_for(
        self, owner: nn.Module | Optimizer | CodeType, *, is_forward: bool = False, name: str = ""
    ) -> Replayer | None:
        key = id(owner), is_forward
        if key not in self.frames:
            if len(self.frames) >= MAX_FRAMES or id(owner) in self._too_long:
                return None
            replayer = self._make_replayer(by_identity=not isinstance(owner, CodeType))
            self.frames.setdefault(key, InnerFrame(owner, is_forward, replayer, name))
        return self.frames[key].replayer

    def _piece_replayer(self, code: CodeType, on_refusal: OnRefusal) -> Replayer | None:
        """A piece of a function has one for each set of modules that it is given."""

        def refused(refusal: NotReplayableError, stack: watch.Stack) -> None:
            self.refused(refusal, stack)
            on_refusal(refusal, stack)

        if len(self.frames) >= MAX_FRAMES:
            return None
        replayer = Replayer(
            self._options_of_pieces,
            run_as_python=leave_to_driver,
            on_refusal=refused,
            is_inner=True,
            by_identity=False,
        )
        self.frames[id(replayer), False] = InnerFrame(
            code, False, replayer, f"some lines of {code.co_name}"
        )
        return replayer

    def _stand_in(
        self, replayer: Replayer | None, program: Program, args: Args, kwargs: Kwargs
    ) -> StandIn | None:
        if replayer is None or replayer.is_trivial or replayer.skips_call():
            return None
        return partial(self._replay, replayer, program, args, kwargs)

    def _replay(self, replayer: Replayer, program: Program, args: Args, kwargs: Kwargs) -> object:
        ours = _C.set_interceptor(None)
        try:
            return replayer.statistics.timesheet(
                Activity.GUARDS, _C.call_with_headroom, replayer.call, program, args, kwargs
            )
        finally:
            _C.set_interceptor(ours)
            if replayer.statistics.recordings <= 2 and not replayer.cache.roots:
                self._last_useful_call = self._calls  # the frames inside it have yet to be tried


def under_hook(
    decide: _Decide, ignored: dict[int, CodeType], program: Program, args: Args, kwargs: Kwargs
) -> object:
    outer = None
    try:  # Ctrl-C may come as soon as the hook is on
        outer = _C.set_interceptor((decide, ignored))
        if _is_users(outer):  # which comes first
            _C.set_interceptor(outer)
        return _C.call_at_eager_depth(program, args, kwargs)
    finally:
        _C.set_interceptor(outer)


def _without_hook(function: Callable[..., object], *args: object) -> object:
    outer = None
    try:
        outer = _C.set_interceptor(None)
        if _is_users(outer):
            _C.set_interceptor(outer)
        return function(*args)
    finally:
        _C.set_interceptor(outer)


def _is_users(interceptor: object) -> bool:
    return interceptor is not None and not isinstance(interceptor, tuple)


def _may_be_forward(function: FunctionType) -> bool:
    """A decorator's code is shared by all the functions that it wraps."""
    return function.__code__.co_name == "forward" or "__wrapped__" in function.__dict__


def _entered_by_forward(
    function: FunctionType, arguments: tuple[Any, ...]
) -> tuple[nn.Module, bool] | None:
    """The module whose `forward` this is, and whether the program itself calls that."""
    if not _may_be_forward(function) or function.__code__.co_flags & _SUSPENDS:
        return None
    args = arguments if function.__code__.co_argcount else as_call(function.__code__, arguments)[0]
    if not args or not isinstance(args[0], nn.Module):
        return None
    if _C.type_attribute(args[0].__class__, "forward") is not function:
        return None
    caller = sys._getframe(1).f_back  # beyond the hook's callback
    return args[0], caller is None or caller.f_code.co_filename != _MODULE_CALL.co_filename


def is_candidate(code: CodeType) -> bool:
    """A module's `forward` is replayed as a call of the module, hooks and all."""
    is_users = watch.origin(code.co_filename) is watch.Origin.USER
    is_named = code.co_name == "<lambda>" or not code.co_name.startswith(("<", "__", "forward"))
    return is_users and (is_named or code.co_name == "__call__") and not code.co_flags & _SUSPENDS
