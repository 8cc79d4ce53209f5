"""Runs a stretch as a CUDA graph, which knows its tensors only by their addresses.

An input that stays at one address, as a weight does, is used where it is. Any other is copied in,
and outputs are copied out to tensors that belong to the caller. So nothing in the pool is alive
between two launches, and all of a device's graphs share the same memory.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphtap.backends.cuda.driver import Driver
from graphtap.backends.cuda.target import DeviceNumber
from graphtap.signals import reraise_interrupt

MOST_CAPTURES = 12  # of one stretch, for other sizes and for inputs that have moved
MOST_SIGHTINGS = 64  # of sizes that have come once
MOST_COPIED_BYTES = 256 << 20  # beyond which launches are not what takes the time

# Which CUDA's `_foreach_copy_` refuses. Flash attention returns its seed in one of them.
_COPIED_SINGLY = (torch.uint16, torch.uint32, torch.uint64, torch.complex32, torch.float8_e8m0fnu)

Plan = Callable[..., Sequence[Any]]


class Roles(NamedTuple):
    """What a stretch does with its inputs, by their positions."""

    tensors: Sequence[int]
    written: Collection[int]
    floats: Sequence[int]  # that only our kernels read, so that a graph serves any value
    keyed: Sequence[int]  # the other numbers, and the tensors whose sizes are open


class Pool:
    """The graphs of one device, which take turns."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.lock = driver, threading.Lock()
        self.members = weakref.WeakSet[Graphed]()
        self.is_closed = False

    def close(self) -> None:
        """For good: a program that ran out of memory once needs all that there is."""
        with self.lock:
            self.is_closed = True
            for member in list(self.members):
                member.drop("the device ran out of memory, so no CUDA graph is kept")
            self.driver.release_pool()


@functools.cache
def pool_for(driver: Driver) -> Pool:
    return Pool(driver)


class Graphed:
    """Runs the plan plainly for sizes that are new, and captures it when they come again."""

    def __init__(self, plan: Plan, roles: Roles, pool: Pool, note: Callable[[str], None]) -> None:
        self._plan, self._roles, self._pool, self._note = plan, roles, pool, note
        self._graphs: dict[Hashable, _Graph] = {}
        # The address of each input, by thread and key. A thread's first call of cuBLAS or cuDNN
        # sets them up, which cannot be captured.
        self._sightings: dict[tuple[int, Hashable], dict[int, int]] = {}
        self._captures_left = MOST_CAPTURES
        pool.members.add(self)

    def drop(self, reason: str) -> None:
        self._graphs, self._captures_left = {}, 0
        self._note(reason)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        pool = self._pool
        if pool.is_closed or not pool.driver.can_capture():
            return self._plan(*inputs)
        forms = (_form_of(inputs[i]) for i in self._roles.keyed)
        key = pool.driver.settings(), torch.is_inference_mode_enabled(), *forms
        with pool.lock:
            graph = self._graphs.get(key)
            if graph is None or not graph.fits(inputs):
                graph = self._capture(key, inputs)
            if graph:
                pool.driver.take_turn()
                return graph.run(inputs)
        outputs = self._plan(*inputs)
        if _bytes(outputs) > MOST_COPIED_BYTES:
            with pool.lock:
                self._sightings.pop((threading.get_ident(), key), None)
        return outputs

    def _capture(self, key: Hashable, inputs: Sequence[Any]) -> _Graph | None:
        if not self._captures_left:
            return None
        if stale := self._graphs.pop(key, None):
            self._sightings[stale.thread, key] = stale.addresses
        sighting = threading.get_ident(), key
        before = self._sightings.pop(sighting, None)
        now = {i: inputs[i].data_ptr() for i in self._roles.tensors}
        staying = {i: address for i, address in (before or {}).items() if now[i] == address}
        if before is None or _bytes([inputs[i] for i in now.keys() - staying]) > MOST_COPIED_BYTES:
            if len(self._sightings) >= MOST_SIGHTINGS:
                del self._sightings[next(iter(self._sightings))]
            self._sightings[sighting] = now
            return None
        self._captures_left -= 1
        try:
            self._graphs[key] = _Graph(self._plan, inputs, self._roles, staying, self._pool.driver)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reraise_interrupt(error)
            self.drop(f"capturing a CUDA graph failed, with {error!r:.200}")
            return None
        if not self._captures_left:
            self._note(f"after {MOST_CAPTURES} CUDA graphs, other sizes and numbers get none")
        return self._graphs[key]


