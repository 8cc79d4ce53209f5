"""What a replay has changed so far, so that it can be undone and the program itself can run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphtap.graph import Mode
from graphtap.graph.modes import switched
from graphtap.monitor.state.gradients import empty_gradient, is_worth_emptying
from graphtap.runtime import spares


class Journal:
    """Most stay empty, and every call makes one, so it has no `__init__`."""

    _undo: list[partial[object]] | None = None
    _mode: AbstractContextManager[None] | None = None
    _emptied: Sequence[tuple[Tensor, weakref.ref[Tensor]]] = ()
    _written_early: Sequence[Tensor] = ()

    def _on_undo(self, function: Callable[..., object], *args: object) -> None:
        self._undo = self._undo or []
        self._undo.append(partial(function, *args))

    def save_tensors(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            version = None if tensor.is_inference() else tensor._version
            self._on_undo(_restore, tensor, alias := tensor.detach(), alias.clone(), version)

    def restore_on_error(self, *tensors: Tensor) -> None:
        """Which of the saved tensors an error from now on must find unwritten."""
        self._written_early = tensors

    def empty_gradients(self, *tensors: Tensor) -> None:
        """Frees the memory of gradients that the program would discard unread if it ran again."""
        self._emptied = emptied = []
        for tensor in filter(is_worth_emptying, tensors):
            assert tensor.grad is not None
            emptied.append((tensor, weakref.ref(tensor.grad)))
            self._on_undo(_refill_gradient, tensor, tensor.grad.stride())
            spares.offer(empty_gradient(tensor))

    def end_in_error(self) -> None:
        """For a call that ends in an exception, and has neither run again nor had its effects."""
        early = set(map(id, self._written_early))
        for undo in self._undo or []:
            if undo.func is _restore and id(undo.args[0]) in early:
                undo()
        spares.drop()
        for tensor, gradient in self._emptied:
            if tensor.grad is gradient():
                tensor.grad = None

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


def _refill_gradient(tensor: Tensor, strides: tuple[int, ...]) -> None:
    """With zeros that can be added to, in case Ctrl-C comes before the program discards them."""
    spares.drop()
    if (gradient := tensor.grad) is not None:
        gradient.data = gradient.new_empty_strided(gradient.shape, strides).zero_()


def overwrite(target: Tensor, source: Tensor) -> None:
    for dim, stride in enumerate(target.stride() if target.layout is torch.strided else ()):
        if stride == 0 and target.size(dim) > 1:  # copy_ refuses to write an element twice
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)


def versions_after(bumps: tuple[int, ...], tensors: tuple[Tensor, ...]) -> list[int]:
    return [tensor._version + count for tensor, count in zip(tensors, bumps)]
