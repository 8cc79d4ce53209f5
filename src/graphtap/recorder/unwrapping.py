"""Calls on tensor subclasses, and custom ops that are composed in Python.

Neither becomes a node. Their Python is part of the program, and its calls on ordinary tensors are
recorded like any others.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from graphtap import _C
from graphtap.frames import watch
from graphtap.graph.op_facts import Op, facts_of
from graphtap.graph.signatures import short_name
from graphtap.graph.subclasses import is_subclass, subclasses_in
from graphtap.graph.trees import leaves
from graphtap.recorder import ops
from graphtap.runtime.stacks import DISPATCH_MODES, FUNCTION_MODES, Stack

if TYPE_CHECKING:
    from graphtap.recorder.calls import Calls

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


# A call that no `__torch_function__` takes descends to the dispatcher. These are the ops that it
# has run, each with the tensors that it was given.
_Descent = list[tuple[Op, list[Tensor]]]


class Unwrapping:
    def __init__(self, calls: Calls) -> None:
        # A cycle would keep the recording's tensors until the next collection.
        self._owner, self._recorder = weakref.ref(calls), calls.recorder
        self._descent: _Descent | None = None  # while torch's code runs, and not the subclass's
        self._depth = 0  # of the subclasses' handlers that are running

    @property
    def _calls(self) -> Calls:
        return cast("Calls", self._owner())

    def takes(self, arguments: object) -> bool:
        """A capture keeps a subclass whole once it is a value of the graph, as an input is."""
        recorder, found = self._recorder, subclasses_in(arguments)
        if recorder.observer.replays or not found:
            return bool(found)
        return not any(map(recorder.tracker.entry, found))

    # In the function mode

    def call(
        self, func: Any, kinds: tuple[type, ...], args: _Arguments, kwargs: _Keywords | None
    ) -> object:
        calls, observer = self._calls, self._recorder.observer
        overriding = _overriding(kinds, (args, kwargs))
        if overriding:
            given = (func, kinds, args) if kwargs is None else (func, kinds, args, kwargs)
            for tensor in overriding:
                result = self._watch(watch.relay_override, (tensor, "__torch_function__", *given))
                if result is not NotImplemented:
                    observer.answered(func)
                    if func in ops.CONVERSIONS:
                        calls.safely(observer.fixes, result)
                    return result
            calls.safely(observer.unexplained, f"no tensor subclass takes {short_name(func)}()")
            return NotImplemented
        kwargs = kwargs or {}
        if func in ops.QUERIES or func in ops.UNRECORDED:
            result = _C.call_muted(func, args, kwargs)
            return calls.safely(self._answer, func, args, kwargs, result, otherwise=result)
        return self._descend(func, args, kwargs)

    def _answer(self, func: object, args: _Arguments, kwargs: _Keywords, result: object) -> object:
        self._calls.account_for(func)
        observer = self._recorder.observer
        if func in ops.SIZE_QUERIES and func is not Tensor.__len__:
            observer.fixes(args[1:], kwargs)
            shape = observer.shape_of_subclass(args[0])
            return shape if type(result) is torch.Size else shape[(*args, *kwargs.values())[1]]
        if func in ops.TYPE_QUERIES and len(args) == 1:
            observer.shape_of_subclass(args[0])
        else:
            self._recorder.fix_layouts(leaves((args, kwargs), Tensor))
            observer.fixes(args, kwargs)
        return result

    def _descend(self, func: Callable[..., object], args: _Arguments, kwargs: _Keywords) -> object:
        calls, observer = self._calls, self._recorder.observer
        calls.safely(self._begin_descent, func, args, kwargs)
        descent: _Descent = []
        outer, self._descent = self._descent, descent
        try:
            result = _C.call_muted(func, args, kwargs)
        except BaseException:
            calls.safely(observer.unexplained, f"{short_name(func)}() raises on a tensor subclass")
            raise
        finally:
            self._descent = outer
        calls.safely(self._end_descent, descent, func, leaves((args, kwargs), Tensor), result)
        return result

    def _begin_descent(self, func: object, args: _Arguments, kwargs: _Keywords) -> None:
        observer = self._recorder.observer
        observer.calling(func)
        observer.arguments(args, kwargs)
        observer.fixes(args, kwargs)
        for tensor in subclasses_in((args, kwargs)):
            observer.shape_of_subclass(tensor)
        if leaves((args, kwargs), torch.Generator):
            observer.unexplained(f"{short_name(func)}() takes a generator and a tensor subclass")

    def _end_descent(
        self, descent: _Descent, func: object, given: list[Tensor], result: object
    ) -> None:
        """torch's code between the call and its ops is not run again, so nothing that it read may
        change.
        """
        self._calls.account_for(func)
        name = _name_of(func)
        if not _is_explained(descent, name, given, result):
            cause = f"graphtap cannot follow what {name} does with a tensor subclass"
            self._recorder.observer.unexplained(cause)
        is_one_op = [op.overloadpacket.__name__ for op, _ in descent] == [name]
        if not is_one_op:
            self._recorder.fix_layouts(given)

    # In the dispatch mode

    def hears(self, func: Op, args: _Arguments, kwargs: _Keywords) -> bool:
        """An op runs outside any recorded call. Returns whether it is one for `dispatch`."""
        if self._descent is None:
            return False
        self._descent.append((func, tensors := leaves((args, kwargs), Tensor)))
        return any(map(is_subclass, tensors))

    def dispatch(
        self, mode: object, func: Op, kinds: tuple[type, ...], args: _Arguments, kwargs: _Keywords
    ) -> object:
        calls, recorder = self._calls, self._recorder
        calls.safely(self._vet_op, func, args, kwargs)
        was_beneath, recorder.is_beneath_autograd = recorder.is_beneath_autograd, True
        try:
            for tensor in _first_of_each(kinds, (args, kwargs)):
                given = tensor, "__torch_dispatch__", func, kinds, args, kwargs
                result = _with_mode(DISPATCH_MODES, mode, self._watch, watch.relay_override, given)
                if result is not NotImplemented:
                    calls.safely(self._vet_result, func, result)
                    return result
            return NotImplemented
        finally:
            recorder.is_beneath_autograd = was_beneath

    def _vet_op(self, func: Op, args: _Arguments, kwargs: _Keywords) -> None:
        """Autograd sees this op, and none of those that a replay would make in its place."""
        observer, tensors = self._recorder.observer, leaves((args, kwargs), Tensor)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            observer.unexplained(f"autograd records {func} on a tensor subclass")
        if ops.describe(func).may_write:
            observer.unexplained(f"{func} writes in place, and is given a tensor subclass")

    def _vet_result(self, func: Op, result: object) -> None:
        observer = self._recorder.observer
        observer.fixes(result)
        if facts_of(func).is_view and not all(map(is_subclass, leaves(result, Tensor))):
            observer.unexplained(f"{func} gives an ordinary tensor as a view of a tensor subclass")

    # Custom ops

    def composite_behind(self, func: object) -> Op | None:
        """A capture shows such an op whole, unless a subclass calls it."""
        if not (self._depth or self._recorder.observer.replays):
            return None
        return ops.python_composite(func)

    def call_composite(self, op: Op, args: _Arguments, kwargs: _Keywords) -> object:
        """The dispatcher converts the arguments, so its kernel gets numbers of its own."""
        calls, observer = self._calls, self._recorder.observer
        calls.safely(observer.arguments, args, kwargs)
        calls.safely(observer.fixes, args, kwargs)
        calls.safely(observer.enters_kernel, op)
        try:
            return self._watch(op._handle.redispatch_boxed, (_CPU, *args), kwargs)
        finally:
            calls.safely(observer.left_kernel, op)

    def _watch(
        self, function: Callable[..., object], args: _Arguments, kwargs: _Keywords | None = None
    ) -> object:
        """Runs Python as part of the program, though torch has called us."""
        outer, self._descent = self._descent, None
        self._depth += 1
        try:
            call = function, args, kwargs or {}
            return _with_mode(FUNCTION_MODES, self._calls, _C.call_watched, *call)
        finally:
            self._descent = outer
            self._depth -= 1


def _with_mode(
    stack: Stack, mode: object, function: Callable[..., object], *args: object
) -> object:
    depth = stack.length()
    try:
        stack.push(mode)
        return function(*args)
    finally:
        # Ctrl-C may have come before the push.
        if stack.length() > depth:
            stack.pop()


def _first_of_each(kinds: tuple[type, ...], arguments: object) -> list[Tensor]:
    """The tensors whose handlers torch would try, in its order."""
    first = {type(tensor): tensor for tensor in reversed(leaves(arguments, Tensor))}
    return [first[kind] for kind in kinds if kind in first]


def _overriding(kinds: tuple[type, ...], arguments: object) -> list[Tensor]:
    if not torch._C._is_torch_function_enabled():
        return []
    disabled: object = torch._C._disabled_torch_function_impl
    return [
        tensor
        for tensor in _first_of_each(kinds, arguments)
        if type(tensor) is not Tensor and type(tensor).__torch_function__ is not disabled
    ]


def _name_of(func: Any) -> str:
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
    return (
        str(getattr(func.__self__, "__name__", "a property")) if is_property else short_name(func)
    )


def _is_explained(descent: _Descent, name: str, given: list[Tensor], result: object) -> bool:
    """Whether the call did nothing but run its ops, or hand an argument back."""
    if not descent:
        return not name.endswith("_") and any(result is tensor for tensor in given)
    if any(facts_of(op).reads_data and len(descent) > 1 for op, _ in descent):
        return False
    used = {id(tensor) for _, tensors in descent for tensor in tensors}
    return ops.reads_metadata_only(name) or all(id(tensor) in used for tensor in given)
