"""Computes a plan's constants with ATen, from its blobs and its frozen inputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from graphtap.compiler.passes.arena import ALIGNMENT
from graphtap.compiler.plan import (
    Constants,
    Defined,
    Definition,
    Evaluation,
    FrozenInput,
    LaidOut,
    TensorLayout,
    ViewOfDefined,
)
from graphtap.compiler.target import Target
from graphtap.errors import GraphtapError
from graphtap.graph.trees import leaves, map_tree


def conform(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """The tensor with exactly these strides."""
    if all(n == 1 or ours == theirs for n, ours, theirs in zip(shape, tensor.stride(), strides)):
        return tensor.as_strided(shape, strides)
    return _fill(
        torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device), tensor
    )


def repair(
    name: str,
    dtype: torch.dtype,
    is_addressed: bool,
    result: object,
    shape: Sequence[int],
    strides: Sequence[int],
) -> object:
    """Called on an op's result that is not laid out as its meta function promised."""
    if isinstance(result, torch.Tensor) and result.shape == shape and result.dtype is dtype:
        return conform(result, shape, strides)
    if not is_addressed:
        return result
    found = (
        f"{result.dtype}{list(result.shape)}" if isinstance(result, torch.Tensor) else repr(result)
    )
    cause = f"the op gave {found}, but its meta function promised {dtype}{list(shape)}"
    raise GraphtapError(
        cause, place=name, remedy="Correct its meta function, or use the reference backend"
    )


def _fill(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    distinct = tuple(slice(None) if stride else slice(1) for stride in destination.stride())
    destination[distinct].copy_(source[distinct])
    return destination


def _bytes(layout: TensorLayout) -> int:
    if 0 in layout.shape:
        return 0
    last = sum((n - 1) * stride for n, stride in zip(layout.shape, layout.strides))
    return (last + 1) * layout.dtype.itemsize


def _reads(definition: Definition) -> list[Defined]:
    if isinstance(definition, Evaluation):
        return leaves((definition.args, definition.kwargs), Defined)
    return [definition.source] if isinstance(definition, LaidOut) else []


class Folder:
    """Called with a plan's inputs, it gives the constants, none of which keeps an input alive."""

    def __init__(
        self, constants: Constants, target: Target, resolve: Callable[[object], object]
    ) -> None:
        self._constants, self._target, self._resolve = constants, target, resolve

    def __call__(self, *inputs: object) -> tuple[torch.Tensor, ...]:
        definitions = self._constants.definitions
        last_use = {
            x.index: at for at, definition in enumerate(definitions) for x in _reads(definition)
        }
        values: dict[int, object] = {}
        with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            results = self._allocate()
            for at, definition in enumerate(definitions):
                values[at] = self._compute(definition, values, inputs, results.get(at))
                for spent in {x.index for x in _reads(definition) if last_use[x.index] == at}:
                    del values[spent]
        return tuple(results.values())

    def _allocate(self) -> dict[int, torch.Tensor]:
        """Side by side, in one block."""
        layouts = self._constants.results
        sizes = [_bytes(layout) for layout in layouts.values()]
        *starts, total = itertools.accumulate(
            (size + -size % ALIGNMENT for size in sizes), initial=0
        )
        memory = self._target.allocate_constants(total)
        return {
            index: memory[start : start + size]
            .view(layout.dtype)
            .as_strided(layout.shape, layout.strides)
            for (index, layout), start, size in zip(layouts.items(), starts, sizes)
        }

    def _compute(
        self,
        definition: Definition,
        values: dict[int, object],
        inputs: Sequence[object],
        out: torch.Tensor | None,
    ) -> object:
        if isinstance(definition, FrozenInput):
            return _as_tensor(inputs[definition.position]).detach()
        if isinstance(definition, Evaluation):
            return self._evaluate(definition, values, out)
        tensor, layout = _as_tensor(values[definition.source.index]), definition.layout
        if tensor.shape != layout.shape or tensor.dtype != layout.dtype:
            found, promised = (f"{x.dtype}{list(x.shape)}" for x in (tensor, layout))
            raise ValueError(f"{definition.name} is {found}, not {promised}")
        return conform(tensor, layout.shape, layout.strides) if out is None else _fill(out, tensor)

    def _evaluate(
        self, evaluation: Evaluation, values: dict[int, object], out: torch.Tensor | None
    ) -> object:
        def argument(x: object) -> object:
            if isinstance(x, ViewOfDefined):
                base = _as_tensor(values[x.index])
                return base.as_strided(x.shape, x.strides, base.storage_offset() + x.offset)
            return values[x.index] if isinstance(x, Defined) else self._resolve(x)

        function, layout = self._resolve(evaluation.function), evaluation.layout
        assert callable(function)
        args, kwargs = map_tree(argument, (evaluation.args, evaluation.kwargs))
        if layout is None:
            return function(*args, **kwargs)
        if out is None:
            out = torch.empty(layout.shape, dtype=layout.dtype, device=self._target.device)
        function(*args, **kwargs, out=out)
        return out


def _as_tensor(value: object) -> torch.Tensor:
    assert isinstance(value, torch.Tensor)
    return value
