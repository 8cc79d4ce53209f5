"""Symbolic sizes agree with Python's integers, in the compiler and in the executor."""

import operator
import random

import torch

from graphtap.backends.cpu.target import CPU
from graphtap.compiler.assembly import assemble
from graphtap.compiler.ir import sizes
from graphtap.compiler.ir.operations import Procedure, SymbolSource
from graphtap.compiler.link import link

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
        values.append(
            r.choice(OPERATIONS)[side](r.choice(values[-2:] + values[:2]), r.choice(values))
        )
    return values[-1]


def test_random_expressions():
    symbols = [sizes.symbol("s0", 5, nonnegative=True), sizes.symbol("s1", -2, nonnegative=False)]
    outputs = [expression(seed, 0, symbols) for seed in range(300)]
    assert [sizes.hint(size) for size in outputs] == [
        expression(seed, 1, [5, -2]) for seed in range(300)
    ]
    sources = dict(zip(symbols, [SymbolSource("size", 0), SymbolSource("int", 1)]))
    plan = link(assemble(Procedure([None, None], sources, [], outputs), [], CPU), CPU)
    for length, number in [(0, 0), (1, -7), (6, 3)]:
        assert list(plan(torch.empty(length), number)) == [
            expression(seed, 1, [length, number]) for seed in range(300)
        ]
