"""A line that cannot be replayed costs only itself: the statements around it are replayed."""

import functools
import importlib
import linecache
import logging
import queue
import sys
import threading
import traceback
import uuid
import warnings
import weakref
import zlib
from types import CodeType

import pytest
import torch
from cases.run import flatten, judge
from scenarios import X
from torch import nn

import graphtap
from graphtap.frames.watch import is_piece

CALLS = 12
counter = 0


def unknown():
    return zlib.crc32(b"") + 1


def work(x):
    """Too short to be replayed by itself."""
    return x.sin() * 2


def piece_hits(compiled):
    """For each piece that was replayed, by its first line, how often."""
    hits = {}
    for frame in compiled._graphtap.inner.frames.values():
        code, replayer = frame.owner, frame.replayer
        if replayer.statistics.hits and isinstance(code, CodeType) and is_piece(code):
            line = linecache.getline(code.co_filename, code.co_firstlineno).strip()
            hits[line] = hits.get(line, 0) + replayer.statistics.hits
    return hits


def resumed(scenario, *lines, backend="reference"):
    """Compiled, the scenario observes the same, and just the pieces at `lines` are replayed."""
    compiled = []

    def wrap(program):
        compiled.append(graphtap.compile(program, backend=backend))
        return compiled[-1]

    observed = []
    for wrapper in (lambda program: program, wrap):
        torch.manual_seed(0)
        observed.append(list(flatten(scenario(wrapper))))
    verdict, difference = judge(*observed)
    assert verdict == "right", difference
    assert len(observed[0]) == len(observed[1])
    assert set(piece_hits(compiled[0])) == set(lines), graphtap.explain(compiled[0])


def repeated(program, count=CALLS):
    def scenario(wrap):
        call = wrap(program)
        return [call(X + index) for index in range(count)]

    return scenario


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_statements_before_and_after_are_replayed(backend):
    def program(x):
        a = x.sin() + 1
        b = a * a
        n = unknown()
        return (b + n).cos() * x

    resumed(repeated(program), "a = x.sin() + 1", "return (b + n).cos() * x", backend=backend)


def test_each_of_several_lines_is_found():
    def program(x):
        x = work(x) + 1
        unknown()
        x = work(x) + 2
        unknown()
        return work(x) + 3

    resumed(repeated(program), "x = work(x) + 1", "x = work(x) + 2", "return work(x) + 3")


def test_loops_and_their_jumps():
    def program(x):
        for step in range(5):
            x = work(x) + step
            if step == 1:
                continue
            if unknown() + step == 4:
                break
            x = work(x) - 1
        else:
            x = None
        return x, step

    resumed(repeated(program), "x = work(x) + step", "x = work(x) - 1")


def test_variables_that_may_be_unbound():
    def program(x, flag):
        if flag:
            gate = x.tanh()
        y = work(x) + 1
        unknown()
        y = work(y) + 2
        if flag:
            y = y * gate
        unknown()
        try:
            return y + gate
        except UnboundLocalError as error:
            return str(error)

    def scenario(wrap):
        call = wrap(program)
        return [call(X, index % 2 == 0) for index in range(2 * CALLS)]

    resumed(scenario, "if flag:", "y = work(y) + 2")


def test_closures_and_globals_see_each_assignment():
    def scenario(wrap):
        global counter
        counter, total = 0, 0

        def program(x):
            global counter
            nonlocal total
            read = lambda: x  # noqa: E731
            x = work(x) + 1
            counter += 1
            unknown()
            x = sum(work(x) * k for k in (1, 2))
            total = total + read().sum()
            return read

        call = wrap(program)
        return [(call(X + index)(), counter, total) for index in range(CALLS)]

    resumed(scenario, "read = lambda: x  # noqa: E731", "x = sum(work(x) * k for k in (1, 2))")


class Base(nn.Module):
    def forward(self, x):
        return x + 1


class Block(Base):
    def __init__(self, scale):
        super().__init__()
        self.linear, self.__scale = nn.Linear(4, 4), scale

    def forward(self, x):
        y = self.linear(x).relu() * self.__scale
        unknown()
        return super().forward(y).tanh() + x


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_each_module_has_its_own_traces_and_gradients(backend):
    def scenario(wrap):
        model = nn.Sequential(Block(2), Block(3))
        call = wrap(model)
        for index in range(CALLS):
            call(X + index).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    lines = "y = self.linear(x).relu() * self.__scale", "return super().forward(y).tanh() + x"
    resumed(scenario, *lines, backend=backend)


