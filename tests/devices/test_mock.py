"""A process has one accelerator for good, so these start processes of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def python(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=TESTS, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def test_what_only_accelerators_do():
    python("pytest", "-q", "-p", "no:cacheprovider", "devices/on_device.py")


@pytest.mark.parametrize("step", ["6", pytest.param("1", marks=pytest.mark.slow)])
def test_the_cases(step):
    python("devices.cases_on_device", "mock", step)
