"""A file that is wrong is not written, and the error says where it goes wrong."""

import importlib.util

import numpy as np
import pytest
import torch
from torch import nn

import graphtap
from graphtap import GraphtapWarning
from graphtap.analysis.accuracy import error_of
from graphtap.errors import ExportError
from graphtap.export import rewrites
from graphtap.export.coreml import ops as coreml_ops


def chain(x):
    x = x.cos() * 3
    x = torch.tanh(x)
    return x.exp()


def test_a_corrupt_lowering_is_caught_and_the_old_file_stays(path, monkeypatch):
    graph = graphtap.capture(chain, torch.randn(5))
    graph.save(path)

    def contents():
        return {file: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()}

    before = contents()
    for table in (rewrites.CALLS, coreml_ops.CALLS):
        monkeypatch.setitem(table, torch.tanh, lambda x: torch.tanh(x) * 1.001)
    line = chain.__code__.co_firstlineno + 2
    with pytest.raises(
        ExportError, match=rf"test_verification.py:{line}: the first node that differs is tanh"
    ):
        graph.save(path)
    assert before and contents() == before


@pytest.mark.parametrize(
    ("variation", "corrupt"),
    [
        ("scaled", lambda x: x.clamp(max=9)),
        ("negated", torch.abs),
        ("with ties", lambda x: x + (x[0] == x[2])),
        ("with repeats", lambda x: x + (x[0] == x[1])),
        ("with zeros", lambda x: x + (x[-1] == 0)),
    ],
)
def test_a_lowering_that_is_right_only_on_the_example_is_caught(
    variation, corrupt, tmp_path, monkeypatch
):
    monkeypatch.setitem(rewrites.CALLS, torch.clone, corrupt)
    graph = graphtap.capture(lambda x: torch.clone(x), torch.tensor([1.0, 2, 1.1, 0.9, 1.2, 1.9]))
    with pytest.raises(ExportError, match=f"on the example inputs {variation}, output differs"):
        graph.save(tmp_path / "m.pt2")


def test_check_inputs_that_take_an_unexplored_branch_are_caught(tmp_path):
    graph = graphtap.capture(lambda x: x * 2 if x.sum() > 0 else x.sum(), torch.ones(3))
    with pytest.warns(GraphtapWarning):
        assert (
            graph.save(tmp_path / "a.onnx", check_inputs=[torch.rand(3), {"x": torch.rand(3)}]).runs
            == 3
        )
    with pytest.raises(
        ExportError, match=r"failed on check_inputs\[0\].*another path.*test_verification.py:\d+"
    ):
        graph.save(tmp_path / "b.onnx", check_inputs=[(-torch.ones(3),)])
    assert [file.name for file in tmp_path.iterdir()] == ["a.onnx"]


def test_a_random_op_that_the_file_loses_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(coreml_ops.CALLS, nn.functional.dropout, lambda x, *args, **kwargs: x)
    with pytest.raises(ExportError, match="dropout is not random in the file"):
        graphtap.capture(nn.Dropout(), torch.ones(100)).save(tmp_path / "m.mlpackage")


def test_work_done_in_numpy_is_refused(tmp_path):
    def round_trip(x):
        return torch.from_numpy(np.sort(x.numpy())) + 1

    def in_place(x):
        y = x + 1
        y.numpy()[0] = 9
        return y

    with pytest.raises(ExportError, match=r"unseen, after Tensor\.numpy"):
        graphtap.capture(round_trip, torch.randn(3)).save(tmp_path / "m.pt2")
    with pytest.raises(ExportError, match=r"unseen, after Tensor\.numpy"):
        graphtap.capture(in_place, torch.randn(3)).save(tmp_path / "m.pt2")


def test_state_in_python_is_refused_and_left_as_it_was(tmp_path):
    class Stepping(nn.Module):
        step = 0

        def forward(self, x):
            self.step += 1
            return x * self.step

    model = Stepping()
    with pytest.raises(
        ExportError,
        match=r"test_verification.py:\d+: .* self.step, which is state in Python.*Pass it",
    ):
        graphtap.capture(model, torch.ones(2)).save(tmp_path / "m.pt2")
    assert model.step == 1


@pytest.mark.parametrize("suffix", [".onnx", ".mlpackage"])
def test_an_op_that_cannot_be_converted_is_named_with_its_line(suffix, tmp_path):
    with pytest.raises(
        ExportError, match=r"test_verification.py:\d+: .* cannot convert aten.*matrix_exp"
    ):
        graphtap.capture(lambda x: x.matrix_exp(), torch.randn(2, 2)).save(tmp_path / f"m{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, 4.5], [1.0, 4.0], 0.125),
        ([float("nan"), float("inf")], [float("nan"), float("inf")], 0),
        ([float("nan"), 1.0], [0.0, 1.0], float("inf")),
        ([0.0, 1.0], [float("-inf"), 1.0], float("inf")),
        ([10**6 + 1], [10**6], float("inf")),
        ([1.0], [1.0, 1.0], float("inf")),
    ],
)
def test_error_of(actual, expected, error):
    assert error_of(torch.tensor(actual), torch.tensor(expected)) == error


def test_bad_requests(tmp_path, monkeypatch):
    graph = graphtap.capture(chain, torch.randn(5))
    with pytest.raises(ExportError, match=r"x in check_inputs\[0\] is torch.float32\[4\]"):
        graph.save(tmp_path / "m.pt2", check_inputs=[torch.randn(4)])
    with pytest.raises(ExportError, match="tolerance is nan"):
        graph.save(tmp_path / "m.pt2", tolerance=float("nan"))
    with pytest.raises(ExportError, match="no precision"):
        graph.save(tmp_path / "m.mlpackage", precision="half")
    with pytest.raises(ExportError, match="no result"):
        graphtap.capture(lambda x: None, torch.ones(1)).save(tmp_path / "m.pt2")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ExportError, match=r"pip install '\.\[coreml\]'"):
        graph.save(tmp_path / "m.mlpackage")


def test_progress_and_report(tmp_path):
    steps = []
    report = graphtap.capture(chain, torch.randn(5)).save(
        tmp_path / "m.onnx", progress=steps.append
    )
    assert steps == ["Tracing", "Converting to ONNX", "Verifying with onnxruntime"]
    assert "verified by onnxruntime on 1 set of inputs: largest error" in str(report)
