"""Run by torchrun: compiled training under DDP gives eager's losses, though only one rank misses
its guards.
"""

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import graphtap


def train(compile_model, compile_step):
    torch.manual_seed(0)
    model = compile_model(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    shared = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(shared.parameters(), lr=0.1, momentum=0.9)

    @compile_step
    def step(x):
        optimizer.zero_grad()
        loss = shared(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.manual_seed(distributed.get_rank())
    rows = [5 if n == 9 and distributed.get_rank() == 1 else 3 for n in range(14)]
    return [[step(torch.randn(count, 4)) for count in rows], list(shared.parameters())], model, step


def summed(x):
    total = x * 2
    distributed.all_reduce(total)
    return total + 1


def plain(program):
    return program


distributed.init_process_group("gloo")
expected, _, _ = train(plain, plain)

actual, model, _ = train(graphtap.compile, plain)
torch.testing.assert_close(actual, expected)
assert graphtap.explain(model).hits >= 11, graphtap.explain(model)

actual, _, step = train(plain, graphtap.compile)
torch.testing.assert_close(actual, expected)
assert graphtap.explain(step).hits == 0 and "Replayed inside it" in str(graphtap.explain(step)), (
    graphtap.explain(step)
)

fast = graphtap.compile(summed)
for n in range(6):
    x = torch.ones(6)[::2] if n == 3 and distributed.get_rank() == 1 else torch.ones(3)
    torch.testing.assert_close(fast(x), torch.full((3,), 5.0))
# On Python 3.14, gloo hangs if its thread frees a tensor while the interpreter exits.
distributed.barrier()
distributed.destroy_process_group()
