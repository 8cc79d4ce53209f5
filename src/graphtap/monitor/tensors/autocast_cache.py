"""Autocast casts a weight once for its whole block, and goes on using that cast after the weight
has changed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from graphtap.graph import Node, Value
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.steps import Step


class WeightsUnderAutocast:
    """Follows the weights that the call itself writes between two uses.

    A replay's blocks are not the program's.
    """

    def __init__(self, builder: RecordingBuilder) -> None:
        self._builder = builder
        self._used: set[Value] = set()
        self._cached: set[Value] = set()
        self._changed: set[Value] = set()  # after a use
        self._stale: set[Value] = set()  # after a use whose cast is still cached

    def cache_cleared(self) -> None:
        self._cached.clear()
        self._stale.clear()

    def recorded(self, node: Node) -> None:
        if node.mode.autocast and node.kind == "op" and self._builder.strict:
            weights = {
                value.root
                for value in node.inputs
                if value.requires_grad and value.dtype is torch.float32
            }
            casts = any(
                value.dtype not in (torch.float32, None)
                for op in node.inner
                for value in op.outputs
            )
            if casts and weights:
                self._cast(node, weights)
        written = {value.root for value in node.writes} if self._used else set()
        self._changed |= written & self._used
        self._stale |= written & self._cached

    def _cast(self, node: Node, weights: set[Value]) -> None:
        if torch.is_autocast_cache_enabled():
            if weights & self._stale:
                self._builder.refuse(
                    "the program changes a weight whose cast autocast has cached, and uses it again"
                )
            self._cached |= {weight for weight in weights if weight.node.target is None}
        if weights & self._changed:
            node.target = partial(_without_cache, node.target)
        self._used |= {weight for weight in weights if weight.node.target is None}


def _without_cache(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def guard_cached_casts(builder: RecordingBuilder, tensors: dict[Step, Tensor]) -> None:
    """A replay casts anew.

    So while the caller's block keeps the casts of this recording, the weights must stay.
    """
    weights = {step: tensor for step, tensor in tensors.items() if _is_cached(tensor)}
    if not weights or not torch.is_autocast_cache_enabled():
        return
    with torch.inference_mode(False), torch.enable_grad():
        witness = next(iter(weights.values())).detach().new_ones(1, 1).requires_grad_()
        torch.mm(witness, witness)
    if _is_in_cache(witness):
        args = witness, _versions(*weights.values()), *weights
        builder.guard(_are_casts_fresh, args, True, "the weights whose casts autocast has cached")


def _is_cached(tensor: Tensor) -> bool:
    is_weight = tensor.requires_grad and tensor.is_leaf and not tensor.is_inference()
    return (
        is_weight
        and tensor.dtype is torch.float32
        and torch.is_autocast_enabled(tensor.device.type)
    )


def _is_in_cache(witness: Tensor) -> bool:
    """Its cast's history refers to it until the cache is cleared."""
    return bool(witness._use_count() > 1)  # type: ignore[attr-defined]


def _versions(*weights: Tensor) -> tuple[int, ...]:
    return tuple([weight._version for weight in weights])


def _are_casts_fresh(witness: Tensor, versions: tuple[int, ...], *weights: Tensor) -> bool:
    return not _is_in_cache(witness) or _versions(*weights) == versions
