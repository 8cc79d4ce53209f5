"""What graphtap relies on in torch beyond its public API, and what differs between its versions."""

from types import FunctionType
from typing import Any

import torch


def undispatched(function: Any, kinds: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """A call that runs the body of one of torch's Python functions, though a function mode is on."""
    if redispatch := getattr(torch.overrides, "redispatch_function", None):  # which torch 2.10 lacks
        return redispatch, (function, kinds, args, kwargs), {}
    # `callable` is a builtin that the monitor knows, and says no to every tensor and tuple.
    space = function.__globals__ | dict.fromkeys(["has_torch_function", "has_torch_function_unary"], callable)
    return FunctionType(function.__code__, space, argdefs=function.__defaults__), args, kwargs
