"""One compiled program, called from many threads or from inside itself."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from faults.children import PATIENCE
from torch import nn
from torch.testing import assert_close

import graphtap


@pytest.fixture
def restless():
    """Threads change places as often as CPython lets them."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(*jobs):
    start = threading.Barrier(len(jobs), timeout=PATIENCE)
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: (start.wait(), job())[1], jobs))


def hits_when_warm(fast, *jobs):
    """Runs the jobs together from cold, then in turn, then together again, and counts that round.

    How many calls run as Python beside a recording is a matter of timing.
    """
    together(*jobs)
    for job in jobs:
        job()
    before = graphtap.explain(fast).hits
    together(*jobs)
    return graphtap.explain(fast).hits - before


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = nn.Linear(4, 4), 0.5

    def forward(self, x):
        for _ in range(3):
            x = self.body(x).tanh() * self.scale if x[0, 0] > 0 else x.flip(1) + self.scale
        return x


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_eight_threads_call_one_model_while_another_captures(backend, restless):
    """They start cold, and meet new branches together."""
    model = Net().requires_grad_(False)
    fast = graphtap.compile(model, backend=backend)

    inputs = torch.randn(20, 2, 4)

    def call():
        for x in inputs:
            assert_close(fast(x), model(x))

    def capture():
        for _ in range(5):
            assert listing() == alone
            assert "Net" in str(graphtap.explain(fast))

    def listing():
        return str(graphtap.capture(model.body, torch.ones(4)))

    alone = listing()
    assert hits_when_warm(fast, capture, *[call] * 8) == 160


def test_threads_that_record_at_once_all_follow_a_number_that_changes(restless):
    class Scaled(nn.Module):
        scale = None

        def forward(self, x):
            for _ in range(30):
                x = x + self.scale
            return x

    model, x = Scaled(), torch.zeros(1)
    programs = [graphtap.compile(model, backend="reference") for _ in range(2)]
    for model.scale in (1.0, 2.0, 3.0, 4.0, 5.0):
        results = together(*[lambda fast=fast: fast(x).item() for fast in programs * 2])
        assert results == [30 * model.scale] * 4
    assert all(hits_when_warm(fast, partial(fast, x), partial(fast, x)) == 2 for fast in programs)


def test_threads_train_through_one_model(restless):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    fast = graphtap.compile(model)

    def work():
        for x in torch.randn(6, 2, 4):
            assert_close(
                *(
                    torch.autograd.grad(run(x).sum(), list(model.parameters()))
                    for run in (fast, model)
                )
            )

    assert hits_when_warm(fast, *[work] * 8) == 48


def test_a_stage_is_compiled_once_however_many_threads_want_it(restless):
    graphs = []
    fast, x = (
        graphtap.compile(lambda x: x.sin(), backend=lambda gm, _: graphs.append(gm) or gm),
        torch.ones(2),
    )
    fast(x)
    assert_close(together(*[lambda: fast(x)] * 8), [x.sin()] * 8)
    assert len(graphs) == 1


def test_recordings_that_overlap_leave_torch_compile_working():
    graphs = []
    theirs = torch.compile(lambda x: x + 1, backend=lambda gm, _: graphs.append(gm) or gm)
    began, joined, ended = (threading.Event() for _ in range(3))

    def first():
        graphtap.capture(lambda: (began.set(), joined.wait(PATIENCE)))
        ended.set()

    def second():
        began.wait(PATIENCE)
        graphtap.capture(lambda: (joined.set(), ended.wait(PATIENCE)))

    together(first, second)
    theirs(torch.ones(1))
    assert len(graphs) == 1


def test_replay_releases_the_gil():
    """Python sees a kernel's work half done."""
    x, is_seen = torch.zeros(1 << 21), threading.Event()
    fast, array = graphtap.compile(lambda x: x.add_(1)), x.numpy()
    for _ in range(2):
        fast(x)

    def replay():
        calls = next((n for n in range(20_000) if is_seen.is_set() or fast(x) is None), None)
        is_seen.set()
        return calls

    def look():
        while not is_seen.is_set():
            if array[0] > array[-1]:
                is_seen.set()

    with torch.profiler.profile() as profile:
        fast(x)
    # An ATen op would release it too.
    assert "aten::add_" not in {event.name for event in profile.events()}
    assert together(replay, look)[0] is not None


