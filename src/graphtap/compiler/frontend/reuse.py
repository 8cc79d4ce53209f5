"""Common subexpression elimination, and rematerialisation where keeping a result costs more.

It compares lowered values, not nodes, so two chains of views that end alike are one argument.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from graphtap.compiler.ir.sizes import Polynomial, hint
from graphtap.compiler.ir.values import Object, View
from graphtap.graph.trees import all_leaves, leaves

# A result of LARGE elements is computed again rather than kept for more than FAR operations, as
# activation checkpointing intends.
FAR, LARGE = 32, 1 << 16


def call_key(op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Hashable:
    """Equal for two calls of a pure op that give the same results."""
    lengths = tuple(len(arg) if isinstance(arg, list | tuple) else -1 for arg in args)
    return op, tuple(map(_identity, all_leaves((args, kwargs)))), lengths, tuple(kwargs)


def _identity(value: object) -> Hashable:
    """Tells apart 1, 1.0 and True, and 0.0 and -0.0."""
    return value if isinstance(value, View | Object | Polynomial) else repr(value)


class AvailableResults:
    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[object, int]] = {}

    def add(self, key: Hashable, result: object, now: int) -> None:
        self._results[key] = (result, now)

    def find(self, key: Hashable, now: int) -> object | None:
        """An earlier call's result, if it is worth keeping until `now`, by the builder's clock."""
        result, made = self._results.get(key, (None, now))
        return None if now - made > FAR and _is_large(result) else result


def _is_large(result: object) -> bool:
    return any(not view.is_constant and hint(view.numel) >= LARGE for view in leaves(result, View))
