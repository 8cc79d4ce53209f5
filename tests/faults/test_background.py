"""Plans are compiled in another process, while calls replay on ATen."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from compiler.plans import plans_built
from faults.children import PATIENCE, Child
from torch import nn
from torch.testing import assert_close

import graphtap
from graphtap.backends.plan_cache import background, disk, portable
from graphtap.replay import options
from graphtap.runtime import cores


@pytest.fixture(autouse=True)
def _in_background(monkeypatch):
    monkeypatch.delenv("GRAPHTAP_SYNC")
    monkeypatch.setattr(background._state, "has_failed", False)


@pytest.fixture
def _nothing_compiled_here(monkeypatch):
    monkeypatch.setattr(portable, "build", None)


@pytest.fixture(scope="module", autouse=True)
def _stopped_afterwards():
    yield
    background.stop()


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)


def until(condition, step=lambda: None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        step()
        time.sleep(0.02)


def agrees(fast, *shape):
    assert_close(fast(x := torch.randn(shape)), fast.__wrapped__(x))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


@pytest.mark.usefixtures("_nothing_compiled_here")
def test_calls_replay_before_their_plans_are_ready_and_then_on_them():
    fast, threads = graphtap.compile(mlp(), dynamic=True), threading.active_count()
    with plans_built() as plans:
        for _ in range(2):
            agrees(fast, 3, 4)
        assert graphtap.explain(fast).hits == 1 and not plans
        until(lambda: len(plans) == 2, lambda: [agrees(fast, rows, 4) for rows in (1, 3, 5)])
    assert all(plan.source for plan in plans)
    assert graphtap.explain(fast).misses == 1 and threading.active_count() == threads


@pytest.mark.usefixtures("_nothing_compiled_here")
def test_a_step_writes_once_before_and_after():
    def step(weight, x):
        weight.mul_(0.5).add_(x)

    fast, ours, theirs = graphtap.compile(step), torch.zeros(4), torch.zeros(4)

    def both():
        fast(ours, x := torch.randn(4))
        step(theirs, x)
        assert_close(ours, theirs)
        assert ours._version == theirs._version

    with plans_built() as plans:
        until(lambda: plans, both)
    both()


@pytest.mark.usefixtures("_nothing_compiled_here")
def test_forward_and_backward_arrive_together():
    fast = graphtap.compile(model := mlp().requires_grad_())

    def both():
        x = torch.randn(3, 4)
        gradients = [torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (fast, model)]
        assert_close(*gradients)

    with plans_built() as plans:
        until(lambda: len({id(plan) for plan in plans}) == 2, both)
    both()
    assert "_Replay" in fast(torch.randn(3, 4)).grad_fn.name()


def test_deterministic_algorithms_wait():
    fast = graphtap.compile(mlp())
    torch.use_deterministic_algorithms(True)
    try:
        with plans_built() as plans:
            agrees(fast, 2, 4)
            agrees(fast, 2, 4)
    finally:
        torch.use_deterministic_algorithms(False)
    assert plans


def test_a_custom_op_is_compiled_in_this_process():
    @torch.library.custom_op("background_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    fast = graphtap.compile(lambda x: twice(x.sin()).cos())
    with plans_built() as plans:
        until(lambda: plans, lambda: agrees(fast, 5))
    agrees(fast, 5)


def test_a_compiler_that_fails_is_reported(compiler):
    compiler.does("exit 1")
    fast = graphtap.compile(lambda x: x * 0.7531 + x.cos().erf().sin())
    with pytest.warns(graphtap.GraphtapWarning, match="without native kernels") as warned:
        until(lambda: warned.list, lambda: agrees(fast, 5))
    agrees(fast, 5)
    assert graphtap.explain(fast).misses == 1


def test_a_fork_leaves_the_process_to_its_parent():
    fast = graphtap.compile(lambda x: x.cos() * 3)

    def in_child():
        assert background._state.process is None
        os.environ["GRAPHTAP_SYNC"] = "1"
        agrees(fast, 7)
        background.stop()

    with plans_built() as plans:
        agrees(fast, 7)
        agrees(fast, 7)
        process = background._state.process
        Child(in_child).result()
        until(lambda: plans, lambda: agrees(fast, 7))
    assert background._state.process is process


def test_a_process_that_is_killed_is_reported_and_calls_get_their_plans():
    fast = graphtap.compile(lambda x: x.cos() * 4)
    background.stop()
    with plans_built() as plans, pytest.warns(graphtap.GraphtapWarning, match="background"):
        agrees(fast, 7)
        agrees(fast, 7)
        background._state.process.child.kill()
        until(lambda: plans, lambda: agrees(fast, 7))


def test_replays_leave_the_compiler_its_cores_and_the_program_its_setting(compiler, monkeypatch):
    monkeypatch.setattr(cores, "available", torch.get_num_threads)
    compiler.does("sleep 600")
    usual, seen = torch.get_num_threads(), []
    note = graphtap.pure(lambda x: seen.append(torch.get_num_threads()) or x.clone())
    fast = graphtap.compile(lambda x: note(x.sin() * 0.7531))
    for _ in range(3):
        fast(torch.ones(3))
    background.stop()
    fast(torch.ones(3))
    assert seen[2:] == [max(usual - cores.for_the_compiler(), 1), usual]
    assert torch.get_num_threads() == usual


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_threads_that_stop_openmp_spinning_end_by_themselves(monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 2)
    monkeypatch.setattr(cores, "thread_count", lambda: 2)

    def threads():
        return set(os.listdir("/proc/self/task"))

    background.stop()
    time.sleep(2 * cores._PARKED_MILLISECONDS / 1000)  # for those of an earlier test to end
    before = threads()
    until(lambda: len(threads() - before) == 2, cores.stop_spinning)
    until(lambda: threads() <= before)


@pytest.mark.parametrize("has_plans", [False, True])
def test_with_no_plans_on_disk_the_process_starts_before_the_first_job(
    has_plans, tmp_path, monkeypatch
):
    monkeypatch.setattr(disk, "default_folder", lambda: tmp_path)
    if has_plans:
        disk.save("key", "plan")
    background.stop()
    options._load_compiler.cache_clear()
    agrees(graphtap.compile(mlp()), 3, 4)
    assert (background._state.process is None) == has_plans


SERVER = """
import os, signal, sys, torch, graphtap
from graphtap.backends.plan_cache import background
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
fast = graphtap.compile(lambda x: x.sin() * 0.8642)
for _ in range(2):
    fast(torch.ones(3))
print(background._state.process.child.pid, flush=True)
try:
    sys.stdin.read()
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_nothing_outlives_the_program(end, compiler, tmp_path):
    compiler.does("sleep 600")
    (scratch := tmp_path / "scratch").mkdir()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(scratch)}
    command = [sys.executable, "-X", "dev", "-c", SERVER]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as server:
        worker = int(server.stdout.readline())
        until(lambda: compiler.runs)
        os.killpg(server.pid, end)
        assert server.wait(PATIENCE) == (0 if end == signal.SIGINT else -end)
        until(lambda: not any(map(is_running, (worker, *compiler.runs))))
        assert not server.stderr.read() and not list(scratch.glob("graphtap*"))
