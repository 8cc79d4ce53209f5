"""Spares a replay from building objects that the call stores, and then replaces or deletes.

A temporary hook is one, and so is a parameter that `functional_call` swaps in.
"""

from __future__ import annotations

from dataclasses import replace

from graphtap.monitor.state import kinds
from graphtap.monitor.state.containers import base_of
from graphtap.monitor.state.steps import Effect, Step

# The names of effects that neither read a dict nor run any of the program's code.
_BLIND = ("__setitem__", "__delitem__", "__set__", "setattr", "append")


def without_overwritten(effects: list[Effect]) -> list[Effect]:
    """Such a store does what the next effect on its entry does, so the keys keep their order."""
    kept: list[Effect] = []
    following: dict[tuple[int, object], Step] = {}  # by the dict's id, and the key
    for after, step in reversed(effects):
        name = getattr(step.function, "__name__", "")
        if name not in _BLIND:
            following.clear()
        elif name.endswith("item__") and isinstance(step.args[0], dict):
            mapping, key, *item = step.args
            entry = id(mapping), key if type(key) in (str, int) else object()
            if item and entry in following and not kinds.is_plain(item[0]):
                step = following[entry]
            following[entry] = step
            if step.function.__name__ == "__delitem__":  # the entry may now be gone already
                step = replace(step, function=base_of(mapping).pop, args=(mapping, key, None))
        kept.append(Effect(after, step))
    return kept[::-1]
