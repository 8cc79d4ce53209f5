"""Runs a model on the two backends in backend.cpp.

The first run compiles that file, which needs ninja.
"""

from pathlib import Path

import torch
from torch import fx, nn
from torch.utils.cpp_extension import load

import graphtap

cpp = load("example_backend", [str(Path(__file__).with_name("backend.cpp"))])


class LayerByLayer(fx.Interpreter):
    """Traces each layer on the input that reaches it, and has C++ run it from then on."""

    def __init__(self, module):
        super().__init__(module)
        self.handles = {}

    def call_module(self, target, args, kwargs):
        if target not in self.handles:
            traced = torch.jit.trace(self.fetch_attr(target), args)
            self.handles[target] = cpp.compile_layer(
                *torch._C._jit_pass_lower_graph(traced.inlined_graph, traced._c)
            )
        return self.handles[target](*args)


def layer_by_layer(module, example_inputs):
    runner = LayerByLayer(module)
    runner.run(*example_inputs)
    return runner.run


model = nn.Sequential(
    nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 2)
).eval()
with torch.no_grad():
    for backend, level in [(cpp.compile_graph, "aten"), (layer_by_layer, "module")]:
        fast = graphtap.compile(model, backend=backend, level=level, fullgraph=True)
        for x in torch.randn(4, 1, 1, 8, 8):
            torch.testing.assert_close(fast(x), model(x))
        graphtap.backends.check(backend, model, x, level=level)
        print(f"{backend.__name__} agrees with eager")

graphtap.backends.check(cpp.compile_graph)
