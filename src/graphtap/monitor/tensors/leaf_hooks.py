"""Guards on the hooks that a leaf had before the call. Backward then runs them watched."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from types import FunctionType, MethodType

from torch import Tensor

from graphtap import _C
from graphtap.frames import watch
from graphtap.monitor.state.attributes import Attributes
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.kinds import is_watched
from graphtap.monitor.state.steps import Step

_KINDS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def count_hooked(tensors: Iterable[Tensor]) -> int:
    return sum(map(has_hooks, tensors))


def guard_hooks(
    builder: RecordingBuilder, attributes: Attributes, step: Step, leaf: Tensor
) -> None:
    if not builder.first_time(("hooks", step)):
        return
    for kind in _KINDS:
        path, registry = f"the hooks of {step.path}", getattr(leaf, kind)
        if (tracked := builder.tracked.get(id(registry))) and tracked.before is not None:
            builder.refuse(f"the program removes one of {path}")
        if not registry:
            builder.guard(operator.not_, (builder.guard(getattr, (step, kind)),), True, path)
            continue
        hooks = _hooks_in(registry)
        builder.load(_hooks_in, (builder.guard(getattr, (step, kind)),), hooks, path, True)
        if not all(_is_watched(builder, attributes, hook) for hook in hooks):
            builder.refuse(
                f"one of {path} is a callable that graphtap cannot watch", "Wrap it in a lambda."
            )


def _hooks_in(registry: dict[int, object] | None) -> tuple[object, ...]:
    return tuple(registry.values()) if registry else ()


def _is_watched(builder: RecordingBuilder, attributes: Attributes, hook: object) -> bool:
    """C code calls it, so what leads to its frame is guarded here."""
    if hook is watch.relay:  # left by a recording that was dropped
        return True
    if type(hook) is MethodType:
        return _is_watched(builder, attributes, hook.__func__)
    if type(hook) is functools.partial:
        attributes.load_partial(hook)
        return _is_watched(builder, attributes, hook.func)
    if type(hook) is not FunctionType:
        hook = _C.type_attribute(builder.guard_type(hook), "__call__")
    if not (type(hook) is FunctionType and is_watched(hook)):
        return False
    return watch.origin(hook.__code__.co_filename) in (watch.Origin.USER, watch.Origin.TORCH)
