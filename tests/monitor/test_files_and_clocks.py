"""Writes to open files, JSON and reads of clocks are replayed with the rest of the call."""

import io
import json
import time

import pytest
import torch
from scenarios import X, as_in_eager, calls, outcome

import graphtap


@pytest.mark.parametrize("mode", ["w", "w+", "wb"])
def test_writes_to_a_file_are_made_once_and_in_order(tmp_path, mode):
    def scenario(wrap):
        def program(x, file):
            file.write(b"start\n" if "b" in mode else "start\n")
            y = x * 2 if x.sum() > 0 else x - 1  # a failed check must not repeat the write
            size = 0 if "b" in mode else file.write(f"{y.sum().item()}\n")
            file.flush()
            return y, size

        call, seen = wrap(program), []
        for name in ("first", "second"):
            with open(tmp_path / name, mode) as file:
                for scale in (1, 100, -1, -1000):
                    seen += call(X * scale, file), (tmp_path / name).read_text()
        return seen

    as_in_eager(scenario, hits=6, backend="reference")


def test_a_closed_file_raises_before_the_later_work():
    def scenario(wrap):
        file, total = io.StringIO(), torch.zeros(())

        def program(x):
            file.write("a")
            total.add_(x.sum())

        call = wrap(program)
        calls(call)
        text = file.getvalue()
        file.close()
        return text, outcome(call, X), total

    as_in_eager(scenario, hits=3, backend="reference")


def test_a_write_whose_error_would_be_caught_is_not_deferred():
    file = io.StringIO()

    def program(x):
        try:
            file.write("a")
        except OSError:
            return x
        return x + 1

    as_in_eager(lambda wrap: calls(wrap(program)), says="inside a try", backend="reference")


def test_json_follows_the_data():
    def scenario(wrap):
        config = {"names": ["a"]}

        def program(x):
            scale = json.loads('{"scale": [2]}')["scale"][0]
            return json.dumps({"loss": x.sum().item() * scale, "config": config}, indent=1)

        call = wrap(program)
        before = [call(X * scale) for scale in range(4)]
        config["names"].append("b")
        return before, call(X)

    as_in_eager(scenario, hits=3, backend="reference")


@pytest.mark.parametrize("clock", [time.time, time.perf_counter, time.monotonic_ns])
@pytest.mark.parametrize("is_dropped", [False, True])
def test_two_reads_of_a_clock_span_just_the_work_between_them(clock, is_dropped):
    ran = {}

    def backend(module, _):
        names = [node.name for node in module.graph.nodes if node.op == "call_function"]

        def run(*inputs):
            ran.update(dict.fromkeys(names, clock()))
            return module(*inputs)

        return run

    @graphtap.compile(backend=backend)
    def program(x):
        before = x.sin()
        start = clock()
        during = before.cos()
        end = clock()
        return start, end, (before if is_dropped else during).tanh()

    for _ in range(3):
        start, end, _ = program(X)
    assert graphtap.explain(program).hits == 2
    assert ran["sin"] <= start <= ran["cos"] <= end <= ran["tanh"]


def test_a_branch_on_the_time_is_checked():
    def scenario(wrap):
        def program(x, deadline):
            elapsed = time.monotonic() - deadline
            return x + 1 if elapsed > 0 else x - 1, len(f"{elapsed > 0}")

        call = wrap(program)
        return [call(X, time.monotonic() + offset) for offset in (-1e3, 1e3) * 4]

    as_in_eager(scenario, hits=4, backend="reference")
