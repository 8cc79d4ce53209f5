"""The thread's two stacks of torch modes, used directly: entering a mode sets flags that the
program could see.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Stack(NamedTuple):
    length: Callable[[], int]
    at: Callable[[int], object]
    pop: Callable[[], object]
    push: Callable[[Any], None]

    def modes(self) -> list[object]:
        return list(map(self.at, range(self.length())))

    def become(self, modes: list[object]) -> None:
        while self.length():
            self.pop()
        for mode in modes:
            self.push(mode)

    def remove(self, ours: object) -> None:
        """The program may have left modes of its own above or below ours."""
        self.become([mode for mode in self.modes() if mode is not ours])


FUNCTION_MODES = Stack(
    torch._C._len_torch_function_stack,
    torch._C._get_function_stack_at,
    torch._C._pop_torch_function_stack,
    torch._C._push_on_torch_function_stack,
)
DISPATCH_MODES = Stack(
    torch._C._len_torch_dispatch_stack,
    torch._C._get_dispatch_stack_at,
    lambda: torch._C._pop_torch_dispatch_stack(None),
    torch._C._push_on_torch_dispatch_stack,
)


@contextmanager
def without_modes() -> Iterator[None]:
    """Unlike torch's own ways of switching them off, this leaves tensor subclasses working."""
    before = [(stack, stack.modes()) for stack in (FUNCTION_MODES, DISPATCH_MODES)]
    try:
        for stack, _ in before:
            stack.become([])
        yield
    finally:
        for stack, modes in before:
            stack.become(modes)
