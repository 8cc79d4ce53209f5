"""Lets plans share their packed weights, as those for a prompt and for a token do.

Weights are compared by their bytes. Their source and its version would not do, since a change
through `.data` leaves no trace there.
"""

from __future__ import annotations

import weakref

import torch

SAMPLES = 256

_alive: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()


def shared(packed: torch.Tensor) -> torch.Tensor:
    """An equal tensor that a plan already has, or else this one, which must be contiguous."""
    content = _words(packed)
    sample = content[:: len(content) // SAMPLES | 1]
    key = (packed.device, packed.dtype, packed.shape, hash(tuple(sample.tolist())))
    known = _alive.get(key)
    if known is not None and torch.equal(_words(known), content):
        return known
    _alive[key] = packed
    return packed


def _words(packed: torch.Tensor) -> torch.Tensor:
    return packed.view(-1).view(torch.int32)
