"""A C++ function as one named node, with no wrapper.

The first run compiles it, which needs ninja.
"""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

import graphtap

SOURCE = """
#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("affine", [](at::Tensor x, at::Tensor w, at::Tensor b) { return x.mul(w).add(b); },
        py::arg("x"), py::arg("w"), py::arg("b"));
}
"""
ops = load_inline("example_ops", SOURCE, no_implicit_headers=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1)

    def forward(self, x):
        return ops.affine(self.conv(x), torch.randn(1), torch.randn(1)).relu()


model, x = Model(), torch.randn(1, 1, 4, 4)
graph = graphtap.capture(model, x)
print(graph)
print(graph["affine"].arguments, [str(op.target) for op in graph["affine"].inner])

values = graphtap.extract(model, ["conv", "affine"])(x)
values["affine"].sum().backward()
print({name: tuple(value.shape) for name, value in values.items()}, model.conv.weight.grad)
