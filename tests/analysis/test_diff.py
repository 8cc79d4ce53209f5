import copy

import pytest
import torch
from torch import nn

import graphtap

X = torch.linspace(-1, 1, 16).view(4, 4)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.5), nn.Linear(4, 2)
    )


def compare(a, b, x=X, y=X, **options):
    return graphtap.diff(
        graphtap.capture(a, x, values=True), graphtap.capture(b, y, values=True), **options
    )


def test_equal_graphs():
    result = compare(network().eval(), network().eval())
    assert not result and result.first is None and str(result) == "The graphs are the same."


@pytest.mark.parametrize("layers", [slice(None), slice(2, None)], ids=["batch norm", "dropout"])
def test_eval_against_train(layers):
    result = compare(network()[layers].eval(), network()[layers].train())
    assert (result.first.kind, result.first.text) == ("arguments", "training: False -> True")
    assert "training: False -> True" in str(result).splitlines()[0]


def test_an_added_op_disturbs_nothing_after_it():
    (difference,) = compare(
        lambda x: x.sin().cos().sin(), lambda x: x.sin().clone().cos().sin()
    ).differences
    assert (difference.kind, difference.a, difference.b.name) == ("structure", None, "clone")
    assert "test_diff.py:" in str(difference)


def test_a_replaced_op():
    assert (
        compare(lambda x: x.relu() + 1, lambda x: x.tanh() + 1).first.text
        == "Tensor.relu -> Tensor.tanh"
    )


def test_the_same_ops_wired_otherwise():
    assert compare(lambda x: x.sin() - x, lambda x: x - x.sin()).first.text.startswith(
        "reads sin -> x"
    )


def test_shapes():
    assert compare(torch.sin, torch.sin, y=X[:2]).first.text == "float32[4, 4] -> float32[2, 4]"


def test_values_part_at_the_changed_weight_and_within_tolerance_do_not():
    a = network().eval()
    b = copy.deepcopy(a)
    b[4].weight.data *= 1.001
    result = compare(a, b)
    assert [(d.kind, d.b.name) for d in result.differences] == [
        ("values", "4.weight"),
        ("values", "4"),
    ]
    assert not compare(a, b, rtol=0.01)


def test_alignment_carries_on_past_a_window(monkeypatch):
    monkeypatch.setattr("graphtap.analysis.diff._WINDOW", 8)

    def program(x, extra):
        for step in range(30):
            x = x.sin().clone() if step in extra else x.sin()
            x = x.cos()
        return x

    result = compare(program, program, (X, ()), (X, (3, 25)))
    assert [d.b.name for d in result.differences] == ["clone", "clone_1"]


def test_it_takes_graphs():
    with pytest.raises(TypeError, match="Capture or load"):
        graphtap.diff(network(), network())
