"""A CUDA device, as the compiler sees it. Loops become kernels, and all else stays on ATen."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphtap.backends.cuda import render
from graphtap.backends.cuda.driver import Driver, Function
from graphtap.compiler.frontend.ops import GENERIC
from graphtap.compiler.ir.operations import Chain, HostCall, LibraryCall, Loop
from graphtap.compiler.ir.values import Buffer, Object
from graphtap.compiler.target import FusionLimits, KernelSource, ReductionLimits, Target


class DeviceNumber(float):
    """A float that also lies at `address`, where a kernel in a graph reads it on each launch."""

    address: int


class Kernel:
    """A plan calls it as it would an op: with its number of rows, and then its arguments."""

    def __init__(self, name: str, rendered: render.Rendered) -> None:
        self.__name__ = name
        self.geometry = rendered.geometry
        self._are_floats = [isinstance(x, Object) and x.kind is float for x in rendered.arguments]
        words = len(self._are_floats) + sum(self._are_floats)
        self.source = functools.partial(render.function_source, body=rendered.body, words=words)
        self.function: Function

    def __call__(self, rows: int, *arguments: Any) -> None:
        words = []
        for argument, is_float in zip(arguments, self._are_floats):
            if is_float:
                words += [render.bits_of(argument), getattr(argument, "address", 0)]
            else:
                words.append(argument.data_ptr() if isinstance(argument, Tensor) else argument)
        if rows:
            self.function(-(-rows // self.geometry.rows), self.geometry.block, words)


def source_of(kernels: Mapping[str, Kernel]) -> str:
    """The kernels, by the names that they are to have."""
    prelude = Path(__file__).with_name("prelude.h").read_text()
    return "\n\n".join([prelude, *(kernel.source(name) for name, kernel in kernels.items())])


class CudaTarget(Target):
    dtypes = frozenset(render.TYPE_NAMES)
    lowerings = GENERIC
    can_give_up = False
    fusion = FusionLimits(
        loop_statements=80,
        waiting_buffers=3,
        large_buffer=1 << 14,
        epilogue_dtypes=frozenset(),
        chain_length=1,
        chain_weights=0,
        handover_cost=0,
    )
    reductions = ReductionLimits(large=1 << 16, shares=128, block=256, wide_row=1 << 30)

    def __init__(self, driver: Driver) -> None:
        self.device, self.driver = driver.device, driver
        self._functions: dict[str, Function] = {}  # by their source

    def threads(self) -> int:
        return 1

    def is_better_on_aten(self, loop: Loop) -> bool:
        """Eager does not raise for a division by zero here, and its result is not defined."""
        return any(node.divides_integers for s in loop.statements for node in s.expr.walk())

    def render(self, operation: Loop | LibraryCall | Chain, stored: Collection[Buffer]) -> HostCall:
        assert isinstance(operation, Loop)
        rendered = render.render(operation, stored)
        kernel = Kernel("reduction" if any(operation.reduced) else "pointwise", rendered)
        arguments = (x.view if isinstance(x, Buffer) else x for x in rendered.arguments)
        written = [x for x in rendered.arguments if isinstance(x, Buffer) and x in stored]
        return HostCall(kernel, (rendered.rows, *arguments), mutates=[*written], is_kernel=True)

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        """Compiles together those that are new."""
        sources = {kernel: kernel.source("") for kernel in kernels}
        new = {text: kernel for kernel, text in sources.items() if text not in self._functions}
        if new:
            named = {f"{kernel.__name__}{i}": kernel for i, kernel in enumerate(new.values())}
            self._functions.update(zip(new, self.driver.load(source_of(named), list(named))))
        for kernel, text in sources.items():
            kernel.function = self._functions[text]

    def load(self, kernels: Mapping[str, KernelSource]) -> Mapping[str, int]:
        raise AssertionError("a plan launches CUDA's kernels by calls, and has none of its own")

    @property
    def allocator(self) -> Callable[..., Tensor]:
        def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

        return allocate

    def allocate_constants(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)
