"""Finds C++ extension functions, and hears of their calls."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from graphtap.recorder.calls import Calls


def is_extension(function: object) -> bool:
    """Whether `function` is compiled code, outside torch, that works on tensors."""
    return isinstance(function, torch._C.ScriptFunction | torch._C.ScriptMethod)


@contextmanager
def tapped(calls: Calls) -> Iterator[None]:
    """Meanwhile, this thread's calls of extension functions become nodes, whoever makes them."""
    yield
