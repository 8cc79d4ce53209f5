"""Loops over bytes, loops of one element at a time, and loops in strips."""

import torch
from backends.cpu.kernel_checks import check, every_isa, random, seeded  # noqa: F401


@every_isa
def test_loops_over_bytes(isa):
    x, y = torch.randint(256, (2, 70, 1003), dtype=torch.uint8)
    sparse = torch.rand(70, 1003) < 0.001
    check(
        {
            "logic": (lambda a, b: (a & ~b) ^ b.flip(1), x > 99, y > 9),
            "comparison": (lambda a, b: torch.where(a < b, a * 3, b - a), x, y),
            "casts": (lambda a, b: torch.logical_and(a, b).to(torch.int8) - 2, x % 3, y),
            "signed": (lambda a: a.abs().clamp(max=100), x.to(torch.int8)),
            "along rows": (lambda a, b: (a.amax(1), b.any(1), (~b).all(1)), x // 2, sparse),
            "down columns": (lambda a, b: (a.amin(0), b.any(0)), y, sparse.clone()),
        },
        isa=isa,
    )


@every_isa
def test_loops_of_one_element_at_a_time(isa):
    picks = torch.randint(3, (20001, 3))
    check(
        {
            "roll": (lambda x: x.roll(1, 1), random(20001, 3)),
            "gather": (lambda x, index: x.gather(1, index), random(20001, 3), picks),
            "rows": (lambda x, index: x[index], random(3, 2).half(), picks[:, 0]),
            "bools": (lambda x: x.flip(1), picks > 0),
        },
        isa=isa,
    )


def test_a_transposed_operand_is_read_in_strips():
    check({"add": (lambda x, y: x + y.mT, random(2, 130, 384), random(2, 384, 130))})


@every_isa
def test_integer_division_is_exact_on_both_sides_of_what_doubles_hold(isa):
    divisors = torch.randint(1, 1 << 20, (3, 64)) * torch.tensor([1, -1]).repeat(32)
    sizes = torch.tensor([[1 << 20], [(1 << 51) - 1], [1 << 62]])
    almost_multiples = sizes // divisors * divisors - torch.randint(2, (3, 64))

    def both(a, b):
        return (a // b, a % b, torch.div(-a, b, rounding_mode="trunc"))

    check({"division": (both, almost_multiples, divisors)}, isa=isa)
