"""Runs exported files as their users would."""

import torch
from exports import run_core_ml, run_onnx, tensors


def run(path, *args):
    if path.suffix == ".pt2":
        return tensors(torch.export.load(path).module()(*tensors(args)))
    return [torch.as_tensor(result) for result in (run_onnx if path.suffix == ".onnx" else run_core_ml)(path, args)]


def assert_runs_like(path, program, *args):
    got = run(path, *args)
    torch.testing.assert_close(got, tensors(program(*args)), rtol=1e-4, atol=1e-5, check_dtype=False)
