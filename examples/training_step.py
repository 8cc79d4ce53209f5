"""The graph of a whole training step, from unchanged code."""

import tempfile

import torch
from torch import nn

import graphtap

model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with graphtap.record() as graph:
    x = torch.randn(8, 4)
    x[x < 0] = 0
    loss = nn.functional.mse_loss(model(x), torch.ones(8, 1))
    loss.backward()
    optimizer.step()

for node in graph.find(phase="backward", module="1"):
    print(node.name, "differentiates", node.forward.name, "at", node.source)

with tempfile.TemporaryDirectory() as folder:
    graph.save(f"{folder}/step.json")
    print(graphtap.load(f"{folder}/step.json"))
