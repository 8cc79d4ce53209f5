"""What only a process that has never compiled anything can show."""

import multiprocessing
import sys

import numpy as np
import torch

import graphtap


def polynomial(x):
    """ATen runs each op on one thread. Our kernel for them all would take several."""
    for _ in range(30):
        x = x * 0.5 + 1
    return x


def use(method, fast, x, calls):
    for _ in range(calls):
        np.testing.assert_allclose(fast(x).numpy(), fast.__wrapped__(x).numpy(), atol=1e-5)
    print(f"{method}: {graphtap.explain(fast).hits} replays", flush=True)


def in_child(method, *args):
    child = multiprocessing.get_context(method).Process(target=use, args=(method, *args))
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode


if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()  # starts the threads that a forked child lacks
    forked = in_child("fork", graphtap.compile(polynomial), torch.randn(30_000), 8)
    fast, x = graphtap.compile(torch.nn.Linear(4, 4).requires_grad_(False)), torch.randn(2, 4)
    fast(x), fast(x)
    sys.exit(forked or in_child("spawn", fast, x, 3))
