"""Every case in tests/cases, beside eager."""

import ast
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
NEVER_REPLAYED = {
    "autograd.func_grad_of_custom_function",
    "control.branch_after_python_effect",
    "control.numpy_writes_shared_memory",
    # These two wrap torch's own modules, so the runner sees no frame of theirs in any call and
    # cannot tell.
    "contracts.function_inside_torch_patched",
    "contracts.result_changed_in_place_before_backward",
}
CASES = [
    f"{path.stem}.{node.name}"
    for path in sorted((TESTS / "cases").glob("*.py"))
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef)
    and node.name[0] != "_"
    and ast.unparse(node.args) == "wrap"
]


@contextmanager
def serving(sabotage="", **environment):
    """Gives a function that checks a case, and says how many native plans it made."""
    command = [sys.executable, "-c", f"{sabotage}\nimport cases_server; cases_server.serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=TESTS, env=os.environ | environment, **pipes) as server:

        def check(case, backend):
            print(*case.split("."), backend, file=server.stdin, flush=True)
            answer = json.loads(server.stdout.readline())
            assert not [note for note in answer["notes"] if note != "native plan"]
            counts = json.loads(answer["printed"][-1])
            assert counts["right"] == counts["cases"] == 1, answer["printed"]
            assert counts["replayed"] == counts["should_replay"] or case in NEVER_REPLAYED, answer[
                "printed"
            ]
            return len(answer["notes"])

        yield check


@pytest.fixture(scope="module")
def check():
    with serving() as check:
        yield check


def runs():
    """CI runs each case on one backend. Those about numbers need the native one."""
    for backend in ("reference", "native"):
        for number, case in enumerate(CASES):
            is_native = case.startswith("contracts") or number % 2 == 0
            is_quick = is_native == (backend == "native")
            if case.startswith("bytecode"):
                is_quick = backend == "reference"
            yield pytest.param(backend, case, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("backend", "case"), list(runs()))
def test_case_is_right_and_replayed(case, backend, check):
    check(case, backend)


@pytest.fixture(scope="module")
def check_in_background():
    with serving(GRAPHTAP_SYNC="") as check:
        yield check


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.slow if n % 16 else ()) for n, case in enumerate(CASES)],
)
def test_case_is_right_while_its_plans_are_compiled(case, check_in_background):
    check_in_background(case, "native")


def test_only_the_native_backend_makes_native_plans(check):
    case = "contracts.norm_of_a_constant_row"
    assert check(case, "native") and not check(case, "reference")


@pytest.mark.parametrize(
    ("sabotage", "compiler", "said"),
    [
        pytest.param("", {"CXX": "/bin/false"}, "without native kernels", marks=pytest.mark.slow),
        (
            "import graphtap.backends.cpu.planner as p; p.compile_plan = None",
            {},
            "native backend failed",
        ),
        pytest.param(
            "import graphtap.monitor.session as s; s._guard_distinct = None",
            {},
            "failed to follow",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["compiler", "planner", "monitor"],
)
def test_a_fallback_fails_a_case(sabotage, compiler, said, tmp_path):
    with (
        serving(sabotage, GRAPHTAP_CACHE_DIR=tmp_path, **compiler) as check,
        pytest.raises(AssertionError, match=said),
    ):
        check("contracts.norm_of_a_constant_row", "native")
