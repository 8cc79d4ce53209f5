"""The ten benchmark workloads replay whole, on native kernels, with none of their
Python running.
"""

import sys

import pytest
import torch
import workloads
from torch.testing import assert_close

import graphtap
from graphtap.frames.watch import Origin, origin


@pytest.mark.parametrize(
    "name", [workload.__name__ for workload in workloads.SMALL + workloads.LARGE]
)
@torch.no_grad()
def test_workload(name):
    model, args = workloads.build(name)
    fast, files = graphtap.compile(model, freeze=True, fullgraph=True), set()
    for _ in range(2):
        fast(*args)
    fresh = [torch.randn_like(arg) if arg.is_floating_point() else arg.flip(-1) for arg in args]
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
    try:
        result = fast(*fresh)
    finally:
        sys.setprofile(None)
    expected = model(*fresh)
    assert_close(result, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())
    assert graphtap.explain(fast).hits == 2 and "one by one" not in str(graphtap.explain(fast))
    assert not [file for file in files if origin(file) is Origin.USER or file.endswith("module.py")]
