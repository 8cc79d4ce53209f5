"""A plan that gives up must not draw random numbers, or call a custom op, a second time."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from backends.cpu.kernel_checks import seeded  # noqa: F401
from compiler.plans import assert_same, aten_calls, check, plan_for, plans_built, restarts, steps

import graphtap
from graphtap.compiler.restarts import _draw_again, draw

calls = []


@torch.library.custom_op("graphtap_restarts::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    calls.append(len(calls))
    return x + torch.rand(x.shape)


jitter.register_fake(torch.empty_like)

EFFECTS = {
    "dropout": F.dropout,
    "large dropout": lambda x: x + F.dropout(x.new_ones(512, *x.shape)).mean(0),
    "noise": lambda x: x + torch.randn_like(x),
    "custom op": jitter,
}


def weight_gradient(x):
    options = [1, 1], [1, 1], [1, 1], False, [0], 1, [False, True, False]
    return torch.ops.aten.convolution_backward(
        x, x.nan_to_num(1, 1, 1), x.new_ones(16, 16, 3, 3), None, *options
    )[1]


# The op, its kernel's name, and a value that it leaves to ATen.
HARD = {
    "attention": (
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        "_scaled_dot",
        torch.nan,
    ),
    "norm": (lambda x: F.layer_norm(x, x.shape[-1:]), "native_layer_norm", 1e36),
    "weight gradient": (weight_gradient, "convolution_backward", torch.inf),
}


@pytest.mark.parametrize(
    ("effect", "hard"),
    [
        *((effect, "norm") for effect in EFFECTS),
        *(("dropout", hard) for hard in HARD if hard != "norm"),
    ],
)
def test_hard_values_between_effects(effect, hard):
    op, name, value = HARD[hard]

    def function(x):
        before = EFFECTS[effect](x)
        return before, EFFECTS[effect](op(before)), torch.rand(3)

    x = torch.randn(2, 16, 6, 16)
    plan = plan_for(function, x)
    assert any(name in step for step in steps(plan)) and not any(
        name in call for call in aten_calls(plan)
    )
    check(plan, function, x, atol=1e-3, rtol=1e-4)
    x[0, :, 0, :8] = value
    calls.clear()
    check(plan, function, x, gives_up=True)
    assert len(calls) == (4 if effect == "custom op" else 0)


def test_an_error_leaves_the_generator_as_eager_does():
    def function(table, indices):
        return F.dropout(F.dropout(table)[indices]) + 1

    table, states = torch.randn(4, 8), []
    for program in (plan_for(function, table, torch.tensor([0, 1])), function):
        torch.manual_seed(0)
        with pytest.raises(IndexError):
            program(table, torch.tensor([0, 4]))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_noise_is_not_drawn_again_from_numbers_that_another_thread_took():
    x = torch.empty(256)
    theirs, first = draw(x, 0.5)
    _, second = draw(x, 0.5)
    assert torch.equal(_draw_again(first, x, 0.5), theirs)
    assert not torch.equal(_draw_again(first._replace(after=second.after), x, 0.5), theirs)


def test_training_with_dropout_on_nan():
    def model(weight, x):
        x = F.dropout(x @ weight)
        return F.dropout(F.scaled_dot_product_attention(x, x, x, is_causal=True))

    def step(program, x):
        torch.manual_seed(0)
        out = program(x)
        return out, *torch.autograd.grad(out.sum(), x), torch.rand(3)

    eager, x = (
        partial(model, torch.randn(16, 16) / 4),
        torch.randn(2, 4, 160, 16, requires_grad=True),
    )
    fast = graphtap.compile(eager)
    with plans_built() as plans, restarts() as restarted:
        for _ in range(3):
            step(fast, x)
        assert plans and not restarted
        x.data[0, 1, 100, 3] = torch.nan
        hits = graphtap.explain(fast).hits
        assert_same(step(fast, x), step(eager, x))
    assert restarted and graphtap.explain(fast).hits == hits + 1
