"""Backward at sizes and numbers that vary: one trace and one pair of plans serve them all."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiler.plans import plans_built
from torch import nn
from torch.testing import assert_close

import graphtap

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def autograd_seconds(fast):
    return graphtap.explain(fast).seconds["autograd"]


def same_module(module, _):
    return module


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(20, 8), nn.BatchNorm1d(8)
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 3)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(x).view(*ids.shape, 3, 2, 4).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.norm(F.dropout(x, 0.2).transpose(1, 2)).transpose(1, 2)
        return self.out(F.gelu(x))[:, 1:].mean(1)


def test_one_pair_of_plans_serves_every_shape():
    def gradients(run, ids):
        torch.manual_seed(1)
        run.zero_grad()
        (result := run(ids)).square().sum().backward()
        return result, [p.grad for p in run.parameters()], run.state_dict()

    model = Tagger()
    fast = graphtap.compile(copy.deepcopy(model), dynamic=True)
    with plans_built() as plans:
        for shape in [(3, 5), (2, 7), (6, 4), (4, 4), (5, 19)]:
            ids = torch.randint(20, shape)
            assert_close(gradients(fast, ids), gradients(model, ids), **CLOSE)
    assert graphtap.explain(fast).traces == 1 and len(plans) == 2 and not autograd_seconds(fast)


def test_a_size_of_one_gets_plans_of_its_own():
    weight = torch.randn(4, 4, requires_grad=True)

    def program(x):
        return ((x @ weight).tanh() + x.mean(0)).reshape(-1)

    fast = graphtap.compile(program, dynamic=True, backend=same_module)
    for rows in (3, 5, 1, 1, 1, 7, 1):
        x = torch.randn(rows, 4, requires_grad=True)
        ours, theirs = (torch.autograd.grad(run(x).sum(), (x, weight)) for run in (fast, program))
        assert_close(ours, theirs)
    assert graphtap.explain(fast).hits >= 5


def test_under_autocast():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.LayerNorm(8))
    fast = graphtap.compile(model, dynamic=True, backend=same_module)

    def outcome(run, x):
        with torch.autocast("cpu"):
            result = run(x)
        loss = result.float().sin().sum()
        return result, torch.autograd.grad(loss, [*model.parameters()], create_graph=len(x) == 6)

    for rows in (3, 4, 5, 6):
        x = torch.randn(rows, 8)
        assert_close(outcome(fast, x), outcome(model, x))
    assert graphtap.explain(fast).hits == 3 and not autograd_seconds(fast)


def _attempt(function):
    try:
        return function()
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)


@pytest.mark.parametrize("backend", ["native", same_module])
@pytest.mark.parametrize("written", ["x", "y", "shift", "result"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_write_between_forward_and_backward(written, create_graph, backend):
    """Eager refuses the gradients that need the tensor, and gives the others."""

    def program(x, y, shift, a, b):
        return ((x + shift).sin() * a + y * b).tanh()[1:]

    def outcome(run, rows):
        torch.manual_seed(rows)
        tensors = {name: torch.randn(rows, 3) for name in ("x", "y", "shift")}
        a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
        tensors["result"] = result = run(*tensors.values(), a, b)
        with torch.no_grad():
            tensors[written].add_(1)
        options = {"retain_graph": True, "create_graph": create_graph}
        return [
            _attempt(lambda wanted=wanted: torch.autograd.grad(result.sum(), wanted, **options))
            for wanted in ([a], [b], [a, b])
        ]

    fast = graphtap.compile(program, dynamic=True, backend=backend)
    for rows in (4, 5, 6):
        assert_close(outcome(fast, rows), outcome(program, rows))
    assert graphtap.explain(fast).hits == 2 and not autograd_seconds(fast)
