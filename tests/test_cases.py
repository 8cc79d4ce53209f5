"""Every case in tests/cases, beside eager. Each runs in a forked process, so graphtap is imported beforehand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# A case's output is thrown away, so its process notes each fallback and each native plan in a file.
RUN = """
import functools, runpy, sys, warnings, graphtap
from graphtap.backends.native import planner

def note(text):
    with open(log, "a") as file:
        print(text, file=file)

def show(message, category, *details, others=warnings.showwarning):
    note(message) if category is graphtap.GraphtapWarning else others(message, category, *details)

_, backend, log, *sys.argv = sys.argv
warnings.simplefilter("error", graphtap.GraphtapWarning)
warnings.showwarning = show
planner.watcher.set(lambda plan, steps: note("native plan") or plan)
graphtap.compile = functools.partial(graphtap.compile, backend=backend)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
CASES = Path(__file__).parent / "cases"
NEVER_REPLAYED = {
    "autograd": {"func_grad_of_custom_function"},
    # These two wrap torch's own modules, so the runner sees no frame of theirs in any call and cannot tell.
    "contracts": {"function_inside_torch_patched", "result_changed_in_place_before_backward"},
    "control": {"branch_after_python_effect", "numpy_writes_shared_memory"},
}


def check(file, backend, log, *options, sabotage="", **environment):
    log.touch()
    command = [sys.executable, "-c", sabotage + RUN, backend, log, CASES / "run.py", "graphtap", CASES / f"{file}.py"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    *misses, summary = done.stdout.splitlines()
    assert json.loads(summary)["right"] == json.loads(summary)["cases"]
    assert set(log.read_text().splitlines()) == ({"native plan"} if backend == "native" else set()), log.read_text()
    assert {line.partition(".")[2].partition(":")[0] for line in misses} <= NEVER_REPLAYED.get(file, set())


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("file", sorted(path.stem for path in CASES.glob("*.py") if path.stem != "run"))
def test_every_case_is_right_and_replayed(file, backend, tmp_path):
    check(file, backend, tmp_path / "log")


@pytest.mark.parametrize(
    ("sabotage", "compiler", "said"),
    [
        ("", {"CXX": "/bin/false"}, "without native kernels"),
        ("import graphtap.backends.native.planner as p; p.translate = None", {}, "native backend failed"),
        ("import graphtap.monitor.session as s; s._guard_distinct = None", {}, "failed to follow"),
    ],
    ids=["compiler", "planner", "monitor"],
)
def test_a_fallback_fails_a_case(sabotage, compiler, said, tmp_path):
    only = "--only", "autocast_without_its_cache"
    with pytest.raises(AssertionError, match=said):
        check(
            "contracts", "native", tmp_path / "log", *only, sabotage=sabotage, GRAPHTAP_CACHE_DIR=tmp_path, **compiler
        )
