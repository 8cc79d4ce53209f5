"""Debuggers and profilers see a recorded call as they see an eager one."""

import cProfile
import io
import pdb
import pstats

import coverage
import pytest
import torch
from faults.children import Child
from torch.testing import assert_close

import graphtap

X = torch.ones(3)


def helper(x):
    return x.sin()


def program(x):
    y = x + 1
    if y.dim() > 1:
        return y
    for _ in range(2):
        y = helper(y)
    return y * 2


def recorded(x):
    with graphtap.record() as graph:
        result = program(x)
    assert [node.name for node in graph.nodes if node.kind == "op"] == [
        "add",
        "sin",
        "sin_1",
        "mul",
    ]
    return result


def compiled(x):
    fast = graphtap.compile(program, backend="reference")
    result = fast(x)
    if "typed at a debugger's prompt" in str(graphtap.explain(fast)):
        fast(x)
    assert graphtap.explain(fast).traces == 1
    assert_close(fast(x + 1), ((x + 2).sin().sin() * 2))
    assert graphtap.explain(fast).hits == 1
    return result


every_way = pytest.mark.parametrize(
    "run",
    [recorded, compiled, lambda x: graphtap.capture(program, x, dynamic=True).result],
    ids=["record", "compile", "dynamic"],
)


def debugger(commands):
    return pdb.Pdb(stdin=io.StringIO(commands), stdout=io.StringIO(), nosigint=True, readrc=False)


@every_way
def test_pdb_stops_steps_and_prints(run):
    def transcript(run):
        first = program.__code__.co_firstlineno + 1
        session = debugger(
            f"tbreak {__file__}:{first}\nc\nn\np y.shape\nn\ntbreak helper\nc\np x.shape\nc\n"
        )
        assert_close(session.runcall(lambda: run(X)), program(X))
        return session.stdout.getvalue().partition("Deleted breakpoint")[2]

    expected = Child(transcript, program).result()
    assert "Size([3])" in expected and "helper()" in expected
    assert Child(transcript, run).result() == expected


@pytest.mark.parametrize("command", ["p y.add_(1)", "!y = y * 3", "p y.tolist()"])
def test_what_is_typed_at_the_prompt_is_not_replayed(command):
    def scenario():
        fast, first = (
            graphtap.compile(program, backend="reference"),
            program.__code__.co_firstlineno,
        )
        session = debugger(f"tbreak {__file__}:{first + 2}\nc\n{command}\nc\n")
        session.runcall(lambda: fast(X))
        assert "***" not in session.stdout.getvalue()
        assert_close([fast(X) for _ in range(4)], [program(X)] * 4)
        assert graphtap.explain(fast).hits

    Child(scenario).result()


def test_a_breakpoint_in_the_program_stops_every_call():
    def stopping(x):
        y = x + 1
        sessions.append(session := debugger("p y.tolist()\nc\n"))
        session.set_trace()
        return y * 2

    def scenario():
        fast = graphtap.compile(stopping)
        assert [fast(torch.tensor([n])).item() for n in range(3)] == [2, 4, 6]
        assert all(f"[{n}]" in session.stdout.getvalue() for n, session in enumerate(sessions, 1))
        assert_close(compiled(X), program(X))
        return len(sessions)

    sessions = []
    assert Child(scenario).result() == 3


@every_way
@pytest.mark.parametrize("slow_tracer", [False, True])
def test_coverage_sees_the_same_branches(run, slow_tracer):
    def arcs(run):
        measure = coverage.Coverage(
            data_file=None, branch=True, timid=slow_tracer, include=__file__, config_file=False
        )
        with measure.collect():
            run(X)
            after()
        lines = {line for f in (program, helper, after) for *_, line in f.__code__.co_lines()}
        return sorted(
            arc for arc in measure.get_data().arcs(__file__) if lines.issuperset(map(abs, arc))
        )

    def after():
        return None

    expected = Child(arcs, program).result()
    assert len(expected) > 8 and Child(arcs, run).result() == expected


@every_way
def test_cprofile_counts_the_same_calls(run):
    with cProfile.Profile() as profile:
        result = run(X)
        helper(X)
    calls = {
        name: row[0]
        for (file, _, name), row in pstats.Stats(profile).stats.items()
        if file == __file__
    }
    assert (calls["program"], calls["helper"]) == (1, 3)
    assert_close(result, program(X))


def test_a_way_that_the_debugger_jumped_is_not_replayed():
    def scenario():
        fast, first = (
            graphtap.compile(program, backend="reference"),
            program.__code__.co_firstlineno,
        )
        session = debugger(f"tbreak {__file__}:{first + 2}\nc\njump {first + 6}\nc\n")
        assert_close(session.runcall(lambda: fast(X)), (X + 1) * 2)
        assert_close([fast(X) for _ in range(4)], [program(X)] * 4)
        assert graphtap.explain(fast).hits and "jumped" in str(graphtap.explain(fast))

    Child(scenario).result()
