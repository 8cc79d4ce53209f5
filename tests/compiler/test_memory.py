import numpy as np
import torch
from compiler.plans import run_on_kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from graphtap.backends.cpu.target import CPU
from graphtap.compiler.link import link
from graphtap.compiler.passes import arena
from graphtap.compiler.passes.arena import ALIGNMENT, _pack
from graphtap.compiler.pipeline import compile_plan


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 1000), st.integers(0, 9), st.integers(0, 4)),
        min_size=1,
        max_size=30,
    )
)
def test_buffers_that_are_alive_together_lie_apart(buffers):
    sizes, firsts, spans = np.array(buffers).T
    starts, end = _pack(sizes, firsts, firsts + spans)
    for step in range(14):
        alive = [
            (at, at + size)
            for at, (size, first, span) in zip(starts, buffers)
            if 0 <= step - first <= span
        ]
        edges = [edge for at, stop in sorted(alive) if stop > at for edge in (at, stop)]
        assert [*edges, end] == sorted([*edges, end])
    assert not any(start % ALIGNMENT for start in starts)


def test_small_buffers_share_what_a_large_one_left():
    assert _pack(*np.array([(256, 0, 0), (128, 1, 2), (128, 1, 2)]).T) == ([0, 0, 128], 256)


def arena_bytes(function, *inputs):
    """Also compares the plan's results with eager's."""
    module = make_fx(function, tracing_mode="fake")(*inputs)
    plan, _ = compile_plan(module, CPU)
    torch.testing.assert_close(
        run_on_kernels(link(plan, CPU), *inputs), function(*inputs), rtol=1e-3, atol=1e-3
    )
    return sum(plan.words[x.operands[1]] for x in plan.instructions if x.op == "arena")


SIDE = 128
MATRIX = 4 * SIDE * SIDE  # bytes


def test_activations_lie_in_the_gradients_that_come_after_them(monkeypatch):
    def gradients(x, weight):
        activations = [x]
        for _ in range(12):
            activations.append(activations[-1] @ weight)
        gradient, found = activations.pop(), []
        while activations:
            found.append(activations.pop().T @ gradient)
            gradient = gradient @ weight.T
        return tuple(found)

    inputs = torch.eye(SIDE).roll(1, 0), torch.eye(SIDE).roll(3, 0) * 2
    assert arena_bytes(gradients, *inputs) >= 12 * MATRIX
    monkeypatch.setattr(arena, "LARGE_ARENA", 0)
    assert arena_bytes(gradients, *inputs) <= 3 * MATRIX


def test_an_output_is_scaled_in_place_but_not_transposed_in_place():
    def clipped(x):
        square = x @ x
        return (square / (square @ x[0]).max(),)

    def symmetric(x):
        square = x @ x
        return ((square + square.T) / (square @ x[0]).max(),)

    x = torch.randn(SIDE, SIDE)
    assert arena_bytes(clipped, x) < MATRIX <= arena_bytes(symmetric, x)


def test_what_is_computed_again_later_is_not_kept_from_the_start():
    def checkpointed(x, weight):
        saved = []
        for _ in range(12):
            saved.append(x := (x @ weight).tanh())
        for checkpoint in reversed(saved):
            x = (checkpoint.sin() @ x).tanh()
        return (x,)

    x, weight = torch.randn(2, 2 * SIDE, 2 * SIDE) / 16
    assert arena_bytes(checkpointed, x, weight) <= 15 * x.nbytes
