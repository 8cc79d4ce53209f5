"""Runs one case of tests/cases for each line of its input, "FILE CASE BACKEND", and answers with a
line of JSON.

It is a process of its own, which has done nothing but import, since the runner forks for each run
of a case.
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

import graphtap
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
