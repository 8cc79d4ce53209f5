"""Run by torchrun: compiled training under DDP gives eager's losses, though the ranks miss their
guards and fail their checks at different times.
"""

import os
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import graphtap
from graphtap.monitor.tensors.backward_call import RunBackward

STEPS = 20
compiled = graphtap.compile(backend=lambda module, _: module)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x):
        y = self.body(x)
        try:
            return y * 2 if x[0, 0] > 50 else y + self.body[1].running_mean[:2]
        finally:
            pass


def batches():
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    for n in range(STEPS):
        x = torch.randn(5 if (n, rank) == (9, 1) else 3, 4)
        x[0, 0] += 100 * ((n, rank) in [(6, 0), (12, 1), (14, 0)])
        yield x


def train(compile_model, compile_step, share=DistributedDataParallel, accumulates=False):
    torch.manual_seed(0)
    model = compile_model(Net())
    shared = share(model)
    optimizer = torch.optim.AdamW(shared.parameters(), lr=0.01, eps=1e-3)

    @compile_step
    def step(x):
        optimizer.zero_grad()
        if accumulates:
            with shared.no_sync():
                shared(x * 0.1).sum().backward()
        loss = shared(x).square().mean()
        loss.backward()
        if share is not sharded:
            nn.utils.clip_grad_norm_(shared.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return [[step(x) for x in batches()], list(model.buffers())], model, step


def small_model():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    torch.manual_seed(distributed.get_rank())
    return model


def reduced_by_an_outside_forward(wrap):
    """The step is recorded before DDP wraps the model, and again after."""
    model, gradients = small_model(), []

    @wrap
    def step(x):
        model.zero_grad()
        model(x).square().mean().backward()

    for n in range(10):
        if n == 3:
            shared = DistributedDataParallel(model)
        if n in (3, 8):
            shared(torch.randn(3, 4))
        step(torch.randn(3, 4))
        gradients.append(model.bias.grad.clone())
    return gradients, step


def step_counts_after_a_failed_backward():
    shared = DistributedDataParallel(small_model())
    optimizer = torch.optim.Adam(shared.parameters())

    @compiled
    def step(x):
        optimizer.zero_grad()
        shared(x).square().mean().backward()
        optimizer.step()

    for _ in range(8):
        step(torch.randn(2, 4))
    failing = mock.patch.object(RunBackward, "__call__", side_effect=RuntimeError("a rank is lost"))
    with failing, pytest.raises(RuntimeError, match="a rank is lost"):
        step(torch.randn(2, 4))
    return [state["step"] for state in optimizer.state.values()]


def sharded(model):
    fully_shard(model.body, mesh=distributed.device_mesh.init_device_mesh("cpu", (2,)))
    return model


def summed(x):
    total = x * 2
    distributed.all_reduce(total)
    return total + 1


def plain(program):
    return program


def require_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


distributed.init_process_group("gloo")
expected, _, _ = train(plain, plain)

actual, model, _ = train(graphtap.compile, plain)
require_same(actual, expected)
assert graphtap.explain(model).hits >= STEPS - 5, graphtap.explain(model)

actual, _, step = train(plain, compiled)
require_same(actual, expected)
assert graphtap.explain(step).hits >= STEPS - 7, graphtap.explain(step)

actual, _, step = train(plain, compiled, accumulates=True)
require_same(actual, train(plain, plain, accumulates=True)[0])
assert graphtap.explain(step).hits >= STEPS - 7, graphtap.explain(step)

actual, _, step = train(plain, compiled, sharded)
require_same(actual, train(plain, plain, sharded)[0])
assert graphtap.explain(step).seconds["native"], graphtap.explain(step)

actual, step = reduced_by_an_outside_forward(compiled)
require_same(actual, reduced_by_an_outside_forward(plain)[0])
assert graphtap.explain(step).hits >= 5, graphtap.explain(step)

assert step_counts_after_a_failed_backward() == [8, 8]

fast = graphtap.compile(summed)
for n in range(6):
    x = torch.ones(6)[::2] if n == 3 and distributed.get_rank() == 1 else torch.ones(3)
    torch.testing.assert_close(fast(x), torch.full((3,), 5.0))
distributed.barrier()
distributed.destroy_process_group()
os._exit(0)  # gloo aborts or hangs if its thread frees a tensor while the interpreter exits
