"""Where a program cannot be replayed whole, it runs as Python, and the frame hook replays the largest frames inside."""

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
from graphtap.replay.site import Site

MAX_SITES = 1024
_FEWEST_OPS = 3  # a frame with fewer costs more to guard than to run
_TRIAL = 16  # calls of the program in which some inner frame has to hit, or the hook is left off
_MODULE_CALL = nn.Module._call_impl.__code__
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class InnerFrames:
    def __init__(self, options: Options) -> None:
        self._options = replace(options, dynamic=options.dynamic if isinstance(options.dynamic, bool) else None)
        self.sites: dict[int, tuple[Any, Site]] = {}  # by the id of a module or a code object, which is held
        self._ignored: dict[int, CodeType] = {}  # the hook does not ask about these again
        self._calls = self._hits = self._last_useful = 0

    def run(self, program: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        if (idle := self._calls - self._last_useful) > _TRIAL:
            hits = sum(site.hits for _, site in [*self.sites.values()]) if idle % _TRIAL == 1 else self._hits
            if hits == self._hits:
                return _C.call_at_eager_depth(program, args, kwargs)
            self._hits, self._last_useful = hits, self._calls
        root = getattr(program, "__func__", program)
        if isinstance(root, FunctionType):
            self._ignored[id(root.__code__)] = root.__code__
        outer = None
        try:  # Ctrl-C may come as soon as the hook is on
            outer = _C.set_interceptor((partial(self._decide, program), self._ignored))
            if outer is not None and not isinstance(outer, tuple):  # the user's own, which comes first
                _C.set_interceptor(outer)
            return _C.call_at_eager_depth(program, args, kwargs)
        finally:
            _C.set_interceptor(outer)

    def _decide(self, root: Any, function: FunctionType, arguments: tuple[Any, ...]) -> Any:
        code = function.__code__
        if _C.is_watching():
            return None
        if code is _MODULE_CALL:
            module, args, kwargs = arguments
            site = None if module is root else self._site(module, pinned=True)
            program: Any = MethodType(function, module)
        elif _is_candidate(code):
            site, program = self._site(code, pinned=False), function
            args, kwargs = as_call(code, arguments)
        else:
            site = None
        if code is not _MODULE_CALL and (site is None or site.is_trivial):
            self._ignored[id(code)] = code
        if site is None or site.is_trivial or site.declines():
            return None
        return partial(self._replay, site, program, args, kwargs)

    def _site(self, key: Any, pinned: bool) -> Site | None:
        if id(key) not in self.sites and len(self.sites) < MAX_SITES:
            self.sites[id(key)] = key, Site(self._options, pinned=pinned, fewest_ops=_FEWEST_OPS)
        return self.sites.get(id(key), (None, None))[1]

    def _replay(self, site: Site, program: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ours = _C.set_interceptor(None)
        try:
            return _C.call_with_headroom(site.call, program, args, kwargs)
        finally:
            _C.set_interceptor(ours)
            if site.recordings <= 2 and not site.traces:
                self._last_useful = self._calls  # the frames inside it have yet to be tried


def _is_candidate(code: CodeType) -> bool:
    """A module's `forward` is replayed as a call of the module, hooks and all."""
    is_users = watch.origin(code.co_filename) is watch.Origin.USER
    is_named = code.co_name == "<lambda>" or not code.co_name.startswith(("<", "__", "forward"))
    return is_users and (is_named or code.co_name == "__call__") and not code.co_flags & _SUSPENDS
