import pytest
import torch
from specimens import Reverse, assert_same, example

import graphtap
from graphtap.graph.verifier import verify


class Modern(torch.autograd.Function):
    @staticmethod
    def forward(x, gain=2.0, bias=0):
        return x * gain + bias, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return grad * 7, None, None


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        return tensors

    @staticmethod
    def backward(ctx, *grads):
        return tuple(-grad for grad in grads)


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.round_()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        hidden = Reverse.apply(x, 1.0).exp()
        ctx.save_for_backward(hidden)
        return hidden * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


alias = Reverse.apply
CALLS = {
    "default": (lambda x: Reverse.apply(x, 3.0), Reverse, {"strength": 3.0, "offset": 0.5}),
    "alias": (lambda x: alias(x, 3.0, 1.5), Reverse, {"strength": 3.0, "offset": 1.5}),
    "keyword": (lambda x: Modern.apply(x, bias=1)[0], Modern, {"gain": 2.0, "bias": 1}),
    "identity": (lambda x: sum(Identity.apply(x, x)), Identity, {}),
    "in place": (lambda x: InPlace.apply(x * 3), InPlace, {}),
    "nested": (Nested.apply, Nested, {}),
}
try:
    Modern.apply(torch.ones(1), bias=1)
except TypeError:  # torch 2.10 takes no keywords here
    del CALLS["keyword"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_one_node_with_its_class_and_arguments(name, mode):
    program, cls, scalars = CALLS[name]
    with mode():
        graph = graphtap.capture(program, example().requires_grad_())
    verify(graph)
    (node,) = graph.find(kind="function")
    assert node.target is cls
    assert {
        key: item for key, item in node.arguments.items() if isinstance(item, int | float)
    } == scalars


def test_its_calls_and_their_ops_are_inside():
    (node,) = graphtap.capture(Nested.apply, example()).find(kind="function")
    assert [call.name for call in node.inner] == ["Reverse", "exp", "mul"]
    ops = [str(op.target) for op in node.walk() if not op.inner]
    assert ops == ["aten.add.Tensor", "aten.exp.default", "aten.mul.Tensor"]


@pytest.mark.parametrize("how", ["evaluator", "fx", "compile"])
@pytest.mark.parametrize("name", CALLS)
def test_its_own_backward_is_kept(name, how):
    program = CALLS[name][0]
    graph = graphtap.capture(program, example().requires_grad_())
    run = graphtap.compile(program) if how == "compile" else graph.to_fx() if how == "fx" else graph
    for seed in range(4):
        x = example(seed).requires_grad_()
        torch.testing.assert_close(
            *([y, *torch.autograd.grad(y.sum(), x)] for y in (run(x), program(x)))
        )
    assert how != "compile" or graphtap.explain(run).hits == 3, graphtap.explain(run)


def test_its_backward_is_recorded_and_linked():
    def gradient(x):
        return torch.autograd.grad(Nested.apply(x).sum(), x)[0]

    graph = graphtap.capture(gradient, example().requires_grad_())
    verify(graph)
    (product,) = graph.find(phase="backward", target="mul")
    assert product.forward is graph["Nested"]
    x = example(1).requires_grad_()
    assert_same(graph(x), gradient(x))
