"""Compares the library's kernels with eager. Many cases share one graph, so that they share one compiler run."""

import contextlib
import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from graphtap.backends.native import compile_graph

every_isa = pytest.mark.parametrize("isa", ["avx512", "avx2", "portable"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def random(*shape):
    """Placed off any alignment, between NaNs that would show a read past either end."""
    size = torch.Size(shape).numel()
    memory = torch.full((size + 34,), torch.nan)
    return memory[17 : 17 + size].normal_().view(shape)


def channels_last(batch, channels, height, width):
    return random(batch, height, width, channels).permute(0, 3, 1, 2)


def build(function, inputs, *, isa="avx512", frozen=(), dynamic=False):
    module = make_fx(torch.func.functionalize(function), tracing_mode="symbolic" if dynamic else "fake")(*inputs)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setenv("GRAPHTAP_ISA", isa)
        return compile_graph(module, inputs, frozen=frozen)


def aten_calls(plan):
    return [line for line in str(plan).splitlines() if " call " in line]


def assert_close(result, expected, label=""):
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    tolerance = 2e-5 * max(scale, 1) if expected.is_floating_point() else 0
    torch.testing.assert_close(
        result, expected, rtol=0, atol=tolerance, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def check(cases, *, isa="avx512", freeze=False, native=True):
    """`cases` maps a label to (function, tensor, more tensors...). `freeze` applies to all but each first tensor."""
    inputs = [tensor for _, *tensors in cases.values() for tensor in tensors]
    firsts = {id(first) for _, first, *_ in cases.values()}

    def labelled(*flat):
        rest = iter(flat)
        for label, (function, *tensors) in cases.items():
            results = function(*(next(rest) for _ in tensors))
            yield from ((label, x) for x in (results if isinstance(results, list | tuple) else [results]))

    frozen = [position for position, tensor in enumerate(inputs) if freeze and id(tensor) not in firsts]
    plan = build(lambda *flat: tuple(x for _, x in labelled(*flat)), inputs, isa=isa, frozen=frozen)
    assert not native or not aten_calls(plan)
    runs = {}
    for count in (1, 2, 5):
        with threads(count):
            runs[count] = plan(*inputs)
    for index, (label, right) in enumerate(labelled(*inputs)):
        repeatable = native and right.isfinite().all()
        for count, results in runs.items():
            if count > 1 and repeatable:
                assert torch.equal(results[index], runs[1][index]), f"{label} differs on {count} threads"
            else:
                assert_close(results[index], right, f"{label} on {count} threads")
    return plan


def check_sizes(function, make_inputs, sizes, *, frozen=()):
    """One plan, traced at the first of the sizes, serves them all."""
    plan = build(lambda *inputs: (function(*inputs),), make_inputs(*sizes[0]), frozen=frozen, dynamic=True)
    assert not aten_calls(plan)
    for size in sizes:
        inputs = make_inputs(*size)
        with threads(2):
            assert_close(plan(*inputs)[0], function(*inputs), size)
    return plan
