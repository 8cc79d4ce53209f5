import pytest
import torch
from lowering.harness import assert_agrees, inputs_for, segment_of
from lowering.programs import PROGRAMS

import graphtap
from graphtap.graph import Varies
from graphtap.lowering import lower


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrices(rows):
    return [torch.randn(rows, 6), torch.randn(rows, 6)]


def with_any_rows(program, rows):
    """For programs that do not ask for sizes, so that nothing has to follow them."""
    graph = graphtap.capture(program, matrices(4))
    for value in graph.inputs:
        value.dims, value.varies = ("rows", None), Varies.WITH_INPUTS
    segment = segment_of(graph)
    return graph, segment, lower(segment, inputs_for(segment, graph, matrices(rows)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_plan_serves_other_sizes(name):
    with torch.inference_mode():
        plan = with_any_rows(PROGRAMS[name], 8)
        for rows in (8, 11):
            assert_agrees(PROGRAMS[name], *plan, matrices(rows), rtol=1e-6, atol=1e-6)


def test_inputs_that_a_plan_does_not_hold_for_are_refused():
    def program(x, y):
        return (x[:9] + y[:9]).reshape(-1)

    _, _, lowered = with_any_rows(program, 4)
    run = lowered.link(lowered.module)
    x, y = matrices(5)
    assert run(x, y) is not None
    for args in (matrices(0), matrices(1), matrices(12), (x, y[:3]), (x.t().contiguous().t(), y)):
        assert run(*args) is None
    for rows in (0, 1, 12):
        assert_agrees(program, *with_any_rows(program, rows), matrices(rows))
