from functools import partial

import pytest
import torch
from backends.cpu.kernel_checks import check, check_sizes, every_isa, random, seeded  # noqa: F401
from torch.nn import functional

# Every height and width of a tile, and sizes on both sides of each choice between paths and blocks.
SHAPES = [
    *((m, n, 19) for m, n in zip(range(1, 8), (1, 3, 17, 33, 49, 64, 70))),
    *(
        (1, 1, 1),
        (9, 2, 1),
        (1, 400, 333),
        (3, 130, 70),
        (5, 700, 403),
        (7, 95, 600),
        (16, 384, 390),
        (31, 50, 1100),
    ),
    *(
        (64, 600, 300),
        (197, 81, 40),
        (450, 20, 530),
        (300, 3, 64),
        (40, 2300, 520),
        (1, 420, 50),
        (1, 150, 600),
    ),
]


def linear_with_tail(x, weight, bias, residual):
    return functional.linear(x, weight, bias).relu() + residual


@every_isa
@pytest.mark.parametrize("freeze", [False, True])
def test_products_in_every_layout(isa, freeze):
    cases = {}
    for m, n, k in SHAPES:
        cases["nk", m, n, k] = (torch.mm, random(m, k), random(n, k).t())
        cases["kn", m, n, k] = (torch.mm, random(m, k), random(k, n))
        cases["transposed", m, n, k] = (torch.mm, random(k, m).t(), random(k, n))
    cases["gaps"] = (torch.mm, random(20, 90)[::2, ::3], random(60, 70)[::2, ::2])
    cases["broadcast"] = (torch.mm, random(1, 30).expand(9, 30), random(30, 1).expand(30, 40))
    for m, n, k in [(3, 37, 64), (75, 150, 600)]:
        cases["epilogue", m] = (
            linear_with_tail,
            random(m, k),
            random(n, k),
            random(n),
            random(m, n),
        )
    check(cases, isa=isa, freeze=freeze)


@pytest.mark.parametrize("freeze", [False, True])
def test_batches_vectors_and_factors(freeze):
    nan = torch.full((5, 7), torch.nan)
    cases = {
        "bmm": (torch.bmm, random(7, 40, 33), random(7, 50, 33).mT),
        "shared weight": (torch.bmm, random(3, 20, 33), random(33, 50).expand(3, 33, 50)),
        "shared weight, rows apart": (
            torch.bmm,
            random(20, 3, 33).transpose(0, 1),
            random(33, 50).expand(3, 33, 50),
        ),
        "baddbmm": (
            partial(torch.baddbmm, beta=0.5, alpha=-2),
            random(70, 90),
            random(3, 70, 33),
            random(3, 33, 90),
        ),
        "beta of 0 hides NaN": (
            lambda x, w, c: torch.addmm(c, x, w, beta=0),
            random(5, 6),
            random(6, 7),
            nan,
        ),
        "bias down the rows": (
            lambda x, w, c: torch.addmm(c, x, w),
            random(5, 6),
            random(6, 7),
            random(5, 1),
        ),
        "mv": (lambda v, m: m @ v, random(70), random(33, 70)),
        "addmv": (lambda v, m, c: torch.addmv(c, m, v), random(70), random(70, 33).t(), random(33)),
    }
    check(cases, freeze=freeze)


@pytest.mark.parametrize("freeze", [False, True])
def test_nan_and_infinity_stay_in_their_row_and_column(freeze):
    cases = {}
    for m in (3, 40):
        x, weight = random(m, 37), random(21, 37)
        x[1, 36], x[2, 0], weight[20, 5], weight[3, 36] = (
            torch.nan,
            torch.inf,
            -torch.inf,
            torch.nan,
        )
        cases[m] = (functional.linear, x, weight)
    check(cases, freeze=freeze)


def test_the_rest_is_left_to_aten():
    cases = {
        "no depth": (torch.addmm, random(4), random(3, 0), random(0, 4)),
        "no rows": (torch.mm, random(0, 5), random(5, 4)),
        "double": (torch.mm, random(3, 5).double(), random(5, 4).double()),
        "alpha of 0": (
            lambda c, x, w: torch.addmm(c, x, w, alpha=0),
            random(4),
            random(3, 5),
            random(5, 4),
        ),
    }
    check(cases, on_aten=["addmm", "mm", "mm", "addmm"])


def test_sizes_vary():
    sizes = [(5, 7, 9), (2, 100, 64), (150, 33, 700), (16, 200, 48)]
    check_sizes(
        functional.linear,
        lambda m, n, k: (torch.randn(m, k), torch.randn(n, k), torch.randn(n)),
        sizes,
    )
