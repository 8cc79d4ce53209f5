"""Runs a case for each line of its input, "FILE CASE BACKEND", and answers with a line of JSON.

The runner forks for each run of a case, so this process does nothing but import. That includes
what symbolic sizes need, which would otherwise take each fork longer than its case does.
"""

import contextlib
import functools
import io
import json
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import torch.export._trace  # noqa: F401

import graphtap
import graphtap.lowering.symbolic
from graphtap.backends.cpu import planner

CASES = Path(__file__).parent / "cases"
COMPILE, SHOW_WARNING = graphtap.compile, warnings.showwarning


def run(file, case, backend):
    """A case's output is thrown away, so its processes note each fallback and each native plan in a
    file.
    """
    with tempfile.TemporaryFile("a+") as log, contextlib.redirect_stdout(io.StringIO()) as printed:

        def note(text):
            print(text, file=log, flush=True)

        def show(message, category, *details):
            if category is graphtap.GraphtapWarning:
                note(message)
            else:
                SHOW_WARNING(message, category, *details)

        warnings.simplefilter("error", graphtap.GraphtapWarning)
        warnings.showwarning = show
        planner.watcher.set(lambda plan, steps: note("native plan") or plan)
        graphtap.compile = functools.partial(COMPILE, backend=backend)
        sys.argv = ["run.py", "graphtap", str(CASES / f"{file}.py"), "--only", case]
        with contextlib.suppress(SystemExit):  # what it has printed says as much
            runpy.run_path(str(CASES / "run.py"), run_name="__main__")
        log.seek(0)
        return {"printed": printed.getvalue().splitlines(), "notes": log.read().splitlines()}


def serve():
    for line in sys.stdin:
        print(json.dumps(run(*line.split())), flush=True)
