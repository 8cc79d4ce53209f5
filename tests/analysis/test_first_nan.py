import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphtap

INF = math.inf
CAUSAL = torch.ones(3, 3).tril().bool()
ADDITIVE = torch.zeros(3, 3).masked_fill(~CAUSAL, -INF)
LOWEST = torch.finfo(torch.float32).min


def written_mask(x):
    x[~CAUSAL] = -INF
    return (x * 2).softmax(-1)


def through_a_view(x):
    x[1].sub_(5).sqrt_()
    return x.sum()


def partly_filled(x):
    buffer = torch.empty(2, 3, 3)
    buffer[0], buffer[1] = x, x
    return buffer.sum()


CASES = {
    "log": (lambda x: (x - 2).log().exp().sum(), "log"),
    "overflow": (lambda x: (x * 1000).exp() - 1, "exp"),
    "log of zero": (lambda x: (x - 1).log().mean(), "log"),
    "division": (lambda x: (x / (x - 1)).tanh(), "div"),
    "in place": (through_a_view, "sqrt_"),
    "a row that is all mask": (lambda x: x.masked_fill(CAUSAL, -INF).softmax(-1), "softmax"),
    "mask times zero": (lambda x: (x + ADDITIVE) * 0, "mul"),
    "masked target": (
        lambda x: F.cross_entropy(x + ADDITIVE, torch.tensor([2, 0, 0])),
        "cross_entropy",
    ),
    "after a mask": (lambda x: ((x + ADDITIVE).softmax(-1) - 1).sqrt(), "sqrt"),
    "clean": (lambda x: x.sin(), None),
    "masked_fill": (lambda x: x.masked_fill(~CAUSAL, -INF).softmax(-1), None),
    "full and triu": (lambda x: (x + torch.full((3, 3), -INF).triu(1)).softmax(-1), None),
    "where": (lambda x: torch.where(CAUSAL, x, torch.tensor(-INF)).amax(-1), None),
    "mask from outside": (lambda x: (x + ADDITIVE).softmax(-1), None),
    "written mask": (written_mask, None),
    "log of a mask": (lambda x: (x + CAUSAL.float().log()).softmax(-1), None),
    "two lowest masks": (lambda x: (x + ~CAUSAL * LOWEST + ~CAUSAL * LOWEST).softmax(-1), None),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=CAUSAL), None),
    "empty": (partly_filled, None),
}


@pytest.mark.parametrize("case", CASES)
def test_forward(case):
    program, expected = CASES[case]
    # In this mode torch.empty is full of NaN.
    torch.use_deterministic_algorithms(case == "empty")
    try:
        culprit = graphtap.capture(program, torch.ones(3, 3), values=True).first_nan()
    finally:
        torch.use_deterministic_algorithms(False)
    assert (culprit and culprit.name) == expected
    assert culprit is None or culprit.source.file == __file__


def test_backward_names_the_forward_line():
    x = torch.zeros(3, requires_grad=True)
    with graphtap.record(values=True) as graph:
        y = x.sqrt()
        (y * 0).sum().backward()
    culprit = graph.first_nan()
    assert x.grad.isnan().all() and culprit.phase == "backward"
    assert culprit.forward is graph["sqrt"] and culprit.source == graph["sqrt"].source


def test_a_nan_that_a_gradient_formula_masks_itself_is_no_culprit():
    x = torch.zeros(3, requires_grad=True)
    with graphtap.record(values=True) as graph:
        x.norm().backward()
    assert any(value.stats.nans for node in graph.nodes for value in node.outputs)
    assert x.grad.isfinite().all() and graph.first_nan() is None


def test_an_input_or_a_weight_can_be_the_culprit(tmp_path):
    model = nn.Linear(2, 2)
    assert (
        graphtap.capture(model, torch.tensor([1, math.nan]), values=True).first_nan().kind
        == "input"
    )
    model.bias.data[0] = math.nan
    graphtap.capture(model, torch.ones(2), values=True).save(tmp_path / "g.json")
    assert graphtap.load(tmp_path / "g.json").first_nan().name == "bias"


def test_it_needs_values():
    with pytest.raises(graphtap.GraphtapError, match="values=True"):
        graphtap.capture(torch.log, -torch.ones(2)).first_nan()
