"""Hands the memory of a step's old gradients to the plan that computes its new ones.

Through malloc that goes badly: glibc cannot reuse an aligned block for another of the same size,
so the heap grows, or else its pages are given back and touched again on every step.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

# Eager would use the spares' memory for other tensors meanwhile. They are dropped once such tensors
# have taken this share of their size.
_TOLERATED_SHARE = 0.5

_spares: dict[Hashable, list[Tensor]] = {}
_allowance = 0.0  # the bytes that other tensors may still take


def offer(tensor: Tensor) -> None:
    """The caller has no more use for the tensor. It is kept if nothing else has its memory."""
    global _allowance
    storage = tensor.untyped_storage()
    is_ordinary = tensor.is_cpu and storage.resizable() and not storage.is_shared()
    is_whole = storage.nbytes() == tensor.nbytes and not tensor.storage_offset()
    del storage
    is_plain = not tensor.is_conj() and not tensor.is_neg()
    if is_ordinary and is_whole and is_plain and _references(tensor) == _fewest_references():
        _spares.setdefault((tensor.shape, tensor.stride(), tensor.dtype), []).append(tensor)
        _allowance += _TOLERATED_SHARE * tensor.nbytes


def take_or(
    allocate: Callable[..., Tensor],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
) -> Tensor:
    """An empty tensor on the CPU."""
    alike = _spares.get((shape, strides, dtype))
    if alike and not torch.is_inference_mode_enabled():
        try:
            return alike.pop()
        except IndexError:  # another thread came first
            pass
    make_way(math.prod(shape) * dtype.itemsize)
    return allocate(shape, strides, dtype)


def make_way(size: int) -> None:
    """This many bytes are about to be allocated elsewhere."""
    global _allowance
    _allowance -= size
    if _allowance < 0:
        drop()


def drop() -> None:
    global _allowance
    _allowance = 0.0
    _spares.clear()


def _references(tensor: Tensor) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    in_torch = torch._C._storage_Use_Count(storage._cdata)
    return in_torch, sys.getrefcount(storage), weakref.getweakrefcount(storage)


@functools.cache
def _fewest_references() -> tuple[int, int, int]:
    return _references(torch.empty(1, device="cpu"))
