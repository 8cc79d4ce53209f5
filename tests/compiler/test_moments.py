"""Means and variances of constant rows, of large means, and of huge and tiny values."""

import pytest
import torch
import torch.nn.functional as F
from backends.cpu.kernel_checks import build, every_isa, seeded  # noqa: F401
from compiler.hard_values import HARD_VALUES, assert_keeps_what_eager_keeps
from compiler.plans import (
    assert_same,
    aten_calls,
    check,
    plan_for,
    plans_built,
    restarts,
    run_on_kernels,
)

import graphtap


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "long layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(x, 2),
    "group, channels last": lambda x: F.group_norm(channels_last(x), 2),
    "instance": F.instance_norm,
    "batch": batch_norm,
    "batch, channels last": lambda x: batch_norm(channels_last(x)),
}
IN_FLOAT64 = {
    "batch, strided": lambda x: batch_norm(x.mT),
    "std of rows": lambda x: x.std(-1),
    "var of columns": lambda x: x.var((0, 1), correction=0),
    "var_mean": lambda x: torch.stack(torch.var_mean(x, (1, 2, 3))),
}
SUMS = {
    "std": torch.std,
    "mean": lambda x: x.mean(-1),
    "mean of columns": lambda x: x.flatten(0, 2).mean(0),
    "norm": lambda x: x.norm(dim=-1),
    "rms": lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(1),
}
SHAPE = (2, 6, 50, 37)


def each(functions):
    return lambda x: tuple(function(x) for function in functions.values())


@every_isa
def test_a_constant_has_no_variance(isa):
    functions = NORMS | {
        name: IN_FLOAT64[name] for name in ("batch, strided", "std of rows", "var of columns")
    }
    plan = build(each(functions), [torch.ones(SHAPE)], isa=isa)
    assert not aten_calls(plan)
    for value in (0.1, 255.7, 1234.567, -1e9, 3.3e15):
        for name, result in zip(functions, run_on_kernels(plan, torch.full(SHAPE, value))):
            assert not result.any(), (name, value)


def test_hard_values():
    functions, x = NORMS | IN_FLOAT64 | SUMS, torch.randn(SHAPE)
    plan = plan_for(each(functions), x)
    assert not aten_calls(plan)
    for kind in ("tiny", "constant", "a large mean", "one outlier"):
        hard = HARD_VALUES[kind](x)
        for found, (name, function) in zip(run_on_kernels(plan, hard), functions.items()):
            try:
                assert_keeps_what_eager_keeps(found, function(hard), function(hard.double()))
            except AssertionError as error:
                pytest.fail(f"{name}, {kind}: {error}")


@pytest.mark.parametrize("name", ["layer", "group, channels last", "batch"])
def test_squares_that_overflow_are_left_to_aten(name):
    x = torch.randn(SHAPE)
    for hard in (
        x * 1e20,
        torch.full_like(x, torch.finfo(x.dtype).min),
        HARD_VALUES["one infinity"](x),
    ):
        plan = plan_for(NORMS[name], x)
        with restarts() as restarted:
            assert_same(plan(hard)[0], NORMS[name](hard), rtol=0, atol=0)
        assert restarted


@pytest.mark.parametrize("scale", [1e-25, 1e20, 1e30])
def test_what_eager_computes_in_float64_keeps_its_range(scale):
    x = torch.randn(SHAPE) * scale
    plan = plan_for(each(IN_FLOAT64), x)
    assert not aten_calls(plan)
    for found, function in zip(run_on_kernels(plan, x), IN_FLOAT64.values()):
        assert_keeps_what_eager_keeps(found, function(x), function(x.double()))


def test_the_norm_of_one_huge_element():
    def function(x):
        return x.norm(), x[None].norm(dim=0), torch.linalg.vector_norm(x, dim=0)

    x = torch.tensor(1e20)
    check(plan_for(function, x), function, x)


def test_a_variance_without_degrees_of_freedom_warns():
    fast = graphtap.compile(lambda x: x.var(1, correction=2) + 1)
    with plans_built() as plans:
        for size in range(5, 9):
            fast(torch.randn(3, size))
    assert plans and not aten_calls(plans[-1])
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert fast(torch.randn(3, 2)).isinf().all()


def test_strided_batch_norm_subtracts_a_large_running_mean_first():
    def function(x, mean, variance):
        return F.batch_norm(x.mT, mean, variance)

    inputs = torch.randn(2, 37, 6) + 1e6, torch.full((6,), 1e6), torch.rand(6) + 1
    plan = plan_for(function, *inputs)
    assert not aten_calls(plan)
    check(plan, function, *inputs)