def test_callers_of_the_line_are_resumed_too():
    def decorated(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @decorated
    def helper(x):
        unknown()
        return work(x) - 1

    def program(x):
        y = work(x) + 1
        y = helper(y)
        return work(y) + 2

    resumed(repeated(program), "y = work(x) + 1", "return work(x) - 1", "return work(y) + 2")


@pytest.mark.parametrize("failing", [5, 11], ids=["while recording", "in a replay"])
def test_an_error_leaves_the_same_variables_and_traceback(failing):
    def program(x, index, seen):
        y = None
        try:
            unknown()
            y = work(x) + 1
            seen.append("first")
            y = y.index_select(0, index)
        except IndexError as error:
            frames = traceback.extract_tb(error.__traceback__)
            seen.append([(f.lineno, f.name) for f in frames if f.filename == __file__])
        return y

    def scenario(wrap):
        call, seen = wrap(program), []
        indices = [torch.tensor([9 * (index == failing)]) for index in range(2 * CALLS)]
        return [call(X, index, seen) for index in indices], seen

    resumed(scenario, "y = work(x) + 1")


@pytest.mark.parametrize(
    "make", [threading.Lock, threading.RLock, threading.Semaphore, threading.Condition]
)
def test_a_lock_is_held_around_the_reads_and_the_work(make):
    lock, state = make(), {"scale": 1}

    class Changing:
        """Changes the state just as the lock is taken, as the thread that held it might."""

        def __enter__(self):
            lock.__enter__()
            state["scale"] = 3 - state["scale"]

        def __exit__(self, *raised):
            state["held"] = not _is_free(lock)
            lock.__exit__(*raised)

    guard = Changing()

    def program(x):
        with guard:
            y = work(x) * state["scale"]
        return y, state["held"]

    resumed(repeated(program), 'y = work(x) * state["scale"]')
    assert state["held"] and _is_free(lock)


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock])
def test_a_lock_costs_only_its_own_line(make):
    lock, log = make(), []

    def program(x):
        before = work(x) + 1
        with lock:
            inside = work(before) + 2
            log.append(inside)
        return work(inside) + before

    lines = "before = work(x) + 1", "inside = work(before) + 2"
    resumed(repeated(program), *lines, "return work(inside) + before")
    assert _is_free(lock) and len(log) == 2 * CALLS


def _is_free(lock):
    answers = []

    def ask():
        answers.append(lock.acquire(blocking=False))
        if answers[0]:
            lock.release()

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    return answers[0]


