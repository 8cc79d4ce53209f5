"""Transposed and 3-D convolution, and the gradients of every kind of convolution."""

from functools import partial

import pytest
import torch
from backends.cpu.kernel_checks import (  # noqa: F401
    BEST_ISA,
    build,
    check,
    check_sizes,
    every_isa,
    random,
    seeded,
)
from compiler.plans import restarts

from graphtap.backends.cpu.ops import taps

aten = torch.ops.aten

# The input's shape, the weight's, and the options.
CASES = {
    "strided": ((2, 20, 13, 10), (37, 20, 3, 3), {"stride": 2, "padding": 1}),
    "wider than its window": ((2, 17, 9, 11), (16, 17, 1, 2), {"stride": 3}),
    "smaller than its stride": ((1, 16, 1, 2), (16, 16, 3, 3), {"stride": 4, "padding": 1}),
    "dilated": ((1, 16, 40, 37), (16, 16, 3, 2), {"stride": (2, 3), "dilation": (2, 4)}),
    "padded far": ((1, 16, 3, 3), (16, 16, 1, 1), {"padding": 2}),
    "groups": ((2, 51, 7, 6), (60, 17, 3, 3), {"groups": 3, "padding": 1}),
    "groups, deep": ((1, 272, 3, 4), (288, 136, 1, 1), {"groups": 2}),
    "depthwise": ((2, 37, 20, 13), (37, 1, 3, 3), {"groups": 37, "padding": 1}),
    "depthwise, strided": ((1, 40, 9, 8), (40, 1, 5, 4), {"groups": 40, "stride": 2, "padding": 2}),
    "transposed": (
        (2, 20, 5, 6),
        (20, 19, 4, 3),
        {"transposed": True, "stride": 2, "padding": 1, "output_padding": (1, 0)},
    ),
    "transposed, groups": ((1, 32, 4, 4), (32, 17, 3, 3), {"transposed": True, "groups": 2}),
    "transposed signal": ((1, 16, 30), (16, 24, 16), {"transposed": True, "stride": 8}),
    "volume": ((2, 16, 5, 6, 7), (18, 16, 3, 2, 3), {"stride": (1, 2, 1), "padding": (1, 0, 2)}),
    "volume, depthwise": ((1, 17, 4, 5, 6), (17, 1, 3, 3, 3), {"groups": 17, "padding": 1}),
    "volume, transposed": ((1, 16, 3, 2, 4), (16, 16, 2, 3, 2), {"transposed": True, "stride": 2}),
}


def arguments(x, stride=1, padding=0, dilation=1, transposed=False, output_padding=0, groups=1):
    def each(n):
        return [n] * (x.ndim - 2) if isinstance(n, int) else n

    return each(stride), each(padding), each(dilation), transposed, each(output_padding), groups


def forward(x, weight, bias=None, **options):
    return aten.convolution(x, weight, bias, *arguments(x, **options))


def backward(gradient, x, weight, wanted=(True, True, False), **options):
    found = aten.convolution_backward(
        gradient, x, weight, gradient.shape[1:2], *arguments(x, **options), wanted
    )
    return [result for result, asked in zip(found, wanted) if asked]


def channels_last(batch, channels, *sizes):
    return random(batch, *sizes, channels).movedim(-1, 1)


def tensors(name):
    shape, weight, options = CASES[name]
    x, weight = channels_last(*shape), random(*weight)
    return channels_last(*forward(x, weight, **options).shape), x, weight


@pytest.fixture
def at_any_shape(monkeypatch):
    monkeypatch.setattr(taps, "is_faster", lambda *_, **__: True)


@every_isa
def test_convolutions_and_their_gradients(isa, at_any_shape):
    cases = {}
    for name in CASES if isa == BEST_ISA else ["strided", "depthwise, strided"]:
        options, (gradient, x, weight) = CASES[name][2], tensors(name)
        wanted = (True, isa == BEST_ISA or "groups" in options, name == "volume")
        cases[name, "backward"] = partial(backward, wanted=wanted, **options), gradient, x, weight
        if options.get("transposed") or x.ndim == 5:
            bias = [random(gradient.shape[1])] if name == "volume" else []
            cases[name] = partial(forward, **options), x.detach(), weight.detach(), *bias
    source = check(cases, isa=isa).source
    assert "convolve_taps" in source and "tap_gradients" in source


def test_what_aten_does_faster_is_left_to_it():
    cases = {
        name: (partial(backward, **CASES[name][2]), *tensors(name))
        for name in ("groups", "volume", "transposed, groups")
    }
    check(cases, on_aten=["convolution_backward"] * 3)


@pytest.mark.parametrize("name", ["strided", "depthwise"])
def test_nan_and_infinity_give_what_they_do_in_eager(name):
    function = partial(backward, **CASES[name][2])
    for position, value in [(0, torch.inf), (0, torch.nan), (1, -torch.inf), (2, torch.inf)]:
        inputs = tensors(name)
        plan = build(lambda *inputs: tuple(function(*inputs)), inputs)
        inputs[position][0, 0, 0, 0] = value
        with restarts() as restarted:
            found = plan(*inputs)
        assert restarted or position == 1  # which meets no padding
        torch.testing.assert_close(found, function(*inputs), equal_nan=True, rtol=0, atol=1e-3)


def test_an_outlier_reaches_only_its_windows():
    function = partial(backward, **CASES["strided"][2])
    gradient, x, weight = tensors("strided")
    plan = build(lambda *inputs: tuple(function(*inputs)), (gradient, x, weight))
    gradient[0, :, 2, 2], gradient[1] = 1e20, 0
    exact = function(gradient.double(), x.double(), weight.double())
    scales = function(gradient.abs(), x.abs(), weight.abs())
    for found, right, scale in zip(plan(gradient, x, weight), exact, scales):
        assert ((found - right).abs() <= 2e-5 * scale).all()


@pytest.mark.parametrize("name", ["strided", "depthwise, strided"])
def test_sizes_vary(name):
    (_, channels, *_), shape, options = CASES[name]
    weight = torch.randn(shape)

    def make_inputs(batch, height, width):
        x = channels_last(batch, channels, height, width)
        return channels_last(*forward(x, weight, **options).shape), x, weight

    def input_gradient(gradient, x, weight):
        of_input, of_weight = backward(gradient, x, weight, **options)
        return of_input + of_weight.sum()

    check_sizes(input_gradient, make_inputs, [(2, 21, 26), (4, 4, 7), (3, 33, 18)])