class _Graph:
    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Any],
        roles: Roles,
        addresses: dict[int, int],
        driver: Driver,
    ) -> None:
        self.addresses, self.thread, self._roles = addresses, threading.get_ident(), roles
        self._copied = [i for i in roles.tensors if i not in addresses]
        self._buffers: dict[int, Tensor] = {}
        self._results: list[Tensor | None] = []

        def work() -> None:
            given = list(inputs)
            for i in roles.tensors:
                given[i] = _borrowed(inputs[i]) if i in addresses else _like(inputs[i])
            count = len(roles.floats)
            floats = torch.empty_strided((count,), (1,), dtype=torch.float64, device=driver.device)
            for slot, i in enumerate(roles.floats):
                given[i] = DeviceNumber(inputs[i])
                given[i].address = floats.data_ptr() + slot * floats.itemsize
            results = plan(*given)
            self._floats = _borrowed(floats)
            self._buffers = {i: _distinct(_borrowed(given[i])) for i in self._copied}
            self._results = [None if x is None else _borrowed(x) for x in results]

        self._launch = driver.capture(work)

    def fits(self, inputs: Sequence[Any]) -> bool:
        return all(inputs[i].data_ptr() == address for i, address in self.addresses.items())

    @torch.no_grad()
    def run(self, inputs: Sequence[Any]) -> list[Tensor | None]:
        # First, so that nothing is written if there is no memory for them.
        outputs = [None if x is None else _like(x) for x in self._results]
        if self._roles.floats:
            values = [inputs[i] for i in self._roles.floats]
            # CUDA reads memory that is not pinned before the copy returns.
            on_host = torch.tensor(values, dtype=torch.float64, device="cpu")
            self._floats.copy_(on_host, non_blocking=True)
        _copy([(buffer, _distinct(inputs[i])) for i, buffer in self._buffers.items()])
        self._launch()
        written = self._roles.written
        pairs = [(inputs[i], self._buffers[i]) for i in written if i in self._buffers]
        for output, result in zip(outputs, self._results):
            if output is not None and result is not None:
                pairs.append((_distinct(output), _distinct(result)))
        _copy(pairs)
        torch.autograd.graph.increment_version(inputs[i] for i in written if i in self.addresses)
        return outputs


def _form_of(given: Any) -> Hashable:
    if isinstance(given, Tensor):
        return given.shape, given.stride()
    return repr(given)  # which tells 1 from 1.0, and 0.0 from -0.0


def _bytes(things: Sequence[Any]) -> int:
    return sum(_span(x) for x in things if isinstance(x, Tensor))


def _span(x: Tensor) -> int:
    """In bytes, with the gaps between its elements, which a copy has too."""
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return (reach + 1) * x.itemsize if x.numel() else 0


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _distinct(x: Tensor) -> Tensor:
    """Without the repeats that broadcasting makes, which nothing can be copied into."""
    if 0 not in x.stride():
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def _borrowed(x: Tensor) -> Tensor:
    """The same memory, which it does not keep from being freed."""
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, _span(x))
    return x.new_empty(0).set_(storage, 0, x.shape, x.stride())


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """In one launch for each dtype, as far as their layouts allow."""
    for dtype in {target.dtype for target, _ in pairs}:
        targets, sources = zip(*(pair for pair in pairs if pair[0].dtype is dtype))
        if dtype in _COPIED_SINGLY:
            for target, source in zip(targets, sources):
                target.copy_(source)
        else:
            torch._foreach_copy_(targets, sources)
