"""What a segment's forward hands to its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Saved:
    reached: list[int]  # the positions of the segment's inputs that get a gradient
    names: list[str]  # of the saved tensors, in the forward graph
    exposed: list[int]  # those that share memory with an input or an output, and can be written


@dataclass(frozen=True)
class CompiledBackward:
    run: Callable[..., Sequence[Tensor]]
    saved: Saved

    def after(self, forward: Callable[..., Any]) -> Callable[..., tuple[object, ...] | None]:
        """A plan that gives what `forward` does, and this last: each plan has its own backward."""

        def plan(*inputs: object) -> tuple[object, ...] | None:
            results = forward(*inputs)
            return None if results is None else (*results, self)

        return plan
