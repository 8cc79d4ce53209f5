"""What a replay has changed so far, so that it can be undone and the program itself can run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphtap.graph import Mode
from graphtap.graph.modes import switched


class Journal:
    """Most stay empty, and every call makes one, so it has no `__init__`."""

    _undo: list[Callable[[], object]] | None = None
    _mode: AbstractContextManager[None] | None = None

    def _on_undo(self, function: Callable[..., object], *args: object) -> None:
        self._undo = self._undo or []
        self._undo.append(partial(function, *args))

    def save_tensors(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            version = None if tensor.is_inference() else tensor._version
            self._on_undo(_restore, tensor, alias := tensor.detach(), alias.clone(), version)

    def save_generators(self, *generators: Any) -> None:
        """torch's, Python's and numpy's, and for a device, its default one."""
        for generator in generators:
            if isinstance(generator, torch.device):
                module = torch.get_device_module(generator)
                self._on_undo(module.set_rng_state, module.get_rng_state(generator), generator)
            elif hasattr(generator, "getstate"):
                self._on_undo(generator.setstate, generator.getstate())
            elif hasattr(generator, "get_state"):
                self._on_undo(generator.set_state, generator.get_state())
            else:
                self._on_undo(
                    setattr, generator.bit_generator, "state", generator.bit_generator.state
                )

    def switch(self, ambient: Mode, mode: Mode) -> None:
        self.leave_mode()
        if mode != ambient:
            (switch := switched(ambient, mode)).__enter__()
            self._mode = switch  # only now, since Ctrl-C may come first

    def leave_mode(self) -> None:
        if mode := self._mode:
            self._mode = None
            mode.__exit__(None, None, None)

    def undo(self) -> None:
        self.leave_mode()
        while self._undo:
            self._undo.pop()()


def _restore(tensor: Tensor, target: Tensor, saved: Tensor, version: int | None) -> None:
    with torch.inference_mode(version is None):
        if target.layout is torch.strided and (tensor.shape, tensor.stride()) != (
            target.shape,
            target.stride(),
        ):
            # At other sizes than were recorded, resize_() or out= did change the shape.
            tensor.data = target
        overwrite(target, saved)
    if version is not None:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def overwrite(target: Tensor, source: Tensor) -> None:
    for dim, stride in enumerate(target.stride() if target.layout is torch.strided else ()):
        if stride == 0 and target.size(dim) > 1:  # copy_ refuses to write an element twice
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)


def versions_after(bumps: tuple[int, ...], tensors: tuple[Tensor, ...]) -> list[int]:
    return [tensor._version + count for tensor, count in zip(tensors, bumps)]
