"""Checks that what was taken for new really is: nothing may hold it but the call's own objects, results and effects."""

import gc
import sys
import types
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from graphtap.monitor import kinds
from graphtap.monitor.world import World

_NOT_ENTERED = (type, types.ModuleType)
_IMMUTABLE = (
    tuple,
    frozenset,
    slice,
    super,
    Tensor,
    types.MethodType,
    types.MappingProxyType,
    types.BuiltinFunctionType,
    *_NOT_ENTERED,
)


def stranger(world: World, suspects: dict[int, Any], holders: list[Any]) -> Any:
    """A suspect that something unknown refers to, or None. `holders` are ours, and hold what they like."""
    for generation in (1, 2):  # perhaps only garbage holds it
        if _find(world, suspects, holders) is None:
            return None
        gc.collect(generation)
    return _find(world, suspects, holders)


def _find(world: World, suspects: dict[int, Any], holders: list[Any]) -> Any:
    counts = count_references(world, [suspects, world.born, *holders])
    for key in suspects:
        is_known = key in world.old or key in world.born or isinstance(suspects[key], _IMMUTABLE)
        if not is_known and sys.getrefcount(suspects[key]) - 1 > counts[key] and not kinds.is_plain(suspects[key]):
            return suspects[key]
    return None


def count_references(world: World, roots: list[Any]) -> Counter[int]:
    """How often each object is referred to by the roots, by old objects that were written, and by what those reach."""
    counts: Counter[int] = Counter()
    queue = [*roots, *(old.thing for old in world.old.values() if old.before is not None)]
    seen = set(map(id, queue))
    while queue:
        holder = queue.pop()
        for part in [holder.base] if type(holder) is np.ndarray else gc.get_referents(holder):
            key = id(part)
            counts[key] += 1
            if key not in seen and key not in world.old and type(part) not in kinds.PLAIN:
                seen.add(key)
                if not (issubclass(type(part), _NOT_ENTERED) or (type(part) is dict and "__builtins__" in part)):
                    queue.append(part)
    return counts
