"""Every case in tests/cases, beside eager. Each runs in a forked process, so graphtap is imported beforehand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = """
import functools, runpy, sys, graphtap
graphtap.compile = functools.partial(graphtap.compile, backend=sys.argv.pop(1))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
CASES = Path(__file__).parent / "cases"
NEVER_REPLAYED = {
    "autograd": {"func_grad_of_custom_function"},
    "control": {"branch_after_python_effect", "numpy_writes_shared_memory"},
}


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("file", sorted(path.stem for path in CASES.glob("*.py") if path.stem != "run"))
def test_every_case_is_right_and_replayed(file, backend):
    command = [sys.executable, "-c", RUN, backend, CASES / "run.py", "graphtap", CASES / f"{file}.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    *misses, summary = done.stdout.splitlines()
    assert json.loads(summary)["right"] == json.loads(summary)["cases"]
    assert {line.partition(".")[2].partition(":")[0] for line in misses} <= NEVER_REPLAYED.get(file, set())
