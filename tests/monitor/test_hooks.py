"""Hooks on modules, tensors and autograd's nodes, with backward inside the call and outside it."""

import functools

import pytest
import torch
from scenarios import as_in_eager
from torch import nn

import graphtap


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def train(wrap, model, forward, is_inside=True, change=lambda: None):
    """Calls `change` halfway."""
    forward = forward if is_inside else wrap(forward)

    def step(x):
        model.zero_grad()
        forward(x).square().sum().backward()
        return x.grad if not is_inside else None, [p.grad for p in model.parameters()]

    step, seen = wrap(step) if is_inside else step, []
    for index in range(8):
        if index == 4:
            change()
        seen.append(step(torch.randn(3, 4, requires_grad=True)))
    return seen


either_way = pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "outside"])


@either_way
@pytest.mark.parametrize("backend", ["reference", "native"])
def test_a_modules_backward_hooks(is_inside, backend):
    def scenario(wrap):
        model, state, log = network(), {"scale": 2.0}, []

        def scale(module, into, out):
            log.append(out[0].sum())
            return (into[0] * state["scale"],)

        model[2].register_full_backward_hook(scale)
        handle = model[0].register_full_backward_pre_hook(lambda module, out: (out[0] + 1,))
        seen = train(
            wrap, model, model, is_inside, lambda: (state.update(scale=3.0), handle.remove())
        )
        return seen, log

    as_in_eager(scenario, hits=5, backend=backend)


@either_way
def test_hooks_that_forward_adds(is_inside):
    def scenario(wrap):
        model, state, log = network(), {"shift": 1.0}, []

        def forward(x):
            hidden = []
            with model[0].register_forward_hook(lambda module, args, out: hidden.append(out)):
                y = model(x)
            hidden[0].register_hook(lambda gradient: gradient * mask + state["shift"])
            hidden[0].register_hook(lambda gradient: gradient * 0).remove()
            hidden[0].register_hook(log.append)
            x.register_hook(lambda gradient: log.append(gradient * mask))
            mask = hidden[0] > 0  # only now, so the hooks see a variable that was set later
            y.register_hook(torch.neg)
            return y.relu_()

        seen = train(wrap, model, forward, is_inside, lambda: state.update(shift=2.0))
        return seen, log, len(model[0]._forward_hooks)

    as_in_eager(scenario, hits=5, backend="reference")


@either_way
def test_a_handle_that_is_kept(is_inside):
    def scenario(wrap):
        model, handles = network(), []

        def forward(x):
            y = model(x)
            handles.append(y.register_hook(torch.neg))
            return y

        fast = forward if is_inside else wrap(forward)

        def removing(x):
            y = fast(x)
            handles.pop().remove()
            return y

        seen = train(wrap if is_inside else lambda f: f, model, fast if is_inside else removing)
        return seen, [handle.remove() for handle in handles]

    as_in_eager(scenario, hits=5, backend="reference")


def scaled(gradient, state):
    return gradient * state["scale"]


@pytest.mark.parametrize("change", ["state", "added", "removed", "replaced"])
def test_hooks_on_a_leaf(change):
    def scenario(wrap):
        model, state = network(), {"scale": 2.0}
        weight = model[0].weight
        handle = weight.register_hook(functools.partial(scaled, state=state))

        def apply_change():
            if change == "state":
                state["scale"] = 3.0
            if change in ("removed", "replaced"):
                handle.remove()
            if change in ("added", "replaced"):
                weight.register_hook(lambda gradient: gradient + 1)

        return train(wrap, model, model, change=apply_change)

    as_in_eager(scenario, hits=5, backend="reference")


def test_a_hook_on_a_leaf_for_one_backward():
    def scenario(wrap):
        layer = nn.Linear(4, 2)

        def step(x):
            with layer.weight.register_hook(lambda gradient: gradient * x[0]):
                layer(x).sum().backward()
            layer(x).sum().backward()

        fast = wrap(step)
        return [fast(torch.randn(3, 4)) for _ in range(5)], layer.weight.grad

    as_in_eager(scenario, hits=3, backend="reference")


def test_an_optimizer_in_each_parameters_hook():
    def scenario(wrap):
        model = network()
        optimizers = {p: torch.optim.SGD([p], lr=0.1, momentum=0.5) for p in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        group = optimizers[model[0].bias].param_groups[0]
        return train(wrap, model, model, change=lambda: group.update(lr=0.01)), model.state_dict()

    as_in_eager(scenario, hits=5)


@either_way
def test_a_hook_on_an_ops_node(is_inside):
    def scenario(wrap):
        model = network()

        def forward(x):
            y = model(x)
            y.grad_fn.register_hook(lambda into, out: tuple(2 * part for part in into))
            return y

        return train(wrap, model, forward, is_inside)

    expected = {"hits": 5} if is_inside else {"says": "does not run backward itself"}
    as_in_eager(scenario, backend="reference", **expected)


REFUSED = {
    "leaves it there": lambda model, x: model.register_forward_hook(lambda *args: args[2] + 1),
    "keeps the handle": lambda model, x: vars(model).update(kept=x.register_hook(torch.neg)),
    "next_functions of an autograd node": lambda model, x: (x + 1).grad_fn.next_functions,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_runs_as_python(reason):
    def scenario(wrap):
        model = network()
        return train(wrap, model, lambda x: (REFUSED[reason](model, x), model(x))[1])

    as_in_eager(scenario, says=reason, backend="reference")


@pytest.mark.parametrize("kind", ["builtin", "marked"])
def test_a_leafs_hook_that_cannot_be_watched(kind):
    def scenario(wrap):
        model, log = network(), []
        model[0].bias.register_hook(log.append if kind == "builtin" else graphtap.eager(log.append))
        return train(wrap, model, model), log

    as_in_eager(scenario, says="graphtap cannot watch", backend="reference")
