"""Eager raises for a number that overflows the dtype that it is converted to. A kernel would make it infinite."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from .builder import Builder
from .expressions import apply, cast, checked
from .values import Object, View, leaves

NARROW_FLOATS = (torch.bfloat16, torch.float32)  # the narrower first
# ATen makes a tensor of the second operand of arithmetic, and converts that without a check.
UNCHECKED_ARGUMENT = "other"


def check_numbers(b: Builder, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> None:
    """Makes the plan give up if one of the op's floats that vary from call to call does not fit its results."""
    assert isinstance(b.node.target, OpOverload)
    dtypes = {x.dtype for x in leaves(results) if isinstance(x, View)}
    dtype = next((dtype for dtype in NARROW_FLOATS if dtype in dtypes), None)
    names = (argument.name for argument in b.node.target._schema.arguments)
    arguments = {**dict(zip(names, args)), **kwargs, UNCHECKED_ARGUMENT: None}
    for number in leaves(arguments):
        if dtype and isinstance(number, Object) and number.kind is float and ("fits", number, dtype) not in b.memo:
            size = apply("abs", cast(number, torch.float64))
            overflows = (size > torch.finfo(dtype).max) & (size < math.inf)
            b.memo["fits", number, dtype] = b.pointwise(checked(size, ~overflows), shape=())
