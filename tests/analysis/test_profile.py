import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import graphtap
from graphtap.analysis import units


def test_times_are_medians_by_node_and_module(monkeypatch):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 2))
    each_run = [100, 1, 2, 9]  # the first warms up
    readings = itertools.accumulate(
        step for seconds in each_run for _ in range(3) for step in (0, seconds)
    )
    monkeypatch.setattr("graphtap.analysis.profile.perf_counter", readings.__next__)
    profile = graphtap.profile(model, torch.ones(3, 4), runs=3)
    assert profile.nodes["0.0"] == (2, 2, 2 * 3 * 4 * 4, 3 * 4 * 4)
    assert {path: cost.seconds for path, cost in profile.modules.items()} == {
        "0": 4,
        "0.0": 2,
        "0.1": 2,
        "1": 2,
    }
    assert "6.0 s ± 6.0 s over 3 runs" in str(profile) and "66.7%" in str(profile)


def test_flops_agree_with_torch_forward_and_backward():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 5)),
        torch.ones(2, 3, 8, 8),
    )
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    assert (
        graphtap.profile(lambda x: model(x).sum().backward(), x, runs=1).total.flops
        == counter.get_total_flops()
    )


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), lambda: nn.LSTM(16, 8)],
)
def test_fused_kernels_count_like_their_parts(layer):
    with torch.no_grad():
        fused = graphtap.profile(layer().eval(), torch.ones(2, 5, 16), runs=1)
    plain = graphtap.profile(layer().to("meta"), torch.ones(2, 5, 16, device="meta"))
    assert fused.total.flops == plain.total.flops > 0
    assert plain.runs == 0 and "±" not in str(plain)


def test_peak_memory_counts_what_autograd_keeps():
    def chain(x):
        return x.sin().sin().sin().sin().view(-1)

    assert graphtap.profile(chain, torch.ones(1000), runs=1).peak_memory == 2 * 4000
    assert (
        graphtap.profile(chain, torch.ones(1000, requires_grad=True), runs=1).peak_memory
        == 4 * 4000
    )


def test_a_training_step_takes_effect_once():
    def trainer(model):
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            optimizer.zero_grad()
            loss = model(x.mul_(2)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        torch.manual_seed(0)
        step(torch.randn(8, 4))
        return step

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    twin = copy.deepcopy(model)
    trainer(twin)(torch.randn(8, 4))
    expected = torch.rand(1)
    profile = graphtap.profile(trainer(model), torch.randn(8, 4), runs=3)
    assert torch.rand(1) == expected
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert {profile.graph[name].phase for name in profile.nodes} == {
        "forward",
        "backward",
        "optimizer",
    }


def test_runs_must_be_positive():
    with pytest.raises(graphtap.GraphtapError, match="runs is 0"):
        graphtap.profile(torch.sin, torch.ones(1), runs=0)


def test_counts():
    numbers = (0, 999, 1000, 8_388_608, 131_072_000, 999_960, 6_738_415_616)
    assert list(map(units.count, numbers)) == [
        "0",
        "999",
        "1.0 k",
        "8.4 M",
        "131 M",
        "1.0 M",
        "6.7 B",
    ]
