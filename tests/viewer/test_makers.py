"""Each tensor is drawn from the call that made it, and is called what it is."""

import pytest
import torch
import transformers as hf
from torch import nn
from viewer import subjects
from viewer.wiring_checks import check_wiring

import graphtap
from graphtap.viewer import views
from graphtap.viewer.outline import outline
from graphtap.viewer.outline.gradients import find_gradients


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(8, 8), nn.Dropout(0.0)

    def forward(self, x, mask, bias=None):
        mask = mask.to(x.dtype)
        if bias is None:
            bias = mask.cumsum(-1)
        return x + self.drop(self.linear(x) * mask + bias.contiguous()), bias


class Stacks(nn.Module):
    """Layers hand a mask back, and the first makes a bias for all the others."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.ModuleList(Masked() for _ in range(6)), Masked()

    def forward(self, x, mask):
        shared = None
        for layer in self.encoder:
            x, shared = layer(x, mask, shared)
        return self.decoder(x, mask)[0]


def stacks():
    return graphtap.capture(Stacks(), (torch.ones(2, 8), torch.ones(2, 8)))


def write_then_cast():
    def cast(x):
        return x.float().exp()

    def program(x):
        x[0].zero_()
        return cast(x) + x

    return graphtap.capture(program, torch.ones(2, 2))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 3, "num_heads": 2}
    model, ids = hf.T5Model(hf.T5Config(vocab_size=20, **sizes)).eval(), torch.ones(2, 4).long()
    return graphtap.capture(model, (ids, torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]), ids))


@pytest.mark.parametrize(
    "program",
    [stacks, write_then_cast, t5, subjects.tower, subjects.decoding, lambda: subjects.adamw(2)],
)
def test_every_reader_is_joined_to_its_true_maker(program):
    assert check_wiring(program()) > 4


def test_a_layer_does_not_give_what_it_only_hands_back():
    root = outline(stacks())
    layers, decoder = root.children[2:4]
    assert [flow.node.name for flow in layers.gives] == ["encoder.5.add_1"]
    assert "mask" in {flow.node.name for flow in decoder.needs}
    tags = {item.headline: item.tags for item in layers.children[3].children}
    assert tags["bias.contiguous()"] == ["reads bias"]
    dropout, residual = layers.children[3].children[-2:]
    assert dropout.headline == "drop" and set(dropout.gives) <= set(residual.needs)


def test_a_part_is_named_for_what_most_of_it_makes(tmp_path):
    lines = ["    most = x.sin().cos().tan().exp().log().abs().neg().sqrt().tanh()"]
    lines += ["    least = x.erf()", "    y = most.atan2(least)"]
    lines += [
        f"    y = y.{op}()" for op in "ceil floor round trunc frac sign relu sinh".split() * 3
    ]
    (path := tmp_path / "long.py").write_text("\n".join(["def f(x):", *lines, "    return y"]))
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    root = outline(graphtap.capture(names["f"], torch.ones(2)))
    assert root.children[1].detail == "for most, least"


def test_the_first_view_opens_a_model_that_is_too_wide_for_it():
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            for number in range(5):
                self.add_module(
                    f"branch_with_a_rather_long_name_{'abcde'[number]}", nn.Linear(8, 8)
                )

        def forward(self, x):
            return torch.cat([branch(x) for branch in self.children()])

    root = outline(graphtap.capture(nn.Sequential(Wide(), nn.ReLU()), torch.ones(8)))
    assert root.children[1] in views.first_view(root)


def test_a_gradient_is_of_the_tensor_that_it_names():
    def program(x):
        hidden = model.up(x).relu()
        gate = model.up(x * 2).sigmoid()
        mixed = hidden * gate + hidden
        tensors.extend([hidden, gate, mixed])
        for tensor in tensors:
            tensor.retain_grad()
        model.down(mixed).square().sum().backward()

    torch.manual_seed(0)
    model, tensors = subjects.Block(), []
    graph = graphtap.capture(program, torch.randn(4, 8), values=True)
    means = {
        gradient.of.name: value.stats.mean
        for value, gradient in find_gradients(graph).items()
        if not gradient.is_term
    }
    for name, tensor in zip(["relu", "sigmoid", "add"], tensors, strict=True):
        assert means[name] == pytest.approx(tensor.grad.mean().item())
