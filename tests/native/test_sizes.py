"""Symbolic sizes agree with Python's integers, in the planner and in the executor."""

import operator
import random

import torch

from graphtap.backends.native import planner, sizes
from graphtap.backends.native.assembly import assemble
from graphtap.backends.native.steps import Program

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.maximum, max),
    (sizes.minimum, min),
    *[(lambda a, b, op=op: op(a, b * b + 2),) * 2 for op in (operator.floordiv, operator.mod)],
    (lambda a, b: a * (b * b + 1) // (b * b + 1),) * 2,
]


def expression(seed, side, leaves):
    r, values = random.Random(seed), [*leaves, -3, 1, 4]
    for _ in range(4):
        values.append(r.choice(OPERATIONS)[side](r.choice(values[-2:] + values[:2]), r.choice(values)))
    return values[-1]


def test_random_expressions():
    planner._connect()
    symbols = [sizes.symbol("s0", 5, nonnegative=True), sizes.symbol("s1", -2, nonnegative=False)]
    outputs = [expression(seed, 0, symbols) for seed in range(300)]
    assert [sizes.hint(size) for size in outputs] == [expression(seed, 1, [5, -2]) for seed in range(300)]
    plan = assemble(Program([None, None], dict(zip(symbols, [("size", 0, 0), ("int", 1, 0)])), [], outputs), [], {})
    for length, number in [(0, 0), (1, -7), (6, 3)]:
        assert list(plan(torch.empty(length), number)) == [expression(seed, 1, [length, number]) for seed in range(300)]
