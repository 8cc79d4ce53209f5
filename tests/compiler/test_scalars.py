"""How ops convert their numbers: rounding to bfloat16, and overflow."""

import pytest
import torch
import torch.nn.functional as F
from compiler.plans import aten_calls, plan_for, plans_built, restarts, run_on_kernels

import graphtap

aten = torch.ops.aten

WITH_A_NUMBER = {
    "add": lambda x, y, n: x + n,
    "rsub": lambda x, y, n: n - x,
    "mul": lambda x, y, n: x * n,
    "div": lambda x, y, n: x / n,
    "rdiv": lambda x, y, n: torch.div(n, x),
    "mul by a tensor": lambda x, y, n: x * (y[0].float() * 0 + n),
    "alpha": lambda x, y, n: x.add(y, alpha=n),
    "alpha, subtracted": lambda x, y, n: torch.rsub(x, y, alpha=n),
    "alpha of each": lambda x, y, n: torch._foreach_sub([x], [y], alpha=n)[0],
    "addcmul": lambda x, y, n: x.addcmul(y, y, value=n),
    "addcdiv": lambda x, y, n: x.addcdiv(x, y, value=n),
    "lerp": lambda x, y, n: x.lerp(y, n),
    "lerp by a tensor": lambda x, y, n: x.lerp(y, y[0].float() * 0 + n),
    "le": lambda x, y, n: x <= n,
    "eq": lambda x, y, n: x == n,
    "clamp": lambda x, y, n: x.clamp(-n, n),
    "hardtanh": lambda x, y, n: F.hardtanh(x, -n, n),
    "hardtanh's gradient": lambda x, y, n: aten.hardtanh_backward(y, x, -n, n),
    "threshold": lambda x, y, n: F.threshold(x, n, -n),
    "threshold's gradient": lambda x, y, n: aten.threshold_backward(y, x, n),
    "leaky_relu": lambda x, y, n: F.leaky_relu(x, n),
    "leaky_relu's gradient": lambda x, y, n: aten.leaky_relu_backward(y, x, n, False),
    "where": lambda x, y, n: torch.where(y > 0, x, n) * y,
    "masked_fill": lambda x, y, n: x.masked_fill(y > 0, n) * y,
    "full": lambda x, y, n: x * torch.full_like(x, n),
}


def test_numbers_round_to_bfloat16_as_in_eager():
    # Each rounds to a neighbour on another side. The length is a multiple of 64, since ATen rounds
    # the rest otherwise.
    cases = [(name, n) for name in WITH_A_NUMBER for n in (0.2, 0.7)]
    magnitudes = torch.arange(0x3C00, 0x4400, dtype=torch.int16).view(torch.bfloat16)
    x = torch.cat([magnitudes, -magnitudes])
    y = torch.randn(len(x), generator=torch.Generator().manual_seed(0)).bfloat16()

    def function(x, y):
        return [WITH_A_NUMBER[name](x, y, n) for name, n in cases]

    plan = plan_for(function, x, y)
    assert not aten_calls(plan)
    pairs = zip(cases, run_on_kernels(plan, x, y), function(x, y))
    assert [case for case, found, expected in pairs if not torch.equal(found, expected)] == []


MAY_OVERFLOW = {
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n),
    "masked_fill_": lambda x, n: x.masked_fill_(x > 0, n),
    "full": lambda x, n: x + torch.full(x.shape, n, dtype=x.dtype),
    "fill_": lambda x, n: x.fill_(n),
    "setitem": lambda x, n: x.__setitem__(slice(2), n),
    "where": lambda x, n: torch.where(x > 0, x, n),
    "clamp": lambda x, n: x.clamp(max=n),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n) + 1,
    "alpha": lambda x, n: x.add_(x.sin(), alpha=n),
    "addcmul of each": lambda x, n: torch._foreach_addcmul([x], [x], [x], [n]),
    "after dropout": lambda x, n: (F.dropout(x) * n, x.lerp(x.sin(), n)),
    "index_fill": lambda x, n: x.index_fill(0, torch.tensor([1]), n),
    "mul": lambda x, n: F.dropout(x) * n,
}


def outcome(program, dtype, number):
    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 64, dtype=dtype)
    try:
        return x, program(x, number)
    except (RuntimeError, ValueError, OverflowError) as error:
        return x, {repr(error): 0}


@pytest.mark.parametrize("name", MAY_OVERFLOW)
def test_a_varying_float_overflows_as_in_eager(name):
    program = MAY_OVERFLOW[name]
    dtype, too_large = (torch.bfloat16, 3.4e38) if name == "masked_fill_" else (torch.float32, 1e39)
    fast = graphtap.compile(program)
    with plans_built() as plans, restarts() as restarted:
        for number in (0.5, 1.5, 2.5, 3.5, 4.5, 5.5, -torch.inf, 1e30):
            torch.testing.assert_close(
                *(outcome(f, dtype, number) for f in (fast, program)), equal_nan=True
            )
    assert plans and not restarted and graphtap.explain(fast).hits >= 4
    for number in (too_large, -1e300, 6.5):
        torch.testing.assert_close(
            *(outcome(f, dtype, number) for f in (fast, program)), equal_nan=True
        )


TAKES_AN_INT = {
    "setitem": lambda x, n: x.__setitem__(1, n),
    "setitem of a sum": lambda x, n: x.__setitem__(x > 0, n + 1),
    "after dropout": lambda x, n: F.dropout(x).masked_fill(x > 0, n),
}


@pytest.mark.parametrize("name", TAKES_AN_INT)
def test_a_varying_int_overflows_as_in_eager(name):
    program = TAKES_AN_INT[name]
    fast = graphtap.compile(program)

    def compare(*numbers):
        for number in numbers:
            torch.testing.assert_close(
                *(outcome(f, torch.float32, number) for f in (fast, program))
            )

    with plans_built() as plans, restarts() as restarted:
        compare(2, 3, 4, 5, 6, 7, -(2**62))
    assert plans and not restarted and graphtap.explain(fast).hits >= 4
    compare(2**63 - 1, 2**63, 2**64, -(2**63) - 1, 8)
