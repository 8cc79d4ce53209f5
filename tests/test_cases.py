"""Every case in tests/cases, under the default backend, beside eager."""

import json
import subprocess
import sys
from pathlib import Path

CASES = Path(__file__).parent / "cases"


def test_every_case_is_right_and_nearly_all_are_replayed():
    done = subprocess.run([sys.executable, CASES / "run.py", "graphtap"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert counts["right"] == counts["cases"]
    assert counts["replayed"] >= 0.9 * counts["should_replay"], done.stdout
