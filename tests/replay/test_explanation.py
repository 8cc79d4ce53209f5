"""`explain` says where the time went, in the names and lines that the user knows."""

import functools
import importlib
import os
import time

import pytest
import torch
from torch import nn

import graphtap
from graphtap import _C
from graphtap.runtime.timesheet import Activity

RUNNING = {"native", "aten", "autograd", "python"}


def activities(fast, *args):
    """What one more call spends any time on, once it is warm."""
    for _ in range(3):
        fast(*args)
    before = graphtap.explain(fast).seconds
    fast(*args)
    return {name for name in RUNNING if graphtap.explain(fast).seconds[name] > before[name]}


@pytest.mark.parametrize(
    ("program", "options", "needs_grad", "expected"),
    [
        (lambda x: x.sin() + 1, {}, False, {"native"}),
        (lambda x: torch.linalg.qr(x.sin())[0], {}, False, {"native", "aten"}),
        (lambda x: x.sin() + 1, {"backend": "reference"}, False, {"aten"}),
        (lambda x: x.sin() + 1, {"backend": "reference"}, True, {"autograd"}),
        (lambda x: os.getppid() and x, {}, False, {"python"}),
    ],
    ids=["kernels", "an op without one", "reference", "autograd", "python"],
)
def test_time_counts_toward_what_ran(program, options, needs_grad, expected):
    fast = graphtap.compile(program, **options)
    assert activities(fast, torch.randn(3, 3, requires_grad=needs_grad)) == expected
    report = graphtap.explain(fast)
    assert str(report).startswith("Running took") and report.seconds["recording"] > 0
    assert (report.seconds["compiling"] > 0) is bool(expected & {"native", "aten"})


def test_a_timesheet_counts_a_nested_call_once_and_survives_an_error():
    outer, inner = _C.Timesheet(), _C.Timesheet()

    def work():
        _C.add_seconds(Activity.COMPILING_IN_BACKGROUND, 5.0)
        raise KeyError

    with pytest.raises(KeyError):
        outer(Activity.PYTHON, inner, Activity.ATEN, outer, Activity.NATIVE, work)
    for sheet in (outer, inner):
        assert sheet.seconds(Activity.COMPILING_IN_BACKGROUND) == pytest.approx(5.0)
    assert outer.seconds(Activity.PYTHON) > 0 == inner.seconds(Activity.PYTHON)
    assert _C.spend_time_on(Activity.PYTHON) == Activity.PYTHON


def with_defaults(forward):
    @functools.wraps(forward)
    def wrapper(self, *args):
        return forward(self, *args)

    return wrapper


class Block(nn.Module):
    @with_defaults
    def forward(self, x):
        return (x.sin() + 1).cos() * 2


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def encode(self, x):
        for layer in self.layers:
            x = layer.forward(x)
        return x

    def save(self):
        time.sleep(0.01)


def test_modules_under_a_method_are_named_by_their_paths():
    fast = graphtap.compile(Encoder(), backend="reference")
    for _ in range(4):
        fast.encode(torch.ones(2))
    text = str(graphtap.explain(fast))
    assert "Encoder.encode: 4 calls" in text and "0 of 0" not in text and "wrapper" not in text
    assert "  layers.* (Block): 9 of 12 calls replayed, 3 traces" in text


def test_a_method_that_runs_no_model_is_left_out():
    fast = graphtap.compile(Encoder(), backend="reference")
    fast.save()
    report = graphtap.explain(fast)
    assert report.seconds["python"] < 0.01 and "save" not in str(report)


def test_a_reason_inside_a_library_gives_the_users_line(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "stamping.py").write_text("import os\ndef stamp(x):\n    return x * os.getppid()\n")
    monkeypatch.syspath_prepend(folder)
    stamping = importlib.import_module("stamping")

    def program(x):
        return stamping.stamp(x + 1)

    fast = graphtap.compile(program, backend="reference")
    fast(torch.ones(2))
    line, text = program.__code__.co_firstlineno + 1, str(graphtap.explain(fast))
    assert f"at {__file__}:{line}, inside stamping at {folder}/stamping.py:3" in text
    assert "nothing to change in yours" in text and "Move" not in text
