"""The statistics of each tensor that `values=True` keeps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from graphtap.graph import Stats, Value

_MOST_PENDING = 4096
_NOT_FINITE = (torch.isnan, torch.isposinf, torch.isneginf)


class Statistics:
    """An accelerator computes its own. They are fetched together, since each fetch waits."""

    def __init__(self) -> None:
        self._pending: dict[torch.device, dict[Value, Tensor]] = {}

    def measure(self, value: Value, tensor: Tensor) -> None:
        if not _holds_numbers(tensor):
            return
        with _unseen():
            numbers = tensor.abs() if tensor.is_complex() else tensor
            if tensor.is_cpu or not tensor.numel():
                value.stats = _on_host(numbers)
                return
            pending = self._pending.setdefault(tensor.device, {})
            pending[value] = _on_device(numbers)
        if len(pending) >= _MOST_PENDING:
            self.fetch()

    def fetch(self) -> None:
        while self._pending:
            _, pending = self._pending.popitem()
            with _unseen():
                rows = torch.stack([*pending.values()]).tolist()
            for value, (count, low, high, mean, spread, *others) in zip(pending, rows):
                figures = (low, high, mean, spread) if count else (None, None, None, None)
                value.stats = Stats(*figures, *map(int, others))


@contextmanager
def _unseen() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


def _holds_numbers(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return is_plain and not is_special and torch._C._has_storage(tensor)


def _on_host(tensor: Tensor) -> Stats:
    if not tensor.numel():
        return Stats(None, None, None, None, 0, 0, 0)
    numbers = tensor.double()
    counts = [int(test(numbers).sum()) for test in _NOT_FINITE]
    finite = numbers[numbers.isfinite()] if any(counts) else numbers
    if not finite.numel():
        return Stats(None, None, None, None, *counts)
    figures = finite.min(), finite.max(), finite.mean(), finite.std(correction=0)
    low, high, mean, spread = map(float, figures)
    return Stats(low, high, mean, spread, *counts)


def _on_device(tensor: Tensor) -> Tensor:
    """How many elements are finite, and then the fields of `Stats`. No size depends on the data."""
    numbers = tensor.float() if tensor.is_mps else tensor.double()  # which MPS does not have
    is_finite = numbers.isfinite()
    count = is_finite.sum()
    low = numbers.where(is_finite, torch.inf).min()
    high = numbers.where(is_finite, -torch.inf).max()
    mean = numbers.where(is_finite, 0).sum() / count
    spread = ((numbers - mean).where(is_finite, 0).square().sum() / count).sqrt()
    others = (test(numbers).sum() for test in _NOT_FINITE)
    return torch.stack(
        [each.to(numbers.dtype) for each in (count, low, high, mean, spread, *others)]
    )