def test_a_program_that_calls_itself():
    @graphtap.compile
    def power(x, n):
        return x * power(x, n - 1) if n else torch.ones_like(x)

    for x in torch.randn(3, 5):
        assert_close(power(x, 3), x**3)
    assert graphtap.explain(power).hits == 2


def test_a_replay_inside_a_replay_of_the_same_program():
    pending = []

    @torch.library.custom_op("faults::again", mutates_args=())
    def again(x: torch.Tensor) -> torch.Tensor:
        return run(pending.pop()) if pending else x.clone()

    again.register_fake(torch.empty_like)

    def program(x):
        return (x @ x).t() @ again(x + 1)

    fast, (x, y), results = graphtap.compile(program), torch.randn(2, 4, 4), []
    for run in (fast, fast, program):
        results.append(run(x))
    for run in (fast, program):
        pending.append(y)
        results.append(run(x))
    assert_close(results[-2], results[-1], rtol=1e-4, atol=1e-4)
    assert graphtap.explain(fast).hits >= 2 and not pending


@pytest.mark.parametrize("has_eager_thread", [False, True])
def test_no_update_is_lost(has_eager_thread):
    class Counted(nn.Linear):
        def forward(self, x):
            self.state.calls += 1
            self.log.append(self.state.calls)
            return super().forward(x)

    model, x = Counted(64, 64).requires_grad_(False), torch.ones(64, 64)
    # A module's own __setattr__ is Python, in which eager loses updates too.
    model.state, model.log = SimpleNamespace(calls=0), []
    fast = graphtap.compile(model)
    first = [fast(x) for _ in range(3 * has_eager_thread)]
    programs = [fast, fast, fast, model if has_eager_thread else fast]
    jobs = [lambda program=program: [program(x) for _ in range(100)] for program in programs]
    assert hits_when_warm(fast, *jobs) == 100 * programs.count(fast)
    assert model.state.calls == len(model.log) == 1200 + len(first)
    assert has_eager_thread or sorted(model.log) == list(range(1, 1201))


@pytest.mark.parametrize("shared", ["generator", "tensor"])
def test_no_undo_takes_back_what_another_thread_did(shared):
    counts, drawn = torch.zeros(2), []

    def meddle():
        drawn.append(torch.rand(()).item())
        counts[1] += 1

    @graphtap.pure
    def meanwhile(x):
        if is_meddling:
            worker.submit(meddle).result()
        return x + 0

    @graphtap.compile
    def program(x):
        change = torch.rand(()) if shared == "generator" else counts[0].add_(1)
        return x + 1 if meanwhile(x + change * 0) > 0 else x - 1

    is_meddling = False
    assert [program(torch.ones(())) for _ in range(3)] == [2] * 3 and graphtap.explain(
        program
    ).hits == 2
    with ThreadPoolExecutor(1) as worker:
        is_meddling = bool(worker.submit(int, 1).result())
        assert program(-torch.ones(())) == -2
    assert len(set(drawn)) == len(drawn) == counts[1] and "another thread is running" in str(
        graphtap.explain(program)
    )


def test_a_librarys_idle_daemon_does_not_stop_replay():
    fast, done = graphtap.compile(lambda x: x + 1 if torch.rand(()) < 2 else x), threading.Event()
    (thread := threading.Thread(target=done.wait, daemon=True)).start()
    try:
        assert [fast(torch.ones(())) for _ in range(3)] == [2] * 3 and graphtap.explain(
            fast
        ).hits == 2
    finally:
        done.set(), thread.join()


def test_a_flag_that_another_thread_sets_during_the_recording_is_not_taken_for_constant():
    state = {"stop": False}

    @graphtap.pure
    def work(x):
        if x == 2 and interrupts:
            together(lambda: state.update(stop=interrupts.pop()))
        return x + 1

    @graphtap.compile
    def program(x):
        for _ in range(5):
            x = x if state["stop"] else work(x)
        return x

    interrupts = [True]
    assert program(torch.zeros(())) == 3
    state["stop"] = False
    assert [program(torch.zeros(())) for _ in range(4)] == [5] * 4 and graphtap.explain(
        program
    ).hits


def test_no_update_of_a_list_is_lost():
    counts, x = [0], torch.ones(64, 64)

    @graphtap.compile
    def fast(x, counts):
        counts[0] += 1
        return x @ x

    for _ in range(3):
        fast(x, counts)
    together(*[lambda: [fast(x, counts) for _ in range(300)]] * 4)
    assert counts == [1203] and graphtap.explain(fast).hits > 1200
