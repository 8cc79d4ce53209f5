"""Nothing grows with the number of calls. `make soak` runs the full counts."""

import ctypes
import gc
import sys

import pytest
import torch
from faults.children import Child
from torch import nn

import graphtap


class _Heap(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split())


def heap_bytes():
    """What malloc has handed out, or 0 where the C library does not say."""
    if info := getattr(ctypes.CDLL(None), "mallinfo2", None):
        info.restype = _Heap
        return (heap := info()).used + heap.mapped
    return 0


def census(watched):
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # which holds up to 4,096 names
    return [*map(sys.getrefcount, watched)], sys.getallocatedblocks(), heap_bytes()


def assert_flat(step, count, watched):
    """One reference or object leaked by each call is beyond these bounds.

    At the full counts, so is one allocation.
    """
    watched = [*watched, torch.Tensor, torch.float32, graphtap._C.MISSING]
    figures = []
    for calls in (min(count, 2000), count):
        for _ in range(calls):
            step()
        figures.append(census(watched))
    (references, blocks, heap), after = figures
    print(f"{count:,} calls: {after[1] - blocks:+} blocks, {after[2] - heap:+} bytes")
    assert after[0] == references
    assert after[1] - blocks < min(count / 2, 500)
    assert after[2] - heap < min(count * 8 + (32 << 10), 128 << 10)


class Counting(nn.Module):
    """It has state, a branch, a number that varies, a kernel, and an op that is left to ATen."""

    def __init__(self):
        super().__init__()
        self.body, self.calls, self.last = nn.Linear(4, 4), 0, None

    def forward(self, x):
        self.calls += 1
        self.last = self.body(x).tanh()
        return {"y": self.last.atan() if x[0, 0] > 0 else self.last * self.calls}


def counts(small, full):
    return pytest.mark.parametrize("count", [small, pytest.param(full, marks=pytest.mark.slow)])


@counts(2000, 500_000)
def test_replays(count):
    def scenario():
        model, inputs = Counting().requires_grad_(False), [torch.ones(2, 4), -torch.ones(2, 4)]
        fast = graphtap.compile(model, freeze=True)
        assert_flat(
            lambda: [fast(x) for x in inputs], count, [model, fast, *inputs, *model.parameters()]
        )
        assert graphtap.explain(fast).hits > 2 * count

    Child(scenario).result()


@counts(300, 100_000)
@pytest.mark.parametrize("whole", [True, False], ids=["backward inside", "backward outside"])
def test_training_steps(whole, count):
    def scenario():
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(2, 4)

        def step():
            model.zero_grad()
            forward(x).sum().backward()

        fast = graphtap.compile(step if whole else model)
        forward = model if whole else fast
        assert_flat(fast if whole else step, count, [model, x, *model.parameters()])
        assert graphtap.explain(fast).hits > count

    Child(scenario).result()


def refused(model, x):
    with pytest.raises(graphtap.NotReplayableError):
        graphtap.compile(lambda x: (model(x), gc.isenabled()), fullgraph=True)(x)


def raising(model, x):
    with pytest.raises(RuntimeError):
        graphtap.compile(model)(x.t())


def replayed(model, x, **options):
    fast = graphtap.compile(model, **options)
    fast(x), fast(x)
    assert graphtap.explain(fast).hits == 1


CAPTURES = {
    "capture": graphtap.capture,
    "compile": replayed,
    "refused": refused,
    "raising": raising,
}


@counts(40, 10_000)
@pytest.mark.parametrize("way", CAPTURES)
def test_captures(way, count):
    def scenario():
        model, x = nn.Linear(4, 4).requires_grad_(False), torch.ones(2, 4)
        assert_flat(
            lambda: CAPTURES[way](model, x),
            count,
            [model, x, model.weight, nn.Linear.forward.__code__],
        )

    Child(scenario).result()
