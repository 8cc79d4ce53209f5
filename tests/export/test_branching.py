"""A file that is made from one example follows the program down every path."""

import inspect

import pytest
import torch
from export import branching
from export.files import load, warns_if

import graphtap
from graphtap.errors import ExportError

SUFFIXES = [".pt2", ".onnx", ".mlpackage", ".bundle"]
PROGRAMS = {
    name: build
    for name, build in vars(branching).items()
    if inspect.isfunction(build) and not name.startswith("_")
}
REFUSED_BY_CORE_ML = {"padded_if_odd", "elifs_on_a_size"}  # an arm needs certain sizes
RAISING = {"expert_by_argmax", "function_from_a_dict"}  # for an index that is out of range
QUICK = {
    ("nested_ifs_and_early_returns", ".onnx"),
    ("loop_that_grows_a_tensor", ".onnx"),
    ("writes_in_place", ".pt2"),
    ("padded_if_odd", ".pt2"),
    ("loop_that_the_example_skips", ".mlpackage"),
}


def assert_agrees(run, program, inputs):
    for x in inputs:
        wanted = program(x)
        got = run(x).reshape(wanted.shape) if not wanted.dim() else run(x)
        torch.testing.assert_close(got.to(wanted.dtype), wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_an_explored_graph_has_every_path(name):
    program, example, dynamic, later = PROGRAMS[name]()
    graph = graphtap.capture(program, example, dynamic=dynamic).explore()
    assert graph.find(kind="cond") or graph.find(kind="loop")
    assert_agrees(graph, program, [example, *later])


def files():
    for name in PROGRAMS:
        for suffix in SUFFIXES:
            marks = [] if (name, suffix) in QUICK else [pytest.mark.slow]
            yield pytest.param(name, suffix, marks=marks)


@pytest.mark.parametrize(("name", "suffix"), list(files()))
@torch.no_grad()
def test_a_file_has_every_path(name, suffix, tmp_path):
    program, example, dynamic, later = PROGRAMS[name]()
    graph, path = graphtap.capture(program, example, dynamic=dynamic), tmp_path / f"model{suffix}"
    if suffix == ".mlpackage" and name in REFUSED_BY_CORE_ML:
        with pytest.raises(ExportError, match="which Core ML cannot check"):
            graph.save(path)
        return
    with warns_if(suffix == ".mlpackage" and name in RAISING, "goes on where the program raises"):
        graph.save(path)
    run = load(path)
    assert_agrees(lambda x: run(x)[0], program, [example, *later])
