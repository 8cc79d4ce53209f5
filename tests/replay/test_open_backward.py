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


def graph_step(wrap, sizes, *, accumulates=False):
    """Trains on graphs of these sizes, and gives all that the steps leave behind."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(8, 4) for _ in range(2))
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1, momentum=0.9)

    @wrap
    def step(x, edges, labels, known, weight):
        optimizer.zero_grad(set_to_none=not accumulates)
        for layer in layers:
            messages = layer(torch.cat([x[edges[0]], x[edges[1]]], 1)).relu()
            x = F.layer_norm(x + torch.zeros_like(x).index_add(0, edges[1], messages), (4,))
        loss = F.cross_entropy(x[known], labels[known]) + x.abs().pow(weight).mean()
        loss.backward()
        if nn.utils.clip_grad_norm_(layers.parameters(), 1.0) < 50:
            optimizer.step()
        return loss

    losses = []
    for number, size in enumerate(sizes):
        edges, known = torch.randint(size, (2, 3 * size)), torch.arange(size) % 3 > 0
        labels, weight = torch.randint(4, (size,)), 60.0 if number == 8 else 2.0
        losses.append(step(torch.randn(size, 4), edges, labels, known, weight))
    return step, (
        losses,
        [(p, p.grad) for p in layers.parameters()],
        optimizer.state_dict()["state"],
    )


@pytest.mark.parametrize(("backend", "accumulates"), [("native", False), (same_module, True)])
def test_a_whole_step_with_a_mask_at_any_size(backend, accumulates):
    sizes = range(5, 21)
    _, expected = graph_step(lambda step: step, sizes, accumulates=accumulates)
    step, actual = graph_step(graphtap.compile(backend=backend), sizes, accumulates=accumulates)
    assert_close(actual, expected, **CLOSE)
    report = graphtap.explain(step)
    assert report.hits >= 11 and report.seconds["native"], report
    with pytest.raises(RuntimeError, match="a second time"):
        actual[0][-1].backward()


def _doubling(gradient):
    return gradient * STATE["factor"]


STATE = {}


@pytest.mark.parametrize("when", ["before", "later"])
def test_a_hook_sees_the_state_that_the_step_has_just_set(when):
    def train(wrap):
        weight = torch.ones(3, requires_grad=True)

        @wrap
        def step(x, factor):
            STATE["factor"] = factor
            (x * weight).sin().sum().backward()

        for number, rows in enumerate([2, 3, 4, 5, 4, 4, 4, 4, 4, 4, 4]):
            if number == (0 if when == "before" else 4):
                weight.register_hook(_doubling)
            step(torch.ones(rows, 3), float(number))
        return step, weight.grad

    step, gradient = train(graphtap.compile(backend=same_module))
    assert_close(gradient, train(lambda step: step)[1])
    assert graphtap.explain(step).hits >= 3, graphtap.explain(step)


def test_the_usual_batch_keeps_its_own_trace():
    model = nn.Linear(3, 3)
    step = graphtap.compile(lambda x: model.zero_grad() or model(x).sum().backward())
    for rows in [8, 8, 8, 8, 8, 5] * 3:
        step(torch.ones(rows, 3))
        assert_close(model.bias.grad, torch.full((3,), float(rows)))
    usual, *_ = step._graphtap.replayer.cache.roots
    assert usual.recording.differentiates and usual.hits >= 12


class _PassesNothing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: None)


def _data_replaced(result, weight):
    weight.data = weight.data.sign()
    result.sum().backward()


def _data_written(result, weight):
    weight.data.mul_(3)
    (weight.grad,) = torch.autograd.grad(result.sum(), weight, create_graph=True)


def _no_gradient(result, weight):
    _PassesNothing.apply(result).sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("then", [_data_replaced, _data_written, _no_gradient])
def test_what_autograd_does_not_see(then, dynamic):
    def program(x, weight):
        return F.linear(x * 2, weight).tanh() + 1

    def outcome(run):
        torch.manual_seed(0)
        x, weight = torch.randn(4, 3, requires_grad=True), nn.Parameter(torch.randn(2, 3))
        then(run(x, weight), weight)
        return x.grad, weight.grad

    fast = graphtap.compile(program, dynamic=dynamic)
    for _ in range(3):
        assert_close(outcome(fast), outcome(program))
    assert graphtap.explain(fast).hits == 2 and not autograd_seconds(fast)


def test_an_op_whose_workspace_is_made_only_for_autograd():
    model = nn.LSTM(3, 4)
    fast = graphtap.compile(lambda x: model(x)[0], backend=same_module)
    for x in torch.randn(3, 5, 2, 3, requires_grad=True):
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (fast(x), model(x)[0])))
    assert graphtap.explain(fast).hits == 2
