"""Autocast casts a weight once for its whole block, and goes on using that cast after the weight has changed."""

from __future__ import annotations

import torch
from torch import Tensor

from graphtap.monitor.steps import Step
from graphtap.monitor.world import World


def guard_cached_casts(world: World, tensors: dict[Step, Tensor]) -> None:
    """A replay casts anew. So while the caller's block keeps the casts of this recording, the weights must stay."""
    weights = {step: tensor for step, tensor in tensors.items() if _is_cached(tensor)}
    if not weights or not torch.is_autocast_cache_enabled():
        return
    with torch.inference_mode(False), torch.enable_grad():
        witness = next(iter(weights.values())).detach().new_ones(1, 1).requires_grad_()
        torch.mm(witness, witness)
    if _is_in_cache(witness):
        args = witness, _versions(*weights.values()), *weights
        world.guard(_are_casts_fresh, args, True, "the weights whose casts autocast has cached")


def _is_cached(tensor: Tensor) -> bool:
    is_weight = tensor.requires_grad and tensor.is_leaf and not tensor.is_inference()
    return is_weight and tensor.dtype is torch.float32 and torch.is_autocast_enabled(tensor.device.type)


def _is_in_cache(witness: Tensor) -> bool:
    """Its cast's history refers to it until the cache is cleared."""
    return bool(witness._use_count() > 1)  # type: ignore[attr-defined]


def _versions(*weights: Tensor) -> tuple[int, ...]:
    return tuple([weight._version for weight in weights])


def _are_casts_fresh(witness: Tensor, versions: tuple[int, ...], *weights: Tensor) -> bool:
    return not _is_in_cache(witness) or _versions(*weights) == versions
