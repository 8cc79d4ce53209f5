"""The types of the wires between blocks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphtap.export.blocks import Size, Type
from graphtap.export.numbers import Read

# What is known of a value: a Type; the number itself if it never varies; None if nothing reads it.
Known = Any

PREDICATE = Type("number", torch.bool)
_SYMBOLS = {torch.SymBool: torch.bool, torch.SymInt: torch.int64, torch.SymFloat: torch.float64}


def size_type(size: int | Size) -> Type:
    return Type("size", torch.int32, (size,))


def known_of(thing: Any, sizes: dict[object, Size]) -> Known:
    """Of a fake tensor or a number. `sizes` has the Size of each expression, and gains any new."""

    def size_of(number: Any) -> int | Size:
        if type(number) is int or number.node.expr.is_number:
            return int(number)
        return sizes.setdefault(number.node.expr, Size())

    if isinstance(thing, Tensor):
        return Type("tensor", thing.dtype, tuple(map(size_of, thing.shape)), thing.device)
    if isinstance(thing, Read):
        return Type("number", thing.tensor.dtype)
    if type(thing) not in _SYMBOLS:
        return thing.item() if isinstance(thing, np.generic) else thing
    if not thing.node.expr.free_symbols:
        return thing.node.pytype(thing.node.expr)
    if isinstance(thing, torch.SymInt) and statically_known_true(thing >= 0):
        return size_type(size_of(thing))
    return Type("number", _SYMBOLS[type(thing)])


def joined(first: Known, second: Known, sizes: dict[object, Size], place: object = None) -> Known:
    """What covers both.

    Dimensions that differ in the same way get the same entry in `sizes`, unless a `place` is given
    to tell them apart.
    """
    if first is None or second is None:
        return second if first is None else first
    if not isinstance(first, Type) and repr(first) == repr(second):
        return first
    first, second = _typed(first, like=second), _typed(second, like=first)
    if first.kind == second.kind != "number":
        if (first.dtype, len(first.shape)) != (second.dtype, len(second.shape)):
            raise TypeError("the arms give tensors of different types or ranks")
        shape = tuple(
            a if a == b else sizes.setdefault((a, b) if place is None else (place, dim), Size())
            for dim, (a, b) in enumerate(zip(first.shape, second.shape))
        )
        return first._replace(shape=shape)
    dtypes = [torch.int64 if each.kind == "size" else each.dtype for each in (first, second)]
    return Type("number", torch.promote_types(*dtypes))


def _typed(known: Known, like: Known) -> Type:
    if isinstance(known, Type):
        return known
    if type(known) is int and known >= 0 and isinstance(like, Type) and like.kind == "size":
        return size_type(known)
    dtypes: Mapping[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
    return Type("number", dtypes[type(known)])
