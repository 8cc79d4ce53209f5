"""The profile of a plan against the machine's limits."""

import json

import pytest
import torch

import graphtap
from graphtap import cli
from graphtap.backends.cpu import profile as profiling


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr(profiling, "PROBE_SECONDS", 0)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_like_steps_are_counted_together_with_their_costs(freeze):
    layers = [torch.nn.Linear(32, 32, bias=False) for _ in range(4)]
    model, x = torch.nn.Sequential(*layers), torch.randn(5, 32)
    fast = graphtap.compile(lambda x: model(x).sort().values, freeze=freeze)
    found = profiling.profile(lambda: fast(x), 3)
    counts = {
        (step.name, step.flops, step.bytes): len(times) for step, times in found.seconds.items()
    }
    flops, weights = 2 * 5 * 32 * 32, 32 * 32 * 4
    assert counts == {
        ("mm", flops, weights + x.nbytes): 1,
        ("mm", flops, weights): 3,
        ("call sort.default", 0, 0): 1,
    }
    step = next(iter(found.seconds))
    assert found.limit(step) == max(flops / found.peak, step.bytes / found.bandwidth) > 0
    torch.testing.assert_close(fast(x), model(x).sort().values)


def test_a_program_with_no_plan_has_no_profile():
    fast = graphtap.compile(torch.sin, backend="reference")
    assert profiling.profile(lambda: fast(torch.ones(2)), 1) is None


def test_bench_shows_it(capsys):
    command = ["bench", "torch.nn:Conv2d(8, 16, 3)", "-i", "2x8x6x6", "--seconds", "0", "--profile"]
    assert cli.main([*command, "--json"]) == 0
    steps = json.loads(capsys.readouterr().out)["profile"]["steps"]
    assert sum(step["flops"] for step in steps) == 2 * (2 * 16 * 4 * 4) * (8 * 3 * 3)
    assert cli.main([*command, "--top", "1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.partition("reached\n")[2].splitlines()]
    assert [row[:2] for row in rows[1:3]] == [["the", "rest"], ["all", str(len(steps))]]
