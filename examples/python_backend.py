"""A backend in Python that takes only the activations, and a check that finds its mistake."""

import torch
from torch import nn

import graphtap

aten = torch.ops.aten
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def printing(module, example_inputs):
    print(module.code.strip())
    return module


def sloppy(module, example_inputs):
    for node in module.graph.find_nodes(op="call_function", target=aten.tanh.default):
        node.target = aten.hardtanh.default
    module.recompile()
    return module


fast = graphtap.compile(model, backend=graphtap.backends.only(printing, [aten.tanh]))
with torch.no_grad():
    for x in torch.randn(4, 3, 8):
        torch.testing.assert_close(fast(x), model(x))

try:
    graphtap.backends.check(sloppy, model, x)
except graphtap.GraphtapError as error:
    print(error)
