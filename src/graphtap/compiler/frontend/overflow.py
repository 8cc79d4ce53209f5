"""Eager raises for a number that overflows its new dtype. A kernel would make it infinite."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch._ops import OpOverload

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.expressions import apply, cast, checked
from graphtap.compiler.ir.values import Object, View
from graphtap.graph.trees import leaves

NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float32)  # the narrowest first
# ATen makes a tensor of the second operand of arithmetic, and converts that without a check.
UNCHECKED_ARGUMENT = "other"


def check_numbers(
    b: Builder, args: Sequence[object], kwargs: Mapping[str, object], results: object
) -> None:
    """Makes the plan give up if a float that varies by call does not fit the op's results."""
    if not b.target.can_give_up:
        return
    assert isinstance(b.node.target, OpOverload)
    dtypes = {x.dtype for x in leaves(results, View)}
    dtype = next((dtype for dtype in NARROW_FLOATS if dtype in dtypes), None)
    names = (argument.name for argument in b.node.target._schema.arguments)
    arguments = {**dict(zip(names, args)), **kwargs, UNCHECKED_ARGUMENT: None}
    for number in leaves(arguments, Object):
        if dtype and number.kind is float:
            b.once(("fits", number, dtype), functools.partial(_check_fits, b, number, dtype))


def _check_fits(b: Builder, number: Object, dtype: torch.dtype) -> View:
    size = apply("abs", cast(number, torch.float64))
    overflows = (size > torch.finfo(dtype).max) & (size < math.inf)
    return b.pointwise(checked(size, ~overflows), shape=())
