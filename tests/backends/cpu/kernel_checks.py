"""Compares the library's kernels with eager.

Many cases share one graph, so that they share one compiler run.
"""

import contextlib

import pytest
import torch
from compiler.plans import aten_calls, compile_strictly, restarts, run_on_kernels
from torch.fx.experimental.proxy_tensor import make_fx

from graphtap.backends.cpu import toolchain

BEST_ISA = toolchain.instruction_set()
_NAMES = list(toolchain.INSTRUCTION_SETS)
_LACKING = pytest.mark.skip(reason=f"the best instruction set here is {BEST_ISA}")


def _marks(isa):
    """Where the portable library is not the best, it is not built in advance."""
    if isa in _NAMES[: _NAMES.index(BEST_ISA)]:
        return [_LACKING]
    return [pytest.mark.slow] if isa == "portable" != BEST_ISA else []


ISAS = [pytest.param(isa, marks=_marks(isa)) for isa in _NAMES]
every_isa = pytest.mark.parametrize("isa", ISAS)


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


def build(function, inputs, *, isa=BEST_ISA, frozen=(), dynamic=False):
    module = make_fx(
        torch.func.functionalize(function), tracing_mode="symbolic" if dynamic else "fake"
    )(*inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHTAP_ISA", isa)
        assert toolchain.instruction_set() == isa
        return compile_strictly(module, inputs, frozen)


def assert_close(result, expected, label=""):
    tolerance = 0
    if expected.is_floating_point() and expected.numel():
        tolerance = 2e-5 * max(expected.nan_to_num(0, 0, 0).abs().max().item(), 1)
    torch.testing.assert_close(
        result,
        expected,
        rtol=0,
        atol=tolerance,
        equal_nan=True,
        msg=lambda text: f"{label}: {text}",
    )


def check(cases, *, isa=BEST_ISA, freeze=False, on_aten=(), gives_up=False):
    """`cases` maps a label to (function, tensor, more tensors...). `freeze` applies to all but each
    first tensor.

    `on_aten` names the ops that have no kernel, in order. A plan that `gives_up` leaves all to ATen
    on these inputs.
    """
    inputs = [tensor for _, *tensors in cases.values() for tensor in tensors]
    firsts = {id(first) for _, first, *_ in cases.values()}

    def labelled(*flat):
        rest = iter(flat)
        for label, (function, *tensors) in cases.items():
            results = function(*(next(rest) for _ in tensors))
            yield from (
                (label, x) for x in (results if isinstance(results, list | tuple) else [results])
            )

    frozen = [
        position for position, tensor in enumerate(inputs) if freeze and id(tensor) not in firsts
    ]
    plan = build(lambda *flat: tuple(x for _, x in labelled(*flat)), inputs, isa=isa, frozen=frozen)
    assert [name.partition(".")[0] for name in aten_calls(plan)] == list(on_aten)
    runs = {}
    with restarts() as restarted:
        for count in (1, 2, 5):
            with threads(count):
                runs[count] = plan(*inputs)
    assert bool(restarted) == gives_up
    for index, (label, right) in enumerate(labelled(*inputs)):
        repeatable = not (on_aten or gives_up) and right.isfinite().all()
        for count, results in runs.items():
            if count > 1 and repeatable:
                assert torch.equal(results[index], runs[1][index]), (
                    f"{label} differs on {count} threads"
                )
            else:
                assert_close(results[index], right, f"{label} on {count} threads")
    return plan


def check_sizes(function, make_inputs, sizes, *, frozen=()):
    """One plan, traced at the first of the sizes, serves them all."""
    plan = build(
        lambda *inputs: (function(*inputs),), make_inputs(*sizes[0]), frozen=frozen, dynamic=True
    )
    assert not aten_calls(plan)
    for size in sizes:
        inputs = make_inputs(*size)
        with threads(2):
            assert_close(run_on_kernels(plan, *inputs)[0], function(*inputs), size)
    return plan
