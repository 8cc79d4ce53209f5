"""Run by torchrun: trains under DDP and FSDP2, with and without recording, and saves this rank's
graphs.
"""

import contextlib
import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import graphtap


def sharded(model):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def train(wrap, context):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(distributed.get_rank())
    with context as graph:
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(torch.randn(3, 4)).pow(2).mean()
            loss.backward()
            optimizer.step()
        total = loss.detach().clone()
        distributed.all_reduce(total)
        distributed.barrier()
    return graph, [
        total,
        *(p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()),
    ]


distributed.init_process_group("gloo")
for name, wrap in [("ddp", nn.parallel.DistributedDataParallel), ("fsdp", sharded)]:
    graph, recorded = train(wrap, graphtap.record())
    torch.testing.assert_close(recorded, train(wrap, contextlib.nullcontext())[1], rtol=0, atol=0)
    graph.save(f"{sys.argv[1]}/{name}{distributed.get_rank()}.json")
distributed.barrier()
distributed.destroy_process_group()
os._exit(0)  # gloo aborts or hangs if its thread frees a tensor while the interpreter exits
