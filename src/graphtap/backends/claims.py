"""Backends that take only some ops or modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from graphtap.graph.signatures import is_target

if TYPE_CHECKING:
    from torch import fx

Compiler = Callable[["fx.GraphModule", Sequence[object]], Callable[..., object]]


@dataclass(frozen=True)
class Claim:
    compiler: Compiler
    targets: tuple[object, ...]

    def takes(self, target: object) -> bool:
        if isinstance(target, nn.Module):
            return any(
                isinstance(wanted, type) and isinstance(target, wanted) for wanted in self.targets
            )
        return any(is_target(target, wanted) for wanted in self.targets)


def only(backend: Compiler, targets: Iterable[object]) -> Claim:
    """A backend that hands each run of `targets` to `backend`, and the rest to the native one.

    The targets are ATen ops or, with level="module", module classes and torch functions.
    """
    if not callable(backend):
        raise TypeError(
            "only() takes a function of a GraphModule and example "
            f"inputs, not {type(backend).__name__}"
        )
    if isinstance(targets, str) or not isinstance(targets, Iterable) or callable(targets):
        raise TypeError(
            f"only() takes a list of ops or module classes. Did you mean [{targets!r}]?"
        )
    return Claim(backend, tuple(targets))
