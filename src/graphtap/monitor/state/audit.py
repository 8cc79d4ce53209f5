"""Checks that what was taken for new really is: nothing may hold it but the call's own objects,
results and effects.
"""

import gc
import sys
import types
from collections import Counter

import numpy as np
from torch import Tensor

from graphtap.monitor.state import kinds
from graphtap.monitor.state.builder import RecordingBuilder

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


def find_escaped(
    builder: RecordingBuilder, suspects: dict[int, object], holders: list[object]
) -> object:
    """A suspect that something unknown refers to, or None.

    `holders` are ours, and hold what they like.
    """
    for generation in (1, 2):  # perhaps only garbage holds it
        if _find(builder, suspects, holders) is None:
            return None
        gc.collect(generation)
    return _find(builder, suspects, holders)


def _find(builder: RecordingBuilder, suspects: dict[int, object], holders: list[object]) -> object:
    counts = count_references(builder, [suspects, builder.created, *holders])
    for key in suspects:
        is_known = (
            key in builder.tracked
            or key in builder.created
            or isinstance(suspects[key], _IMMUTABLE)
        )
        if (
            not is_known
            and sys.getrefcount(suspects[key]) - 1 > counts[key]
            and not kinds.is_plain(suspects[key])
        ):
            return suspects[key]
    return None


def count_references(builder: RecordingBuilder, roots: list[object]) -> Counter[int]:
    """How many references to each object the roots hold, with written tracked objects and what
    those reach.
    """
    counts: Counter[int] = Counter()
    queue = [
        *roots,
        *(tracked.thing for tracked in builder.tracked.values() if tracked.before is not None),
    ]
    seen = set(map(id, queue))
    while queue:
        holder = queue.pop()
        for part in [holder.base] if type(holder) is np.ndarray else gc.get_referents(holder):
            key = id(part)
            counts[key] += 1
            if key not in seen and key not in builder.tracked and type(part) not in kinds.PLAIN:
                seen.add(key)
                if not (
                    issubclass(type(part), _NOT_ENTERED)
                    or (type(part) is dict and "__builtins__" in part)
                ):
                    queue.append(part)
    return counts
