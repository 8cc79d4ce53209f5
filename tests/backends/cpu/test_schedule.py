"""The decisions in a loop's schedule, read from its data."""

import pytest
import torch
from compiler.plans import trace

from graphtap.backends.cpu import render
from graphtap.backends.cpu.schedule import Accumulate, Lanes, Signature, Store
from graphtap.backends.cpu.scheduler import schedule_loop
from graphtap.backends.cpu.target import CPU
from graphtap.compiler.ir.expressions import PRIMITIVES
from graphtap.compiler.passes.stores import Stores
from graphtap.compiler.pipeline import optimised


def schedule_of(function, x):
    procedure = optimised(trace(function, [x]), CPU)
    (loop,) = procedure.operations
    return schedule_loop(loop, Stores(procedure).of(loop), Signature())


def test_every_primitive_has_a_spelling():
    own = {name for name, primitive in PRIMITIVES.items() if primitive.kinds != primitive.by_libm}
    assert own <= render.SPELLINGS.keys()


def test_softmax_keeps_its_exponentials_in_its_output():
    _, powers, quotients, _ = schedule_of(lambda x: x.softmax(-1), torch.randn(8, 32)).sweeps
    (spill,), (result,) = powers.stores, quotients.stores
    assert isinstance(spill, Store) and spill.address == result.address


@pytest.mark.parametrize(
    ("function", "expected"),
    [(torch.neg, False), (torch.exp, True), (lambda x: x.exp().sin().tanh(), False)],
    ids=["none", "one", "many"],
)
def test_a_sweep_with_few_transcendentals_is_interleaved(function, expected):
    assert schedule_of(function, torch.randn(64)).sweeps[0].is_interleaved == expected


@pytest.mark.parametrize(("length", "expected"), [(4096, False), (4097, True)])
def test_a_long_sum_is_a_cascade(length, expected):
    last = schedule_of(torch.sum, torch.randn(length)).sweeps[0].body[-1]
    assert isinstance(last, Accumulate) and last.accumulator.is_cascade == expected


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x.flip(1), torch.randn(64, 3), Lanes.ONE),
        (lambda x: x.flip(1), torch.randn(3, 64), Lanes.OF_FLOAT32),
        (lambda x: x + 1, torch.arange(512), Lanes.OF_INT64),
        (torch.logical_not, torch.ones(512, dtype=torch.bool), Lanes.OF_BYTES),
        (torch.logical_not, torch.ones(32, dtype=torch.bool), Lanes.OF_FLOAT32),
    ],
)
def test_a_loop_has_the_lanes_that_suit_it(function, x, expected):
    assert schedule_of(function, x).lanes is expected
