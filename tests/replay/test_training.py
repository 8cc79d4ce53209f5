"""Whole training steps, and models whose backward is outside."""

import copy
from pathlib import Path

import pytest
import torch
from scenarios import as_in_eager
from torch import nn, optim
from torch.nn import functional
from torch.testing import assert_close
from torchrun import torchrun

import graphtap


def network():
    return nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3, bias=False)
    )


def trained(model, make_optimizer, wrap, steps=8):
    model = copy.deepcopy(model)
    # Batch norm cancels it, and Adam would amplify the rounding that is left.
    model[0].bias.requires_grad_(False)
    optimizer = make_optimizer(model.parameters())
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=20)

    def step(x, labels):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        return loss

    run = wrap(step)
    torch.manual_seed(1)
    # One step in the middle is eager's, which has to find everything as it would have left it.
    losses = [
        (step if n == 5 else run)(torch.randn(5, 6), torch.randint(3, (5,))) for n in range(steps)
    ]
    gradients = [parameter.grad for parameter in model.parameters()]
    state = [
        losses,
        model.state_dict(),
        gradients,
        optimizer.state_dict()["state"],
        scheduler.get_last_lr(),
    ]
    return state, [parameter._version for parameter in model.parameters()], run


FORMS = {"plain": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
OPTIMIZERS = {"SGD": {"momentum": 0.9}, "Adam": {}, "AdamW": {}, "RMSprop": {}}


@pytest.mark.parametrize(
    ("name", "form"), [(n, f) for n in OPTIMIZERS for f in FORMS if (n, f) != ("RMSprop", "fused")]
)
def test_a_step_leaves_what_eager_would(name, form):
    def make(parameters):
        return getattr(optim, name)(parameters, lr=0.01, **OPTIMIZERS[name], **FORMS[form])

    model = network()
    expected, versions, _ = trained(model, make, lambda step: step)
    actual, our_versions, fast = trained(model, make, graphtap.compile)
    assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert our_versions == versions
    assert graphtap.explain(fast).hits >= 4 and graphtap.explain(fast).traces <= 3, (
        graphtap.explain(fast)
    )


def test_a_returned_loss_cannot_be_differentiated_again():
    layer = nn.Linear(2, 1)

    def step(x):
        loss = layer(x).square().sum()
        loss.backward()
        return loss

    fast = graphtap.compile(step, backend="reference")
    loss = [fast(torch.ones(2)) for _ in range(4)][-1]
    assert graphtap.explain(fast).hits == 2 and loss.requires_grad
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_backward_outside_goes_to_the_backend_too():
    graphs = []

    def backend(module, examples):
        graphs.append(str(module.graph))
        return module

    model = network()
    twin = copy.deepcopy(model)
    fast = graphtap.compile(model, backend=backend)
    for seed in range(4):
        x = torch.randn(5, 6)
        for each in (fast, twin):
            torch.manual_seed(seed)
            each(x).square().sum().backward()
    assert_close(
        [p.grad for p in model.parameters()],
        [p.grad for p in twin.parameters()],
        rtol=1e-4,
        atol=1e-4,
    )
    assert_close(model.state_dict(), twin.state_dict())
    forward, backward = graphs
    assert "addmm" in forward and "threshold_backward" in backward


def test_backward_outside_at_any_sizes_and_numbers():
    def program(x, scale):
        return model(x * scale).reshape(x.size(0) * 3, -1) / x.size(0), x.size(0) + 1

    def outcome(run, x, scale):
        result, count = run(x, scale)
        (slope,) = torch.autograd.grad(result.square().sum(), x, create_graph=len(x) == 3)
        return result, count, slope, torch.autograd.grad(slope.sum(), x) if len(x) == 3 else None

    graphs, model = [], nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    fast = graphtap.compile(
        program, backend=lambda module, _: graphs.append(module) or module, dynamic=True
    )
    for rows, scale in [(5, 0.5), (3, 0.5), (5, 2.0)] * 4 + [(rows, 0.5) for rows in range(6, 12)]:
        x = torch.randn(rows, 6, requires_grad=True)
        assert_close(outcome(fast, x, scale), outcome(program, x, scale))
    assert graphtap.explain(fast).traces == 1
    assert len(graphs) == 2  # a forward and a backward


class Branches(nn.Module):
    """Returns a trunk, a head on it, and a tower of its own."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head, self.tower = (
            nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh())))
            for _ in range(3)
        )

    def forward(self, x):
        features = self.trunk(x) + x
        return features, self.head(features), self.tower(x)


def test_several_differentiable_results_each_go_to_the_backend():
    def questions(run):
        model.zero_grad()
        features, scores, other = run(x)
        features.retain_grad()
        (slope,) = torch.autograd.grad(scores.sum(), features, retain_graph=True)
        other.square().sum().backward()
        untouched = [p.grad is None for p in model.parameters()]
        (scores.square().sum() + features.sum()).backward()
        return slope, features.grad, untouched, [p.grad for p in model.parameters()]

    graphs, model, x = [], Branches(), torch.randn(5, 6)
    fast = graphtap.compile(model, backend=lambda module, _: graphs.append(module) or module)
    for _ in range(3):
        assert_close(questions(fast), questions(model))
    assert graphtap.explain(fast).hits == 2 and len(graphs) == 6


def _scaled_through_data(x, w):
    y = x * w
    (y + 1).register_hook(lambda gradient: gradient)  # which ends a stage
    y.data.mul_(0.5)
    return y, y + 1


def _saved_and_scaled(x, w):
    y = (x * w).tanh()
    y.data.mul_(0.5)
    return y, x * w


def _written_after_use(x, w):
    y = x * w
    z = ((y * 0.3 + 1) * 2 - w).mul(0.2).add(1).neg().sin()
    y[0] = x[1]
    return y, z


@pytest.mark.parametrize("program", [_scaled_through_data, _saved_and_scaled, _written_after_use])
def test_two_derivatives_of_a_tensor_that_is_written_later(program):
    def derivatives(run):
        (first,) = torch.autograd.grad(
            sum(y.square().sum() for y in run(x, w)), w, create_graph=True
        )
        return first, torch.autograd.grad(first.square().sum(), w)

    x, w = torch.randn(3, 3), torch.randn(3, 3, requires_grad=True)
    fast = graphtap.compile(program, backend=lambda module, _: module)
    for _ in range(3):
        assert_close(derivatives(fast), derivatives(program))
    assert graphtap.explain(fast).hits == 2


def test_a_retained_graph_can_be_differentiated_twice_and_a_freed_one_cannot():
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    fast = graphtap.compile(lambda x: layer(x).tanh().sum())
    loss = [fast(x) for _ in range(3)][-1]
    expected = torch.autograd.grad(layer(x).tanh().sum(), layer.weight)
    assert_close(torch.autograd.grad(loss, layer.weight, retain_graph=True), expected)
    assert_close(torch.autograd.grad(loss, layer.weight), expected)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_ranks_stay_in_step_when_one_misses():
    torchrun(Path(__file__).with_name("distributed_steps.py"))


@pytest.mark.parametrize("autocast", [False, True])
def test_accumulation_with_and_without_autocast(autocast):
    def trained(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        def step(x, updates):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(x).float().square().mean()
            (loss / 2).backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
            return loss.item()

        run = wrap(step)
        return [[run(torch.randn(4, 6), n % 2 == 1) for n in range(10)], model.state_dict()], run

    (expected, _), (actual, fast) = trained(lambda step: step), trained(graphtap.compile)
    assert_close(actual, expected, rtol=1e-2 if autocast else 1e-4, atol=1e-3 if autocast else 1e-6)
    assert graphtap.explain(fast).hits == 8, graphtap.explain(fast)


def test_sparse_adam():
    def scenario(wrap):
        table = nn.Embedding(12, 4, sparse=True)
        optimizer = optim.SparseAdam(table.parameters())

        def step(ids):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()

        fast = wrap(step)
        return [fast(torch.randint(12, (8,))) for _ in range(8)], table.weight

    as_in_eager(scenario, hits=4, backend="reference")


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs(search):
    def scenario(wrap):
        layer = nn.Linear(4, 2)
        optimizer = optim.LBFGS(
            layer.parameters(), max_iter=2, history_size=2, line_search_fn=search
        )

        def step(x):
            def closure():
                optimizer.zero_grad()
                loss = (layer(x).tanh() - x[:, :2]).square().mean()
                loss.backward()
                return loss

            return optimizer.step(closure)

        fast = wrap(step)
        return [fast(torch.randn(8, 4)) for _ in range(12)], layer.weight

    as_in_eager(scenario, hits=3, backend="reference")


def test_a_view_of_a_weight_from_an_earlier_stage_leaves_the_update_to_the_backend():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @graphtap.compile(backend=lambda module, _: module)
    def step(x):
        optimizer.zero_grad()
        loss = model(x).sum()
        (loss * 2 if loss < 1e9 else loss).backward()
        optimizer.step()

    for _ in range(4):
        step(torch.ones(2, 4))
    report = graphtap.explain(step)
    assert report.hits == 2 and "one by one" not in str(report)


@pytest.mark.parametrize("is_mask", [True, False])
def test_explain_blames_a_mask_only_if_there_is_one(is_mask):
    weight = nn.Parameter(torch.ones(4))

    @graphtap.compile(backend="reference")
    def step(counts):
        rows = weight[counts > 0] if is_mask else weight.repeat_interleave(counts)
        torch.autograd.grad(rows.sum(), weight, create_graph=True)  # which is followed op by op

    step(torch.arange(4))
    text = str(graphtap.explain(step))
    assert ("mask" in text.partition("because")[2].replace(__file__, "")) is is_mask
    assert ("getitem" if is_mask else "repeat_interleave") in text


def test_with_backward_outside_the_hooks_of_weights_run_in_eagers_order():
    def order(wrap):
        model, names = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), []
        fast = wrap(model)
        for _ in range(3):
            fast(torch.ones(2, 4)).sum().backward()
        for name, weight in model.named_parameters():
            weight.register_hook(lambda _, name=name: names.append(name))
        for _ in range(3):
            fast(torch.ones(2, 4)).sum().backward()
        return names, fast

    names, fast = order(graphtap.compile)
    assert names == order(lambda model: model)[0] and graphtap.explain(fast).hits >= 4


def test_forward_backward_and_update_are_one_graph():
    graphs, model = [], nn.Linear(4, 2)
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @graphtap.compile(backend=lambda module, _: graphs.append(module) or module)
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(4):
        step(torch.ones(3, 4))
    assert len(graphs) == 1


@pytest.mark.parametrize("decompose", [torch.linalg.eig, torch.linalg.eigh, torch.linalg.svd])
def test_backward_still_rejects_a_loss_that_depends_on_a_phase(decompose):
    matrix = torch.randn(2, 2, dtype=torch.cfloat, requires_grad=True)

    @graphtap.compile
    def step(weight):
        (decompose(matrix * 2)[-1].imag.sum() * weight).backward()

    for _ in range(3):
        with pytest.raises(RuntimeError, match="multiplication by"):
            step(torch.ones(()))
        step(torch.zeros(()))
