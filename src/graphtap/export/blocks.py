"""A graph with regions, as straight blocks and the wires between them.

Converters take only straight programs. So all the blocks are traced and converted side by side, as
one program with many inputs and outputs, and each format then nests them in its own ops.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from graphtap.export.numbers import Read
from graphtap.graph import Node, Value


@dataclass(eq=False)
class Size:
    """An open size. Dimensions that have the same one are equal."""

    name: str = ""  # the user's, if it is an input's


class Type(NamedTuple):
    """A number crosses a wire as a tensor of no dimensions, and a size as a tensor that long."""

    kind: Literal["tensor", "number", "size"]
    dtype: torch.dtype
    shape: tuple[int | Size, ...] = ()
    device: torch.device | None = None


@dataclass(eq=False)
class Wire:
    type: Type


class Input(NamedTuple):
    value: Value
    wire: Wire
    example: Value  # the tensor on the wire, with a name for each open dimension


class Output(NamedTuple):
    source: Any  # a Value, a number, or None for zeros
    wire: Wire


class Copy(NamedTuple):
    """From here on, `value` is another name for `source`."""

    value: Value
    source: Any


@dataclass(eq=False)
class Block:
    """It changes none of its inputs. A tensor that it writes is one of its outputs."""

    inputs: list[Input] = field(default_factory=list)
    steps: list[Node | Copy] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    written: set[Value] = field(default_factory=set)  # among the inputs' values


class Body(NamedTuple):
    steps: list[Block | Cond | Loop]
    results: list[Wire]


@dataclass(eq=False)
class Cond:
    node: Node
    predicate: Wire
    bodies: tuple[Body, Body]
    outputs: list[Wire]


@dataclass(eq=False)
class Loop:
    """The first of its body's results is the next predicate."""

    node: Node
    predicate: Wire
    bodies: tuple[Body]
    outputs: list[Wire]
    initial: list[Wire]
    parameters: list[Wire]


def blocks_of(body: Body) -> Iterator[Block]:
    """In the order of the traced program's inputs. The first block takes those of the file."""
    for step in body.steps:
        if isinstance(step, Block):
            yield step
        else:
            for inner in step.bodies:
                yield from blocks_of(inner)


def by_block(body: Body, items: Any, side: Literal["inputs", "outputs"]) -> dict[Block, list[Any]]:
    """Deals out the traced program's inputs or outputs."""
    rest = iter(items)
    return {block: [next(rest) for _ in getattr(block, side)] for block in blocks_of(body)}


def packed(thing: Any, type: Type) -> Tensor:
    """What goes on a wire, in memory of its own."""
    if thing is None:
        shape = [size if isinstance(size, int) else 1 for size in type.shape]
        return torch.zeros(shape, dtype=type.dtype, device=type.device)
    if type.kind == "size":
        return torch.zeros(thing, dtype=type.dtype)
    if type.kind == "number" and not isinstance(thing, Read):
        return torch.scalar_tensor(thing, dtype=type.dtype)
    tensor: Tensor = thing.tensor.to(type.dtype) if isinstance(thing, Read) else thing
    for size, wanted in zip(tensor.shape, type.shape):
        if isinstance(wanted, int):
            torch._check(size == wanted)
    return tensor.clone(memory_format=torch.contiguous_format)


def unpacked(tensor: Tensor, type: Type) -> object:
    if type.kind == "tensor":
        return tensor
    return tensor.shape[0] if type.kind == "size" else Read(tensor)
