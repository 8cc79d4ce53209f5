"""What the monitor produces.

Guards, effects and the building of results are all lists of one thing: the Step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

import torch

from graphtap.frames import cpython
from graphtap.graph import Graph, Node, Source, Value

ANYTHING: object = object()


@dataclass(eq=False, slots=True, repr=False)
class Step:
    """A call to make at replay.

    An argument is a constant, a graph Value, or an earlier Step, meaning its result.
    """

    function: Callable[..., object]
    args: tuple[object, ...] = ()
    expected: object = ANYTHING  # any other result is a miss
    path: str = ""  # what is read, as the user would write it
    # While this, or a set's size, is unchanged, so is the result.
    watch: dict[object, object] | set[object] | type | None = None
    position: tuple[CodeType, int] | None = None
    keywords: tuple[str, ...] = ()  # name the last arguments

    @property
    def source(self) -> Source | None:
        return source_at(self.position)

    def __repr__(self) -> str:
        return self.path or f"<{getattr(self.function, '__name__', 'step')}>"


def values_in(operands: Sequence[object]) -> list[Value]:
    """The Values that these operands are built from."""
    found, seen, pending = list[Value](), set[Step](), list(operands)
    while pending:
        operand = pending.pop()
        if type(operand) is Value:
            found.append(operand)
        elif type(operand) is Step and operand not in seen:
            seen.add(operand)
            pending += operand.args
    return found


def source_at(position: tuple[CodeType, int] | None) -> Source | None:
    return Source(position[0].co_filename, *cpython.position(*position)) if position else None


def _given() -> None:
    """Stands for what the caller passes."""


PROGRAM, ARGS, KWARGS = (Step(_given, path=name) for name in ("program", "args", "kwargs"))


class TensorType(NamedTuple):
    """What is guarded about a tensor. None stands for any size."""

    path: str
    cls: type
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Effect(NamedTuple):
    after: int  # how many of the graph's nodes had run
    step: Step


@dataclass(eq=False)
class Recording:
    """All that it takes to repeat a call without running it."""

    graph: Graph
    guards: list[Step]
    tensor_types: dict[Step, TensorType]  # of the tensors that the last guards check together
    sources: dict[Value, object]  # where each outside value is found: a Step, or the object itself
    effects: list[Effect]
    result: object
    generators: list[object] = field(default_factory=list)  # Python's and numpy's, as operands
    # The tensor subclasses that it reads, but for those without a version counter.
    subclasses: list[Step] = field(default_factory=list)
    # Builds what each Function's forward set on ctx.
    contexts: dict[Node, Step] = field(default_factory=dict)
    # Caught errors: the type, perhaps the message.
    failures: dict[Node, tuple[object, ...]] = field(default_factory=dict)
    # How far calls move outside version counters.
    bumps: dict[Node, Counter[Value]] = field(default_factory=dict)
    # No call may move across one of these.
    clock_reads: set[Node] = field(default_factory=set)
    # For a backward, the memory that the program writes after it, and a replay before it.
    written_early: dict[Node, set[Value]] = field(default_factory=dict)
    differentiates: bool = False  # backward is in the graph, so autograd is not needed to replay it
    # It reads and then changes something that all callers share, as a counter is.
    updates_state: bool = False
