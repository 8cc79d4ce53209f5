"""Runs exported files as their users would."""

import runpy
import types
from contextlib import nullcontext

import pytest
import torch
from exports import LOADERS, tensors

from graphtap import GraphtapWarning


def warns_if(condition, match):
    return pytest.warns(GraphtapWarning, match=match) if condition else nullcontext()


def loader_of(bundle):
    return types.SimpleNamespace(**runpy.run_path(str(bundle / "model.py")))


def load_bundle(path):
    run = loader_of(path).run
    return lambda inputs: run(*(tensor.numpy(force=True) for tensor in inputs))


def load(path):
    """A function from arguments, in any containers, to the list of the file's outputs."""
    run = load_bundle(path) if path.suffix == ".bundle" else LOADERS[path.suffix](path)
    return lambda *args: [torch.as_tensor(result) for result in run(tensors(args))]


def run(path, *args):
    return load(path)(*args)


def assert_runs_like(path, program, *args):
    got = run(path, *args)
    expected = tensors(program(*args))
    got = [
        result.reshape(()) if path.suffix == ".mlpackage" and not like.dim() else result
        for result, like in zip(got, expected, strict=True)
    ]
    torch.testing.assert_close(
        got, expected, rtol=1e-4, atol=1e-5, check_dtype=False, equal_nan=True
    )
