"""Small programs that between them use every kind of node and argument. Each is (program, args)."""

import collections
import dataclasses
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from graphtap.graph.trees import leaves, take_apart

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Report:
    scores: torch.Tensor
    extra: dict
    note: str = 'say "no"\n'


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength, offset=0.5):
        ctx.strength = strength
        return x + offset

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None, None


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(7, 4), nn.LayerNorm(4)
        self.graph = nn.ModuleDict({"a b'\"": nn.Linear(4, 4)})

    def forward(self, x):
        first = self.embedding.weight[0]
        return (
            self.norm(self.graph["a b'\""](self.embedding(x.argmax(1)) + first))
            @ self.embedding.weight.T
        )


def writes(x):
    y = x.clone()
    row = y[1]
    y[y < 0] = 0
    y[:, 1:3] += 2
    x.mul_(2)
    return row * 2, y


def literals(x):
    y = x[..., None, : sys.maxsize : 2].to(
        "cpu", torch.float64, memory_format=torch.contiguous_format
    )
    y = y.clamp(-float("inf"), 0.5).masked_fill(y > 1, float("nan")) * -0.0
    return (
        y,
        x.long() * 1.0,
        x.long() * 1,
        x * 2j,
        x.view(torch.Size([4, 3])),
        (-2) ** x.long().abs(),
        1 - 2 / x,
    )


def data(x):
    return (
        x * np.float32(2)
        + torch.tensor([1.0, 2, 3, 4])
        + torch.tensor(np.arange(4.0))
        + x[np.array([0, 2, 1])]
    )


def structures(x):
    return Report(x.T, {1: x.max(1), (2, 3): [Pair(x - 1, x + 1)], "same": x})


def branch(x):
    return x.sin() if x.abs().sum() > 0 else x.cos()


def modes(x):
    with torch.no_grad():
        frozen = x * 2
    with torch.autocast("cpu"):
        half = x @ x.T
    with torch.inference_mode():
        x.exp()
    return frozen, half, x @ x.T


def functional(x):
    y = F.pad(F.gelu(F.dropout(x, 0.5)), (1, 1)) + torch.randn(6)
    left, right = y.split(3, dim=1)
    return (
        torch.einsum("ab,bc->ac", left, right),
        torch.linalg.norm(y),
        F.max_pool1d(y, 2),
        torch.fft.rfft(y).real,
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm, self.relu = nn.LSTM(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)

    def forward(self, x):
        y, (h, _) = self.lstm(x)
        return self.relu(self.norm(self.relu(self.norm(y)) - h))


PROGRAMS = {
    function.__name__: lambda f=function: f
    for function in (writes, literals, data, structures, branch, modes)
}
PROGRAMS |= {"functional": lambda: functional, "tied": Tied, "recurrent": Recurrent}


def build(name):
    torch.manual_seed(0)
    return PROGRAMS[name]()


def example(seed=0):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))


def outcome(program, seed):
    """The tensors that a program returns, and its input afterwards."""
    x = example(seed)
    torch.manual_seed(seed)
    return leaves(take_apart(program(x)), torch.Tensor), x


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def sized(x):
    rows = x.shape[0]
    return x.view(rows * 2, -1)[: max(rows // 2, 1)] / rows**0.5 + (
        -2
    ) ** rows * x.sum().item(), rows
