"""An autograd.Function is one node, with its class and its arguments by name."""

import torch

import graphtap


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step, limit=1.0):
        return (x / step).round().mul(step).clamp(-limit, limit)

    @staticmethod
    def backward(ctx, grad):
        return grad, None, None


x = torch.randn(4, requires_grad=True)
graph = graphtap.capture(lambda x: Quantize.apply(x, 0.25) * 3, x)
(node,) = graph.find(kind="function")
print(node.target.__name__, node.arguments, [call.name for call in node.inner])

graph.to_fx()(x).sum().backward()
print(x.grad)  # round() alone would give zeros