def test_threads_lose_no_update_under_a_lock():
    lock, state = threading.Lock(), {"total": torch.zeros(())}

    @graphtap.compile(backend="reference")
    def program(x):
        with lock:
            state["total"] = (state["total"] + x.sum()) * 1

    def calls():
        for _ in range(30):
            program(torch.ones(1))

    # They start cold, and may be done before anything is recorded. The third round is warm.
    for count in (4, 1, 4):
        before = sum(piece_hits(program).values())
        threads = [threading.Thread(target=calls) for _ in range(count)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert state["total"] == 270 and sum(piece_hits(program).values()) > before


def test_calls_beside_the_recording_of_a_piece_do_not_use_up_the_trial():
    has_begun, may_end = threading.Event(), threading.Event()

    @graphtap.pure
    def stall():
        stack = traceback.walk_stack(sys._getframe())
        if not has_begun.is_set() and any(is_piece(frame.f_code) for frame, _ in stack):
            has_begun.set()
            assert may_end.wait(30)

    @graphtap.compile(backend="reference")
    def program(x):
        unknown()
        stall()
        return work(x) + 1

    def until_a_piece_is_recorded():
        while not has_begun.is_set():
            program(X)

    (recorder := threading.Thread(target=until_a_piece_is_recorded, daemon=True)).start()
    assert has_begun.wait(30)
    for _ in range(40):
        program(X)
    may_end.set()
    recorder.join()
    for _ in range(40):
        program(X)
    assert piece_hits(program)


def test_queues_files_and_logs_keep_their_order(tmp_path, caplog):
    logger, path = logging.getLogger("resumed"), tmp_path / "log"

    def program(x, results):
        y = work(x) + 1
        logger.warning("before")
        results.put(y)
        with open(path, "a") as file:
            file.write(f"{y.sum():.2f}\n")
        logger.warning("after", extra={"key": 1})
        y.add_(1).mul_(2).sub_(3)

    def scenario(wrap):
        call, results = wrap(program), queue.Queue()
        path.write_text(""), caplog.clear()
        for index in range(CALLS):
            call(X + index, results)
        records = [(record.msg, record.funcName, record.lineno) for record in caplog.records]
        return list(results.queue), path.read_text(), records

    resumed(scenario, "y = work(x) + 1", "y.add_(1).mul_(2).sub_(3)")


def test_a_new_string_in_each_call_costs_only_its_uses():
    def program(x):
        name = str(uuid.uuid4())
        size = len(name)
        return work(x) + size

    resumed(repeated(program, 2 * CALLS), "return work(x) + size")


def test_an_object_that_cannot_be_rebuilt_is_found_by_halving():
    def program(x):
        unknown()
        y = work(x) + 1
        items = iter([1, 2])
        unknown()
        return y * next(items)

    resumed(repeated(program, 2 * CALLS), "y = work(x) + 1")


def test_objects_live_as_long_as_in_eager():
    events = []

    class Resource:
        def __init__(self, name):
            self.name = name

        def __del__(self):
            events.append(self.name)

    def program(x):
        unknown()
        y = work(x) + 1
        second, first = Resource("second"), Resource("first")  # noqa: F841
        dropped = Resource("dropped")
        dropped = None  # noqa: F841
        events.append(work(y).sum().item())
        unknown()
        unread = work(y) + 1
        reference = weakref.ref(unread)
        unknown()
        events.append(reference() is None)

    def scenario(wrap):
        events.clear()
        repeated(program, 2 * CALLS)(wrap)
        return list(events)

    resumed(
        scenario, "y = work(x) + 1", "events.append(work(y).sum().item())", "unread = work(y) + 1"
    )


def test_a_branch_after_a_call_that_cannot_be_undone():
    def scenario(wrap):
        weight = nn.Parameter(torch.ones(4))

        def program(x):
            y = work(x) + 1
            weight.data = torch.ones(1 + len(x[0]))[1:]
            return work(y) * weight if y.sum() > 0 else y

        return repeated(program)(wrap)

    resumed(scenario, "y = work(x) + 1", "return work(y) * weight if y.sum() > 0 else y")


def test_a_callee_finds_the_variables_of_its_caller():
    class Table:
        def __getitem__(self, name):
            return sys._getframe(1).f_locals[name]

    def program(x):
        limit = 3  # noqa: F841
        unknown()
        y = work(x) + 1
        found = Table()["limit"]
        return y * found

    resumed(repeated(program), "y = work(x) + 1")


def test_warnings_name_the_same_line():
    def program(x):
        unknown()
        y = work(x) + 1
        warnings.warn("here", stacklevel=1)
        return y

    def scenario(wrap):
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            repeated(program)(wrap)
        return [(warning.filename, warning.lineno) for warning in given]

    resumed(scenario, "y = work(x) + 1")


def test_a_function_that_reads_its_own_frame_is_left_whole():
    def program(x):
        y = work(x) + 1
        unknown()
        return sorted(locals())

    resumed(repeated(program))


def test_a_function_whose_source_has_changed_is_left_whole(tmp_path, monkeypatch):
    text = "import zlib\ndef program(x):\n    zlib.crc32(b'')\n    return x.sin().cos() + 1\n"
    (tmp_path / "edited.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    program = importlib.import_module("edited").program
    monkeypatch.delitem(sys.modules, "edited")
    resumed(repeated(program), "return x.sin().cos() + 1")
    (tmp_path / "edited.py").write_text(text.replace("+ 1", "+ 20"))
    linecache.checkcache()
    resumed(repeated(program))


def test_a_rebound_value_goes_at_once_with_all_that_it_holds(tmp_path):
    def program(x):
        files = {"log": [open(tmp_path / "log", "w")]}  # noqa: SIM115
        files["log"][0].write("hello")
        y = x * 2
        reference = weakref.ref(y)
        unknown()
        files, y = None, x * 3
        is_gone = reference() is None
        unknown()
        scale = lambda a=(w := x.sin() * 2): a + 1  # noqa: B008, E731
        unknown()
        return (tmp_path / "log").read_text(), is_gone, (w + scale() + y).tolist()

    fast = graphtap.compile(program, backend="reference")
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        assert [fast(X) for _ in range(CALLS)] == [program(X)] * CALLS
    assert fast._graphtap.inner._split.stand_in(program, (X,))
