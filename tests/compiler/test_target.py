"""The compiler takes what it knows of a device from its target."""

from dataclasses import replace

import pytest
import torch
from compiler.plans import trace

from graphtap.backends.cpu.target import CPU, CpuTarget
from graphtap.compiler.frontend.ops import GENERIC
from graphtap.compiler.pipeline import optimised


def layer(x, weight):
    return (x @ weight).relu().tanh()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["LibraryCall"]),
        ({"lowerings": GENERIC}, ["HostCall", "Loop"]),
        ({"dtypes": {torch.float64}}, ["HostCall"] * 3),
        ({"device": torch.device("meta")}, ["HostCall"] * 3),
        ({"fusion": replace(CPU.fusion, epilogue_dtypes=frozenset())}, ["LibraryCall", "Loop"]),
        ({"fusion": replace(CPU.fusion, loop_statements=1)}, ["LibraryCall", "Loop", "Loop"]),
    ],
    ids=["cpu", "op table", "dtypes", "device", "epilogues", "loop length"],
)
def test_the_target_decides_what_is_lowered_and_fused(changes, expected):
    target = CpuTarget()
    vars(target).update(changes)
    procedure = optimised(trace(layer, [torch.randn(4, 8), torch.randn(8, 8)]), target)
    assert [type(operation).__name__ for operation in procedure.operations] == expected
