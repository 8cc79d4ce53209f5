"""autograd.Functions and extension functions: inlined, lowered by their owners, or kept whole."""

import json
import re
from pathlib import Path

import coremltools
import numpy as np
import onnx
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from export.files import assert_runs_like
from onnxscript import opset20 as op
from recorder.conftest import bound_ops, built  # noqa: F401 (fixtures)

import graphtap
from graphtap import GraphtapWarning
from graphtap.errors import ExportError
from graphtap.export import hooks


class Warp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right, gain, mode="fast"):
        return (left * gain + right).tanh()


def warping(a, b):
    return Warp.apply(a, b, 0.5).relu()


def pair():
    return torch.randn(2, 4), torch.randn(2, 4)


@pytest.fixture(autouse=True)
def no_hooks(monkeypatch):
    monkeypatch.setattr(hooks, "_HOOKS", {})


def test_a_function_is_inlined_with_its_names(path):
    graphtap.capture(warping, pair()).save(path)
    assert_runs_like(path, warping, *pair())
    if path.suffix == ".pt2":
        [tanh] = torch.export.load(path).graph.find_nodes(
            op="call_function", target=torch.ops.aten.tanh.default
        )
        about = tanh.meta["custom"]["graphtap"]
        assert about["function"].endswith("Warp") and json.loads(about["parameters"]) == {
            "gain": 0.5,
            "mode": "fast",
        }
        return
    if path.suffix == ".onnx":
        model = onnx.load(path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        assert "gain=0.5" in str(
            next(node for node in model.graph.node if node.op_type == "Tanh").metadata_props
        )
    else:
        metadata = coremltools.utils.load_spec(str(path)).description.metadata.userDefined
    [function] = json.loads(metadata["graphtap.functions"])
    assert function["class"].endswith("Warp") and function["parameters"] == {
        "gain": 0.5,
        "mode": "fast",
    }


def test_its_owner_writes_the_lowering(path):
    heard = []

    def in_torch(left, right, gain, mode):
        heard.append((".pt2", gain, mode))
        return torch.add(right, left, alpha=gain).tanh()

    def in_onnx(left, right, gain, mode):
        heard.append((".onnx", gain, mode))
        return op.Tanh(op.Add(op.Mul(left, gain), right))

    def in_mil(left, right, gain, mode):
        heard.append((".mlpackage", gain, mode))
        return mb.tanh(x=mb.add(x=mb.mul(x=left, y=gain), y=right))

    graphtap.register_export(Warp, torch=in_torch, onnx=in_onnx, coreml=in_mil)
    graphtap.capture(warping, pair(), dynamic={"a": ["n", None], "b": ["n", None]}).save(path)
    assert set(heard) == {(path.suffix, 0.5, "fast")}
    assert_runs_like(path, warping, torch.randn(5, 4), torch.randn(5, 4))


def test_a_wrong_lowering_is_caught(tmp_path):
    graphtap.register_export(
        Warp, onnx=lambda left, right, gain, mode: op.Tanh(op.Add(left, right))
    )
    with pytest.raises(ExportError, match="first node that differs is Warp"):
        graphtap.capture(warping, pair()).save(tmp_path / "m.onnx")


def test_a_custom_op_has_named_attributes(tmp_path):
    graphtap.register_export(Warp, onnx="custom")
    with pytest.warns(GraphtapWarning, match="not compared"):
        report = graphtap.capture(warping, pair()).save(tmp_path / "m.onnx")
    custom, relu = onnx.load(tmp_path / "m.onnx").graph.node
    assert (custom.domain, custom.op_type, list(custom.input), relu.op_type) == (
        "graphtap",
        "Warp",
        ["a", "b"],
        "Relu",
    )
    assert {a.name: onnx.helper.get_attribute_value(a) for a in custom.attribute} == {
        "gain": 0.5,
        "mode": b"fast",
    }
    assert report.error is None


def test_a_custom_layer_has_named_parameters(tmp_path):
    graphtap.register_export(Warp, coreml="custom")
    with pytest.warns(GraphtapWarning, match="not compared"):
        graphtap.capture(warping, pair()).save(tmp_path / "m.mlpackage")
    layer = coremltools.utils.load_spec(str(tmp_path / "m.mlpackage")).neuralNetwork.layers[0]
    parameters = layer.custom.parameters
    assert (layer.custom.className, list(layer.input)) == ("Warp", ["a", "b"])
    assert (parameters["gain"].doubleValue, parameters["mode"].stringValue) == (0.5, "fast")


def test_a_function_that_works_in_numpy_needs_a_lowering(tmp_path):
    class Erode(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(np.floor(x.numpy()))

    graph = graphtap.capture(lambda x: Erode.apply(x) + 1, torch.randn(4))
    with pytest.raises(ExportError, match="register_export"):
        graph.save(tmp_path / "m.pt2")
    graphtap.register_export(Erode, torch=lambda x: x.floor())
    assert graph.save(tmp_path / "m.pt2", check_inputs=[torch.randn(4) * 9]).error == 0


def test_an_extension_call_is_inlined(bound_ops, tmp_path):  # noqa: F811
    def program(x):
        return bound_ops.scale(x.sin(), by=3.0) + 1

    with pytest.warns(GraphtapWarning, match="scale is inlined, and assumed stateless"):
        graphtap.capture(program, torch.randn(4), dynamic=True).save(tmp_path / "m.onnx")
    assert_runs_like(tmp_path / "m.onnx", program, torch.randn(7))


def test_an_extension_that_touches_memory_needs_a_lowering(bound_ops, tmp_path):  # noqa: F811
    def program(x):
        y = x * 2
        bound_ops.raw_increment(y)
        return y

    graph = graphtap.capture(program, torch.randn(1))
    with pytest.raises(
        ExportError, match=r"test_functions.py:\d+: .*raw_increment .* memory.*register_export"
    ):
        graph.save(tmp_path / "m.pt2")
    graphtap.register_export(
        bound_ops.raw_increment, torch=lambda **given: [x.add_(1) for x in given.values()] and None
    )
    assert graph.save(tmp_path / "m.pt2").error == 0


def test_register_export_refuses_nonsense():
    with pytest.raises(TypeError, match="onnx= takes a function"):
        graphtap.register_export(Warp, onnx="inline")


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "guides" / "export.md"
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, {"__name__": "example"})
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "squash.mlpackage"]
