"""Numbers that vary reach a lowered graph at run time, and sizes that Python uses are followed."""

import math

import pytest
import torch
from lowering.harness import assert_agrees, inputs_for, segment_of

import graphtap
from graphtap.errors import CheckFailedError
from graphtap.lowering import lower

WITH_A_NUMBER = {
    "scale": lambda x, n: x * n + n,
    "reflected": lambda x, n: (n - x) / (n / (x.abs() + 1)),
    "alpha": lambda x, n: x.add(x.sin(), alpha=n).addcdiv_(x, x.exp(), value=-n),
    "derived": lambda x, n: x / math.sqrt(1 - 0.9**n),
    "clamp": lambda x, n: x.clamp(min=-n, max=n),
    "foreach": lambda x, n: torch._foreach_div([x, x + 1], [n, n * 2]),
    "fill": lambda x, n: x + torch.full((3,), n),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_float_is_neither_baked_in_nor_guarded(name, dynamic):
    modules = []

    def backend(module, examples):
        modules.append(module)
        return module

    program = WITH_A_NUMBER[name]
    fast = graphtap.compile(program, backend=backend, dynamic=dynamic, fullgraph=True)
    torch.manual_seed(0)
    counts = []
    for n in (0.25, 1.0, 2.5, 0.75, 1.5, 3.25, 1.0, 7.5, 0.125):
        x = torch.randn(3)
        torch.testing.assert_close(fast(x, n), program(x, n), rtol=0, atol=0)
        counts.append(len(modules))
    assert counts[-1] == counts[-4] > 0 and graphtap.explain(fast).hits >= 5


def with_sizes(program, rows):
    graph = graphtap.capture(program, torch.randn(4, 6), dynamic={"x": ["rows", None]})
    segment = segment_of(graph)
    return graph, segment, lower(segment, inputs_for(segment, graph, [torch.randn(rows, 6)]))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.view(x.shape[0] * 2, -1)[: x.shape[0] // 2 + 1],
        lambda x: x + torch.arange(x.size(0), x.size(0) * 2)[:, None],
        lambda x: x / math.sqrt(x.numel()) * x.stride(0),
        lambda x: x.new_ones(int(x.shape[0] ** 0.5) + 1, math.ceil(x.shape[0] / 3) + 1),
        lambda x: x[-min(x.shape[0], 20) :].t().contiguous(),
    ],
)
def test_arithmetic_on_sizes(program):
    plan = with_sizes(program, 8)
    for rows in (8, 9, 17):
        assert_agrees(program, *plan, [torch.randn(rows, 6)])


def test_sizes_that_can_be_read_from_tensors_are_no_placeholders():
    _, _, lowered = with_sizes(lambda x: x.view(x.shape[0] * 3, 2) * (x.shape[0] - 1), 8)
    assert lowered.sources == [0]


def test_checks_become_conditions_of_the_plan():
    def program(x):
        return x + 1 if math.log2(x.shape[0]) < 3 and x.shape[0] % 2 == 0 else x

    _, _, lowered = with_sizes(program, 4)
    run = lowered.link(lowered.module)
    assert [run(torch.ones(rows, 6)) is not None for rows in (2, 5, 6, 8)] == [
        True,
        False,
        True,
        False,
    ]
    with pytest.raises(CheckFailedError, match="test_numbers"):
        with_sizes(program, 10)
