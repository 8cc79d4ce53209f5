"""A plan is data until it is linked: it prints, and it can be copied out of its process."""

import pickle
import re

import pytest
import torch
from compiler.plans import assert_same, trace

from graphtap.backends.cpu.target import CPU
from graphtap.compiler.link import link
from graphtap.compiler.listing import listing
from graphtap.compiler.pipeline import compile_plan, plan_of_calls

OFFSETS = torch.arange(16.0)


def layer(x, weight):
    return (x @ weight + OFFSETS).relu().sort(descending=True).values


def test_a_plan_prints_readably():
    plan, _ = compile_plan(trace(layer, [torch.randn(2, 8), torch.randn(8, 16)]), CPU, frozen=[1])
    assert re.sub("[0-9a-f]{16}", "KEY", listing(plan)) == LAYER_LISTING


LAYER_LISTING = """\
@@@"""


def normalised_image(x, weight, mean, variance):
    features = torch.nn.functional.conv2d(x, weight, padding=1)
    return torch.nn.functional.batch_norm(features, mean, variance).relu()


def noisy(x):
    return torch.bernoulli(x, 0.5) * x.sort().values[1:].sum()


def counting(x, total):
    total.add_(x.sum().item())
    return x.flatten()[: x.shape[0] // 2], x.shape[1] * 2 + 1


PROGRAMS = {
    "packed weights and a blob": (layer, [(2, 8), (8, 16)], [1], "real"),
    "folded expressions": (normalised_image, [(1, 8, 6, 6), (8, 8, 3, 3), (8,), (8,)], [1, 2, 3], "real"),
    "recorded effects": (noisy, [(256, 128)], [], "real"),
    "symbolic sizes and writes": (counting, [(4, 6), (3,)], [], "symbolic"),
}


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "calls"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_copy_of_a_plan_links_and_gives_eagers_results(name, kernels):
    function, shapes, frozen, mode = PROGRAMS[name]
    inputs = [torch.rand(shape) for shape in shapes]
    module = trace(function, inputs, mode)
    plan = compile_plan(module, CPU, frozen)[0] if kernels else plan_of_calls(module, CPU)
    copy = pickle.loads(pickle.dumps(plan))
    assert listing(copy) == listing(plan)
    assert "<live" not in listing(plan)
    runs = []
    for run in (link(copy, CPU), module):
        torch.manual_seed(0)
        given = [x.clone() for x in inputs]
        runs.append([*run(*given), *given])
    for found, expected in zip(*runs, strict=True):
        assert_same(found, expected)


def test_a_function_without_a_name_is_kept_alive():
    graph = torch.fx.Graph()
    graph.output((graph.call_function(lambda x: x + 1, (graph.placeholder("x"),)),))
    plan = plan_of_calls(torch.fx.GraphModule({}, graph), CPU)
    assert "call <live function>(in0)" in listing(plan)
    assert link(plan, CPU)(2) == (3,)
