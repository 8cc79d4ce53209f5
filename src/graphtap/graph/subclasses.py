"""Tensor subclasses that follow torch's flattening protocol, and so keep their data in other
tensors.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from graphtap.graph.trees import attributes_of, leaves, named_leaves, take_apart

_ORDINARY = (Tensor, nn.Parameter)


def is_subclass(thing: object) -> bool:
    """torch's own, such as DTensor, do not count: its C++ acts for them, out of sight."""
    cls = type(thing)
    if cls in _ORDINARY or not issubclass(cls, Tensor) or not hasattr(cls, "__tensor_flatten__"):
        return False
    owner = next(base for base in cls.__mro__ if "__torch_dispatch__" in vars(base))
    return owner.__module__.partition(".")[0] != "torch"


def subclasses_in(tree: object) -> list[Tensor]:
    return [tensor for tensor in leaves(tree, Tensor) if is_subclass(tensor)]


def inner_tensors(
    tensor: Tensor, path: str = "", within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Tensor]]:
    """The tensors among its attributes, to any depth, with their paths. It runs none of the class's
    code.
    """
    within += (id(tensor),)
    for name, inner in named_leaves(take_apart(attributes_of(tensor)), Tensor, path):
        if id(inner) not in within:
            yield name, inner
            if is_subclass(inner):
                yield from inner_tensors(inner, name, within)


def unflatten(
    cls: Any,
    inner: dict[str, Tensor],
    context: object,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> object:
    """The target of a node that makes an instance of `cls`, where a graph needs it whole."""
    return cls.__tensor_unflatten__(inner, context, shape, strides)
