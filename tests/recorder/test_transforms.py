"""torch.func inside a compiled program."""

import pytest
import torch
from scenarios import as_in_eager, outcome
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

STATE = {"scale": 2.0}


def field(x):
    return (x * STATE["scale"]).tanh() @ x.T


def energy(x):
    return field(x).sum()


def branching(x):
    return x.sin().sum() if x[0, 0] > 0 else x.square().sum() * x[0, 1].item()


PROGRAMS = {
    "grad": func.grad(energy),
    "grad_and_value": func.grad_and_value(energy),
    "vmap": func.vmap(lambda row: row.outer(row).softmax(0) * STATE["scale"], out_dims=1),
    "chunks": func.vmap(lambda row: row.cumsum(0).mul_(STATE["scale"]), chunk_size=2),
    "draws": func.vmap(lambda row: row + torch.rand(4), randomness="different"),
    "unbatched": lambda x: func.vmap(lambda row: x.sum())(x),
    "vjp": lambda x: func.vjp(field, x)[1](x @ x.T),
    "jvp": lambda x: func.jvp(field, (x,), (x.cos(),)),
    "jacrev": func.jacrev(field),
    "jacfwd": func.jacfwd(field),
    "hessian": func.hessian(energy),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_as_state_and_sizes_change(name):
    def scenario(wrap):
        fast, seen = wrap(lambda x: PROGRAMS[name](x)), []
        for scale, rows in [(2.0, 3)] * 3 + [(3.0, 3), (4.0, 3), (4.0, 2), (4.0, 5), (4.0, 1)]:
            STATE["scale"] = scale
            seen.append(fast(torch.randn(rows, 4)))
        return seen

    as_in_eager(scenario, hits=1, backend="native" if name in ("jvp", "jacrev") else "reference")


def test_tangents_that_are_known_to_be_zero():
    def program(x):
        def parts(y):
            return torch.addcmul(y, x, y, value=2), torch.addcmul(x, x, y.sgn()), y.sgn()

        return func.jvp(parts, (x,), (x.cos(),)), func.grad(lambda y: y.sgn().sum())(x)

    def scenario(wrap):
        fast = wrap(program)
        return [[part.clone() for part in tree_leaves(fast(torch.randn(3)))] for _ in range(4)]

    as_in_eager(scenario, hits=2)


def test_a_branch_on_a_wrapped_value():
    def scenario(wrap):
        fast = wrap(func.grad(branching))
        return [fast(torch.rand(2, 2) * sign) for sign in (1, 1, 1, -1, -1, 1)]

    as_in_eager(scenario, hits=2, backend="reference")


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def loss_of(model):
    return lambda weights, x: func.functional_call(model, weights, (x,)).square().mean()


def test_gradients_for_each_sample():
    def scenario(wrap):
        model = network()
        fast = wrap(func.vmap(func.grad(loss_of(model)), in_dims=(None, 0)))
        seen = [fast(dict(network().state_dict()), torch.randn(3, 4)) for _ in range(5)]
        return seen, list(model.parameters())

    as_in_eager(scenario, hits=3, backend="reference")


def test_backward_through_a_gradient():
    def scenario(wrap):
        model = network()
        loss, weights = loss_of(model), dict(model.named_parameters())

        def step(x):
            gradients = func.grad(loss)(weights, x)
            loss({name: weights[name] - gradients[name] for name in weights}, x + 1).backward()

        fast = wrap(step)
        return [fast(torch.randn(3, 4)) for _ in range(5)], [p.grad for p in weights.values()]

    as_in_eager(scenario, hits=2, backend="reference")


@pytest.mark.parametrize("transform", [func.vmap, func.jacrev])
def test_backward_outside(transform):
    def scenario(wrap):
        model = network()
        fast = wrap(lambda x: transform(model)(x))
        for _ in range(5):
            fast(torch.randn(3, 4)).square().sum().backward()
        return [p.grad for p in model.parameters()]

    expected = {"hits": 3} if transform is func.vmap else {"says": "still needs autograd"}
    as_in_eager(scenario, **expected)


def tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent


REFUSED = {
    "outside torch.func": tangent,
    "tolist() is called under": func.grad(lambda x: x.sum() * x.tolist()[0]),
    "has wrapped is kept": func.grad(lambda x: STATE.update(kept=x) or x.sum()),
    "raises under": lambda x: outcome(func.vmap(torch.Tensor.item), x),
    "sizes of getitem, which depend on the data": lambda x: func.vmap(torch.sin)(x[x > 0]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_runs_as_python(reason):
    def scenario(wrap):
        fast = wrap(lambda x: REFUSED[reason](x))
        return [outcome(fast, torch.randn(6)) for _ in range(4)]

    as_in_eager(scenario, says=reason, backend="reference")
