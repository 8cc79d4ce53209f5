"""Ctrl-C or a timeout, from another process and at any moment, leaves the thread and the program's
state sane.
"""

import gc
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback

import pytest
import torch
from faults.children import PATIENCE, Child
from torch import nn
from torch.testing import assert_close

import graphtap

SENDER = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    os.kill(os.getppid(), int(sys.argv[1]))
"""
many = pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])


def thread_state():
    return {
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "dispatch keys": (
            str(torch._C._dispatch_tls_local_include_set()),
            str(torch._C._dispatch_tls_local_exclude_set()),
        ),
        "overrides": torch._C._is_torch_function_enabled(),
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "stance": getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None),
        "hooks": (
            graphtap._C.is_watching(),
            graphtap._C.set_interceptor(None),
            sys.gettrace(),
            sys.getprofile(),
        ),
        "interrupts": (graphtap._C.hold_interrupts(False), signal.getsignal(signal.SIGINT)),
    }


def expire(*_):
    raise TimeoutError


def bombard(step, count, verify=lambda: None):
    """Interrupts a loop over `step` that many times, each at a random point of its first two
    rounds.
    """
    signal.signal(signal.SIGALRM, expire)
    bombard_with(signal.SIGINT, KeyboardInterrupt, step, count // 2, verify)
    bombard_with(signal.SIGALRM, TimeoutError, step, count - count // 2, verify)


def bombard_with(number, error, step, count, verify):
    for _ in range(3):
        start = time.perf_counter()
        step()
        span = 2 * (time.perf_counter() - start)
    before, rng, swallowed = thread_state(), random.Random(0), []
    # CPython drops what a finaliser raises.
    sys.unraisablehook = lambda report: swallowed.append(None)
    command = [sys.executable, "-S", "-c", SENDER, str(int(number))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as sender:
        for _ in range(count):
            swallowed.clear()
            try:
                deadline = time.monotonic() + PATIENCE / 5
                sender.stdin.write(b"%f\n" % rng.uniform(0, span))
                while not swallowed:
                    assert time.monotonic() < deadline, f"{error.__name__} was lost"
                    step()
            except error:
                assert thread_state() == before, traceback.format_exc()
            assert thread_state() == before
            verify()
    gc.collect()
    assert thread_state() == before


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4))


CAPTURES = {
    "capture": graphtap.capture,
    "dynamic": lambda program, x: graphtap.capture(program, x, dynamic=True),
    "compile": lambda program, x: graphtap.compile(program)(x),
}


@many
@pytest.mark.parametrize("capture", CAPTURES)
def test_in_capture(capture, count):
    net, x = model(), torch.randn(2, 4)

    def program(x):
        with torch.no_grad():
            x = net(x)
        net(x).sum().backward()

    def scenario():
        captures = lambda: [node.name for node in graphtap.capture(net, x).nodes]  # noqa: E731
        before = captures()
        bombard(lambda: CAPTURES[capture](program, x), count)
        assert captures() == before

    torch.compiler.reset()  # which imports Dynamo, whose stance a recording changes
    Child(scenario).result()


def test_in_a_record_block():
    before = thread_state()
    with pytest.raises(KeyboardInterrupt), graphtap.record() as graph:
        torch.ones(2).sin()
        raise KeyboardInterrupt
    assert thread_state() == before and graph.nodes[-1].name == "sin"


@pytest.mark.parametrize("count", [5, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_in_lowering_and_planning(dynamic, count):
    net, x, latest = model().requires_grad_(False), torch.randn(2, 4), []

    def step():
        latest[:] = [graphtap.compile(net, dynamic=dynamic)]
        latest[0](x), latest[0](x)

    def verify():
        assert_close([latest[0](x) for _ in range(3)], [net(x)] * 3)
        report = graphtap.explain(latest[0])
        assert report.hits >= 2 and "one by one" not in str(report)

    Child(bombard, step, count, verify).result()


def test_while_the_compiler_runs(compiler, tmp_path):
    def scenario():
        tempfile.tempdir = str(tmp_path)
        fast, x = graphtap.compile(lambda x: x.mul_(2) + 1), torch.ones(3)
        fast(x)
        before = thread_state()
        compiler.does("kill -INT $PPID; exec sleep 600")
        with pytest.raises(KeyboardInterrupt):
            fast(x)
        assert (
            thread_state() == before
            and x.tolist() == [2] * 3
            and not list(tmp_path.glob("graphtap-*"))
        )
        with pytest.raises(ProcessLookupError):
            os.kill(*compiler.runs, 0)
        compiler.does()
        assert fast(x).tolist() == [5] * 3 and len(compiler.runs) == 2

    Child(scenario).result()


def test_the_first_waits_for_our_compilation_and_the_second_does_not():
    from graphtap.runtime.exclusion import exclusively

    def scenario(presses):
        survived = 0
        with pytest.raises(KeyboardInterrupt), exclusively():
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
                survived += 1
        return survived

    assert [Child(scenario, presses).result() for presses in (1, 2)] == [1, 1]


def test_in_a_users_backend():
    def scenario():
        waited = []
        fast = graphtap.compile(
            torch.sin, backend=lambda *_: waited.append(signal.raise_signal(signal.SIGINT))
        )
        fast(torch.ones(2))
        with pytest.raises(KeyboardInterrupt):
            fast(torch.ones(2))
        return waited

    assert Child(scenario).result() == []


@many
def test_a_replayed_step_happens_wholly_or_not_at_all(count):
    """The rate varies, as an optimizer's does, so Python stands between the kernels and the
    effects.
    """
    total, early, done = torch.zeros(1 << 18), torch.zeros(()), {"steps": 0}

    @graphtap.compile(dynamic=True)
    def step(rate):
        done["steps"] += 1
        with torch.no_grad():
            early.add_(1)
        total.add_(rate * 2 if early > 0 else 0)

    def verify():
        assert total[0] == total[-1] == early == done["steps"]

    def scenario():
        for _ in range(4):
            step(0.5)
        before = graphtap.explain(step)
        bombard(lambda: step(0.5), count, verify)
        assert graphtap.explain(step).misses == before.misses

    Child(scenario).result()


@many
def test_a_step_that_frees_old_gradients_happens_wholly_or_not_at_all(count):
    weight, done = torch.zeros(1 << 18, requires_grad=True), {"steps": 0}

    @graphtap.compile(dynamic=True)
    def step():
        done["steps"] += 1
        weight.grad = None
        (weight * 1).sum().backward()
        weight.data.add_(weight.grad)

    def verify():
        assert weight[0] == weight[-1] == done["steps"] and weight.grad.eq(1).all()

    def scenario():
        for _ in range(5):
            step()
        bombard(step, count, verify)

    Child(scenario).result()


@many
@pytest.mark.parametrize("is_replayable", [True, False])
def test_in_a_replay_that_switches_modes_or_under_the_frame_hook(is_replayable, count):
    net, x = model(), torch.randn(2, 4)

    def switching(x):
        with torch.no_grad(), torch.autocast("cpu"):
            x = net(x)
        with torch.inference_mode():
            return net(x.float())

    def scenario():
        fast = graphtap.compile(
            switching if is_replayable else lambda x: os.getppid() and net(x), backend="reference"
        )
        for _ in range(8):
            fast(x)
        bombard(lambda: fast(x), count)
        assert_close(fast(x), fast.__wrapped__(x))
        assert (
            bool(graphtap.explain(fast).hits)
            if is_replayable
            else "Replayed inside" in str(graphtap.explain(fast))
        )

    Child(scenario).result()


def test_a_handler_that_runs_during_a_recording_is_not_replayed():
    def scenario():
        heard, pending = [], [signal.SIGUSR1]
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        send = graphtap.pure(lambda x: (pending and signal.raise_signal(pending.pop()), x + 0)[1])
        fast = graphtap.compile(lambda x: send(x) * (1 + len(heard)))
        return (
            [fast(torch.ones(())).item() for _ in range(4)],
            len(heard),
            graphtap.explain(fast).hits,
        )

    assert Child(scenario).result() == ([2] * 4, 1, 3)
