"""Without a compiler that works, or memory for a kernel, ATen runs."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends.cpu import kernel_checks
from compiler.plans import aten_calls, check, plan_for

import graphtap
from graphtap.backends.cpu import toolchain

FAULTS = {
    "fails": "echo 'error: no licence'; exit 1",
    "crashes": "kill -KILL $$",
    "writes nothing": "exit 0",
    "writes rubbish": 'for output; do :; done; echo rubbish > "$output"; exit 0',
    "hangs": "exec sleep 600",
}


@pytest.mark.parametrize("fault", [*FAULTS, "is missing", "is named with a stray quotation mark"])
def test_a_bad_compiler_gives_one_warning(fault, compiler, monkeypatch):
    monkeypatch.setattr(toolchain, "TIMEOUT", 0.3)
    if fault in FAULTS:
        compiler.does(FAULTS[fault])
    else:
        monkeypatch.setenv("CXX", f"{compiler.path}{'-13' if fault == 'is missing' else chr(39)}")

    def use(program):
        fast, x = graphtap.compile(program), torch.randn(5)
        assert all(torch.equal(fast(x), program(x)) for _ in range(3))
        return graphtap.explain(fast).hits

    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(3) as pool:
        warnings.simplefilter("always")
        assert (
            list(pool.map(use, [lambda x: x * 3 + 1, lambda x: x.exp(), lambda x: x.sum()]))
            == [2] * 3
        )
    assert [warning.category for warning in caught] == [graphtap.GraphtapWarning]
    assert "Graphs run on ATen" in str(caught[0].message) and len(compiler.runs) <= 2
    for process in compiler.runs:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_kernel_that_gets_no_scratch_memory(threads, monkeypatch):
    def function(x, total):
        total.add_(1)
        return x @ x

    def load(kernels):
        """The product's last thread asks for more than there is.

        If it got that, the result would be garbage.
        """
        greedy = "if (thread == threads - 1) return !scratch(kPackedSlot, int64_t(1) << 58);"
        bodies = {
            body: greedy if "gemm.h" in headers else body for body, headers in kernels.items()
        }
        assert greedy in bodies.values()
        addresses = real({bodies[body]: headers for body, headers in kernels.items()})
        return {body: addresses[changed] for body, changed in bodies.items()}

    inputs, real = (torch.randn(128, 128), torch.zeros(3)), toolchain.load
    sound = plan_for(function, *inputs)
    monkeypatch.setattr(toolchain, "load", load)
    starved = plan_for(function, *inputs)
    assert not aten_calls(starved)
    with kernel_checks.threads(threads):
        for plan in (sound, starved, sound):
            check(plan, function, *inputs, gives_up=plan is starved, rtol=1e-4, atol=1e-4)
