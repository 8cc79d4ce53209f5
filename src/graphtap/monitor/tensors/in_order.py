"""The target of a call that uses no tensor of the graph, and yet has to keep its place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False, frozen=True)
class InOrder:
    """No call moves across it. Unless its node is irreversible, making it twice does no harm."""

    name: str
    action: Callable[[], object]

    def __call__(self) -> None:
        self.action()
