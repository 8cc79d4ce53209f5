"""Ctrl-C, or any signal whose handler raises, can strike between any two instructions, those that
clean up included.

So it waits, or is tidied after.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import walk_tb

import torch

from graphtap import _C
from graphtap.frames import watch
from graphtap.graph import Mode
from graphtap.graph.modes import current_mode
from graphtap.runtime.stacks import DISPATCH_MODES, FUNCTION_MODES
from graphtap.signals import is_interrupt


@contextmanager
def interrupts(*, held: bool) -> Iterator[None]:
    """While they are held, the first signal of each kind that has a handler in Python waits."""
    before = _C.hold_interrupts(held)
    try:
        yield
    finally:
        _C.hold_interrupts(before)


class RestoreOnInterrupt:
    """If an interrupt ends the block, the thread's modes and hooks become what they were when this
    was made.
    """

    def __init__(self, mode: Mode | None = None) -> None:
        self._mode, self._was_watching = mode or current_mode(), _C.is_watching()
        self._stacks = {stack: stack.modes() for stack in (FUNCTION_MODES, DISPATCH_MODES)}
        self._had_overrides = torch._C._is_torch_function_enabled()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and is_interrupt(error):
            self.after(error)

    def after(self, interrupt: BaseException) -> None:
        while _C.is_watching() and not self._was_watching:
            watch.stop()
        # Context managers that were left half way end when they are freed, which must be now and
        # not at any time.
        for frame, _ in reversed(list(walk_tb(interrupt.__traceback__))):
            if watch.origin(frame.f_code.co_filename) is not watch.Origin.USER:
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
        for stack, modes in self._stacks.items():
            stack.become(modes)
        if self._had_overrides:  # from 3.14 on, Ctrl-C can come between `__enter__` and its block
            # One that was never entered turns them on.
            torch._C.DisableTorchFunction().__exit__(None, None, None)
        torch._C._set_grad_enabled(self._mode.grad)
        wanted = dict(self._mode.autocast)
        for device in dict(current_mode().autocast) | wanted:
            torch.set_autocast_enabled(device, device in wanted)
            torch.set_autocast_dtype(device, wanted.get(device) or torch.get_autocast_dtype(device))
