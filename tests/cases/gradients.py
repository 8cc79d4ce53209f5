"""Autograd as research code uses it: Functions, hooks, checkpoints, and backward inside the call or
after it.
"""

import contextlib
import io
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


def _run(f, *args):
    return [f(torch.randn(3, 4), *args) for _ in range(3)]


def _across(f, *changes):
    """Calls before and after each change."""
    seen = _run(f)
    for change in changes:
        change()
        seen += _run(f)
    return seen


def second_derivative_through_the_call(wrap):
    """The caller differentiates twice, and with batched gradients."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh())
    f, seen = wrap(lambda x: model(x)), []
    for _ in range(4):
        x = torch.randn(3, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(f(x).square().sum(), x, create_graph=True)
        seen += torch.autograd.grad(slope.square().sum(), [x, model[0].weight])
    model.eval()
    return seen + [
        torch.autograd.functional.jacobian(f, torch.randn(3, 4), vectorize=True) for _ in range(3)
    ]


def gradient_of_a_returned_intermediate(wrap):
    """The caller asks for the gradient of one result with respect to another."""
    layer = nn.Linear(4, 4)

    def program(x):
        hidden = layer(x).tanh()
        return hidden, hidden.square().sum()

    f = wrap(program)
    return [torch.autograd.grad(loss, hidden) for hidden, loss in _run(f) + _run(f)]


def function_saves_an_intermediate(wrap):
    """A Function saves a mask of its own making, and a hook reverses a gradient."""

    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x > 0)
            return x.abs()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def program(x):
        y = Gate.apply(x)
        y.register_hook(lambda grad: -2 * grad)
        return y.square().sum()

    f = wrap(program)
    return [
        torch.autograd.grad(f(x), x) for x in [torch.randn(4, requires_grad=True) for _ in range(5)]
    ]


def loss_printed_in_a_step(wrap):
    """A training step prints its loss, with the name of its grad_fn."""
    layer = nn.Linear(4, 1)

    def step(x):
        loss = layer(x).square().mean()
        loss.backward()
        print(loss.round(decimals=2))

    f = wrap(step)
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        _run(f) + _run(f)
    return stream.getvalue(), layer.weight.grad


def recurrent_layer_trained(wrap):
    """An LSTM is trained inside the call, and differentiated outside another."""
    lstm = nn.LSTM(4, 4)
    optimizer = torch.optim.RMSprop(lstm.parameters(), lr=1e-3)

    def step(x):
        optimizer.zero_grad()
        loss = lstm(x)[0].square().mean()
        loss.backward()
        optimizer.step()
        return loss

    f, g = wrap(step), wrap(lambda x: lstm(x)[0])
    return _run(f) + _run(f) + [torch.autograd.grad(y.sum(), lstm.weight_ih_l0) for y in _run(g)]


def attention_kernel_chosen(wrap):
    """Only the kernel that the block chooses has a second derivative."""
    layer = nn.Linear(4, 4)

    def program(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*[layer(x)[None, None]] * 3)

    slopes = [
        torch.autograd.grad(y.square().sum(), layer.weight, create_graph=True)[0]
        for y in _run(wrap(program))
    ]
    return [
        torch.autograd.grad(slope.sum(), layer.weight) for slope in slopes
    ], torch.backends.cuda.flash_sdp_enabled()


def checkpoints_without_gradients(wrap):
    """Both kinds of checkpoint get a closure over a tensor."""

    def program(x):
        scale = x.sum()
        return [checkpoint(lambda y: y * scale, x, use_reentrant=flag) for flag in (False, True)]

    with torch.no_grad():
        return _run(wrap(program))


def checkpoint_of_a_closure(wrap):
    """A Function keeps a new closure over a module for its backward."""
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    f = wrap(lambda x: checkpoint(lambda y: second(y).tanh(), first(x), use_reentrant=True))
    sum(_run(f)).sum().backward()
    return first.weight.grad, second.weight.grad


def penalty_scaled_by_a_schedule(wrap):
    """A number that varies is in a gradient which is differentiated again; may run python"""
    layer = nn.Linear(4, 2)

    def step(x, scale):
        (gradient,) = torch.autograd.grad(
            (layer(x) * scale).square().sum(), layer.weight, create_graph=True
        )
        layer.zero_grad()
        gradient.square().mean().backward()
        return layer.weight.grad

    f = wrap(step)
    return [f(torch.randn(3, 4), 0.9**power) for power in range(1, 6)]


def context_keeps_python_objects(wrap):
    """A Function keeps a shape that varies, a list of its own that backward empties, and a dict
    that changes later.
    """
    options = {"scale": 2.0}

    class Total(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, options):
            ctx.shape, ctx.stack, ctx.options, ctx.scratch = x.shape, [3.0], options, x
            del ctx.scratch
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            scale = ctx.stack.pop() * ctx.options["scale"] + hasattr(ctx, "scratch")
            return gradient.new(ctx.shape).fill_(scale), None

    f, seen = wrap(lambda x: Total.apply(x, options)), []
    for rows in (2, 2, 3, 4, 5):
        total = f(x := torch.randn(rows, 4, requires_grad=True))
        options["scale"] += 1
        seen += torch.autograd.grad(total, x)
    return seen


def context_keeps_a_list_that_grows(wrap):
    """The program appends to a list after a Function has kept it; may run python"""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, users):
            ctx.users = users
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * len(ctx.users), None

    def program(x):
        y = Scale.apply(x, users := [])
        users.append("head")
        return y.sum()

    f, x = wrap(program), torch.ones(2, requires_grad=True)
    return [torch.autograd.grad(f(x), x) for _ in range(3)]


def input_normalised_in_place(wrap):
    """Backward needs an input that the call wrote twice."""
    layer = nn.Conv2d(2, 2, 3)

    def program(x):
        x -= 0.5
        x /= 2
        return layer(x)

    f = wrap(program)
    return [torch.autograd.grad(f(torch.rand(1, 2, 4, 4)).sum(), layer.weight) for _ in range(3)]


def written_input_changed_before_backward(wrap):
    """The call writes part of an input that backward needs, and the caller then writes it again."""
    layer, seen = nn.Conv2d(2, 2, 3), []

    def program(x):
        x[:, 0].sub_(0.5)
        return layer(x)

    f = wrap(program)
    for _ in range(3):
        total = f(x := torch.rand(1, 2, 4, 4)).sum()
        x.zero_()
        try:
            seen += torch.autograd.grad(total, layer.weight)
        except RuntimeError as error:
            seen.append("modified by an inplace operation" in str(error))
    return seen


def backward_would_fail_but_is_never_run(wrap):
    """A result that backward needs is changed in place, and nothing warns."""
    layer = nn.Linear(4, 4)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        return _run(wrap(lambda x: layer(x).sigmoid().mul_(2))), len(seen)


def python_in_backward_inside_a_step(wrap):
    """A Function's backward reads state that changes, and a hook counts, while backward runs inside
    the call.
    """
    layer, state = nn.Linear(4, 2), {"scale": 1.0, "count": 0}

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factors = [2.0]
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * state["scale"] * ctx.factors[0]

    def count(gradient):
        state["count"] += 1

    def step(x):
        layer.zero_grad()
        (y := layer(x)).register_hook(count)
        (loss := Scale.apply(y).square().sum()).backward()
        return loss, layer.weight.grad

    return _across(wrap(step), lambda: state.update(scale=3.0)), state


def critic_frozen_for_half_a_step(wrap):
    """An adversarial step switches requires_grad off and on again around one of its two
    backwards.
    """
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    first, second = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())

    def step(x):
        critic.requires_grad_(True)
        second.zero_grad()
        (critic(maker(x).detach()) - critic(x)).square().mean().backward()
        second.step()
        for parameter in critic.parameters():
            parameter.requires_grad = False
        first.zero_grad()
        critic(maker(x)).square().mean().backward()
        first.step()

    f = wrap(step)
    return _run(f), _run(f), maker.weight, critic.weight, critic.weight.grad
