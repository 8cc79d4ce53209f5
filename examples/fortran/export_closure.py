"""Exports a small network for simulate.f90 to call: python export_closure.py closure.bundle

It stands for a learnt term of a simulation. It works in float64, on any number of cells, and
repeats its correction until the largest is small.
"""

import sys

import torch
from torch import nn

import graphtap


class Closure(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, state: torch.Tensor) -> dict[str, torch.Tensor]:
        flux = self.net(state)
        while flux.abs().max() > 0.05:
            flux = flux / 2
        return {"flux": flux}


def closure() -> Closure:
    torch.manual_seed(0)
    return Closure().double().eval()


if __name__ == "__main__":
    with torch.no_grad():
        example = torch.randn(10, 3, dtype=torch.float64)
        graph = graphtap.capture(closure(), example, dynamic={"state": {0: "cells"}})
    print(graph.save(sys.argv[1], name="closure"))
