from functools import partial

import pytest
import torch
from backends.cpu.kernel_checks import check, check_sizes, every_isa, random, seeded  # noqa: F401
from compiler.plans import aten_calls, plans_built, restarts

import graphtap

HARD = torch.tensor([-torch.inf, -1, -0.0, 0.0, 1e-45, 1, 1, 1, torch.inf, torch.nan, torch.nan])
OPTIONS = [{}, {"right": True}, {"side": "left"}, {"side": "right", "out_int32": True}]

pytestmark = pytest.mark.filterwarnings("ignore:torch.searchsorted")  # eager's, about strides


def ordered(*shape):
    return random(*shape).sort().values


@every_isa
def test_hard_values_and_layouts(isa):
    def operands():
        large = 2**60 + torch.arange(9)
        return {
            "NaNs, infinities and ties": (HARD.clone(), HARD.flip(0)),
            "float64": (HARD.double(), HARD.double()),
            "int64": (large, large.flip(0)),
            "int32": (torch.arange(5).int(), torch.arange(-2, 8).int()),
            "out of order": (HARD[torch.randperm(11)], HARD.clone()),
            "one boundary": (random(1), random(7)),
            "a scalar": (ordered(6), random()),
            "rows": (ordered(3, 7, 33), random(3, 7, 1001)),
            "gaps": (ordered(4, 30)[:, 1::3], random(9, 4).t()),
            "broadcast": (ordered(9).expand(4, 9), random(4, 1).expand(4, 5)),
            "permuted": (ordered(9), random(2, 3, 4).permute(2, 0, 1)),
        }

    cases = {
        f"{label}, {options}": (partial(torch.searchsorted, **options), *tensors)
        for options in OPTIONS
        for label, tensors in operands().items()
    }
    for right in (False, True):
        cases[f"bucketize, {right}"] = partial(torch.bucketize, right=right), HARD.flip(0), HARD + 0
    check(cases, isa=isa)


def test_what_is_left_to_aten():
    def with_sorter(x, values, order):
        return torch.searchsorted(x, values, sorter=order)

    x = random(9)
    cases = {
        "no boundaries": (torch.searchsorted, random(0), random(3)),
        "no values": (torch.searchsorted, ordered(3), random(0)),
        "two dtypes": (torch.searchsorted, torch.arange(4), random(5)),
        "a sorter": (with_sorter, x, random(5), x.argsort()),
    }
    check(cases, on_aten=["searchsorted"] * 4)


def test_one_plan_serves_all_sizes():
    def operands(rows, length, count):
        return ordered(rows, length), random(rows, count)

    check_sizes(torch.searchsorted, operands, [(3, 5, 7), (2, 64, 2), (9, 2, 3000)])


def test_a_compiled_program_runs_the_kernel():
    fast, boundaries = graphtap.compile(lambda x, edges: torch.bucketize(x, edges)), ordered(9)
    with plans_built() as plans, restarts() as restarted:
        for x in (HARD, HARD.flip(0), random(11), HARD):
            assert torch.equal(fast(x.clone(), boundaries), torch.bucketize(x, boundaries))
    assert graphtap.explain(fast).hits == 3 and not restarted
    assert plans and all("search_sorted" in plan.source and not aten_calls(plan) for plan in plans)


def test_isin_with_few_members():
    def found(x, members):
        return torch.isin(x, members).float(), torch.isin(x, members, invert=True).float()

    cases = {
        "one": (found, torch.arange(100), torch.tensor([7])),
        "several": (found, torch.randint(9, (5, 7)).t(), torch.tensor([[1, 1], [8, -3]])),
        "a scalar": (found, torch.tensor(3), torch.tensor(3)),
        "NaNs and zeros": (found, HARD.clone(), torch.tensor([0.0, torch.nan, torch.inf])),
    }
    check(cases)
    check({"many": (found, torch.arange(9), torch.arange(40))}, on_aten=["isin", "isin"])
