"""Draws the very numbers that `bernoulli` does on the CPU, several times as fast.

That is where ATen takes them one by one from torch's generator. Elsewhere it has MKL draw them,
from a stream of MKL's own, and they are left to it.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from graphtap import _C
from graphtap.runtime.threads import is_alone

_DTYPES = (torch.float32, torch.bfloat16)
_STATE_BYTES = 24 + 624 * 8  # of `State` in csrc/noise.cpp


def draw_quickly(like: Tensor, chance: object, state: Tensor) -> Tensor | None:
    """`bernoulli(like, chance)` from the default generator, which is in this state. Or None.

    Setting the generator's state would undo another thread's draws, so no other may be running.
    """
    if type(chance) is not float or not 0 < chance < 1:
        return None
    if like.dtype not in _DTYPES or not like.is_contiguous() or like.numel() == 0:
        return None
    if not _agrees_with_aten(like.dtype) or not is_alone():
        return None
    noise, after = torch.empty_like(like, memory_format=torch.contiguous_format), state.clone()
    is_drawn = _fill(noise, chance, after)
    if not is_drawn or not torch.equal(torch.default_generator.get_state(), state):
        return None
    torch.default_generator.set_state(after)
    return noise


def _fill(noise: Tensor, chance: float, state: Tensor) -> bool:
    """Advances the state too."""
    threshold = math.ceil(math.ldexp(chance, 53))
    return state.nbytes >= _STATE_BYTES and _C.draw_noise(
        state.data_ptr(), noise.data_ptr(), noise.numel(), noise.element_size(), threshold
    )


@functools.cache
def _agrees_with_aten(dtype: torch.dtype) -> bool:
    generator, ours = torch.Generator("cpu"), torch.empty(1 << 13, dtype=dtype, device="cpu")
    state = generator.get_state()
    theirs = torch.ops.aten.bernoulli.p(ours, 0.3, generator=generator)
    is_drawn = _fill(ours, 0.3, state)
    return is_drawn and torch.equal(ours, theirs) and torch.equal(state, generator.get_state())
