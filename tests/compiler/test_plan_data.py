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
plan(in0, in1) on cpu
kernels:
  KEY: loops.h, gemm.h
blobs:
  blob0: torch.float32[16]
constants:
  %0 = torch.Tensor.detach(blob0)
  c0 = %1 = %0 as torch.float32[16] with strides [1]
  %2 = in1
  c1 = %3 = graphtap.backends.cpu.ops.matmul.pack_strips(\
%2.as_strided([1, 8, 16], [128, 16, 1], 0), \
out=torch.float32[1, 1, 8, 16] with strides [128, 128, 16, 1])
instructions:
  fold(in1)
  w3 = pointer(c0)
  w4 = pointer(in0)
  w5 = pointer(c1)
  t0 = call allocate([2, 16], [16, 1], torch.float32)
  w6 = pointer(t0)
  kernel KEY(w3, w4, w5, w6, 2, 16, 8, 1, 16, 8, 1, 128, 16, 1)\
  # relu[2, 16] = mm(_tensor_constant0, arg0_1, mm)
  t1 = call aten.sort.default(t0, -1, True)
  t2 = t1[0]
  require t2 is torch.float32[2, 16] with strides [16, 1], or repair
  t3 = t1[1]
  free t0, t3, t1
  return t2"""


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
    "folded expressions": (
        normalised_image,
        [(1, 8, 6, 6), (8, 8, 3, 3), (8,), (8,)],
        [1, 2, 3],
        "real",
    ),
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
