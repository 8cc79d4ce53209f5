"""Every elementwise rule on awkward values, for each instruction set."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends.cpu.kernel_checks import ISAS
from compiler.plans import assert_same, aten_calls, check, plan_for, run_on_kernels

INF, NAN = math.inf, math.nan
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.5,
    -3.5,
    1e-40,
    -1e-40,
    1e-20,
    88.5,
    -100.0,
    89.0,
    1e7,
    -3e38,
    3e38,
    INF,
    -INF,
    NAN,
]
EXACT = [
    torch.neg,
    torch.abs,
    torch.relu,
    torch.floor,
    torch.ceil,
    torch.trunc,
    torch.round,
    torch.reciprocal,
    torch.sign,
]
EXACT += [
    torch.isnan,
    torch.isinf,
    F.hardtanh,
    F.leaky_relu,
    lambda x: x.clamp_min(NAN),
    lambda x: x.bfloat16(),
    torch.Tensor.bool,
]
ROUNDED = [
    torch.exp,
    torch.expm1,
    torch.log,
    torch.log1p,
    torch.tanh,
    torch.erf,
    torch.sin,
    torch.cos,
    torch.sqrt,
    torch.rsqrt,
]
ROUNDED += [torch.sigmoid, lambda x: x**3, lambda x: x**-2]
ACTIVATIONS = [
    F.silu,
    F.elu,
    F.softplus,
    F.mish,
    F.hardswish,
    F.hardsigmoid,
    lambda x: F.gelu(x, approximate="tanh"),
]
PAIRWISE = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.div,
    torch.lt,
    torch.ge,
    torch.eq,
    torch.ne,
    torch.logical_and,
]
EXTREMA = [torch.maximum, torch.minimum]


@pytest.fixture(params=ISAS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("GRAPHTAP_ISA", request.param)


def results(functions, *inputs):
    def function(*xs):
        return [f(*xs) for f in functions]

    plan = plan_for(function, *inputs)
    assert not aten_calls(plan)
    return zip(run_on_kernels(plan, *inputs), function(*inputs))


def assert_same_zeros(found, expected):
    if expected.is_floating_point():
        assert torch.equal(found[expected == 0].signbit(), expected[expected == 0].signbit())


def test_unary_functions(instruction_set):
    torch.manual_seed(0)
    x = torch.cat(
        [
            torch.tensor(SPECIAL),
            torch.randn(3000) * 3,
            torch.randn(3000) * torch.logspace(-12, 6, 3000),
        ]
    )
    for function, (found, expected) in zip(
        EXACT + ROUNDED + ACTIVATIONS, results(EXACT + ROUNDED + ACTIVATIONS, x)
    ):
        rtol, atol = (
            (0, 0) if function in EXACT else (4e-7, 1e-38) if function in ROUNDED else (1e-6, 1e-6)
        )
        assert_same(found, expected, rtol=rtol, atol=atol)
        if function not in ACTIVATIONS:
            assert_same_zeros(found, expected)


def test_pairs_of_special_values(instruction_set):
    x = torch.tensor(SPECIAL)
    for function, (found, expected) in zip(
        PAIRWISE + EXTREMA, results(PAIRWISE + EXTREMA, x[:, None], x)
    ):
        assert_same(found, expected, rtol=0, atol=0)
        if function in PAIRWISE:
            assert_same_zeros(found, expected)


def test_reductions_of_special_values(instruction_set):
    x = torch.tensor(
        [
            [-INF] * 19,
            [NAN, *range(18)],
            [*range(18), NAN],
            [INF, *range(18)],
            [-INF, *range(18)],
            [3.0] * 19,
        ]
    )
    names = ["sum", "amax", "amin", "argmax", "argmin", "softmax", "log_softmax", "any"]
    functions = [
        lambda x, name=name, dim=dim: getattr(x, name)(dim) for name in names for dim in (0, 1)
    ]
    for found, expected in results(functions, x):
        assert_same(found, expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_integers_wrap_and_round_as_in_eager(dtype):
    info = torch.iinfo(dtype)
    x = torch.tensor([info.min, info.max, 0, 1, 7, info.max - 6, info.min + 7], dtype=dtype)
    y = torch.tensor([info.max, 2, 3, info.min // 7 or 5], dtype=dtype)[:, None]
    functions = [
        torch.add,
        torch.sub,
        torch.mul,
        torch.floor_divide,
        torch.remainder,
        torch.div,
        torch.bitwise_xor,
    ]
    for found, expected in results(
        [*functions, lambda a, b: a.abs() - (-b).sum(), lambda a, b: a.to(torch.int8)], x, y
    ):
        assert_same(found, expected, rtol=0, atol=0)


def test_type_promotion():
    def function(half, single, wide_scalar, integer, flag):
        mixed = (
            half * single,
            single + wide_scalar,
            integer / 2,
            integer * 2.5,
            flag + flag,
            flag * 3,
        )
        return (
            *mixed,
            half * 0.1 + half - 0.3,
            half > 0.1,
            integer + half,
            integer < 2.5,
            torch.where(flag, integer, single),
        )

    half = torch.tensor([0.1, 0.2, 257.0, -3.0]).bfloat16()
    inputs = (
        half,
        torch.randn(4),
        torch.tensor(0.1).double(),
        torch.tensor([1, 2, 3, 259]),
        torch.tensor([1, 0, 1, 0]).bool(),
    )
    plan = plan_for(function, *inputs)
    assert not aten_calls(plan)
    check(plan, function, *inputs, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_float_is_converted_as_in_eager(instruction_set, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = (every.double() + every.double().roll(1)).div(2).float()
    near = torch.cat([ties, ties * (1 + 2**-22), ties * (1 - 2**-22), torch.tensor([65520.0, 1e9])])
    functions = [
        lambda x, _: x.float(),
        lambda _, y: y.to(dtype),
        lambda _, y: (y[1:].double() * 1).to(dtype),  # which halves the lanes
    ]
    for found, expected in results(functions, every, near):
        assert_same(found, expected, rtol=0, atol=0)
        assert_same_zeros(found, expected)


def test_a_product_is_rounded_before_it_is_added():
    x, y = torch.randn(100), torch.randn(100)
    assert torch.equal(
        plan_for(lambda x, y, z: x * y - z, x, y, x * y)(x, y, x * y)[0], torch.zeros(100)
    )


def test_a_long_sum_stays_accurate():
    x = torch.full((3_000_017,), 0.1)
    assert plan_for(torch.sum, x)(x)[0].item() == pytest.approx(x.double().sum().item(), rel=3e-6)


def test_rows_are_read_backwards_in_every_dtype(instruction_set):
    def flipped(*tensors):
        return [x.flip(1) for x in tensors]

    x = torch.randint(-128, 128, (3, 37))
    inputs = [
        x,
        x > 0,
        *(x.to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.uint8, torch.int16)),
    ]
    plan = plan_for(flipped, *inputs)
    assert not aten_calls(plan)
    check(plan, flipped, *inputs, rtol=0, atol=0)
