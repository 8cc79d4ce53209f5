"""Plans are shared by segments that compute the same, and by no others."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import graphtap
from graphtap.backends.plan_cache import codec, disk, lookup, portable
from graphtap.replay import layers


@pytest.fixture
def builds(monkeypatch):
    """The jobs that have been compiled."""
    jobs, build = [], portable.build
    monkeypatch.setattr(portable, "build", lambda job: jobs.append(job) or build(job))
    return jobs


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(disk, "default_folder", lambda: tmp_path)
    return tmp_path


def replayed(program, *args, **options):
    fast = graphtap.compile(program, fullgraph=True, **options)
    for _ in range(3):
        assert_close(fast(*args), program(*args))
    assert graphtap.explain(fast).hits == 2
    return fast


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)


@pytest.mark.parametrize("freeze", [False, True])
def test_models_that_differ_only_in_their_weights_share_a_plan(freeze, builds):
    x = torch.randn(2, 4)
    kept = [replayed(mlp(), x, freeze=freeze) for _ in range(3)]
    for fast in kept:
        assert_close(fast(x), fast.__wrapped__(x))
    assert len(builds) == 1


def test_traces_of_other_sizes_and_modes_share_a_plan(builds):
    model, names = mlp(), {"input": ["batch", None]}
    kept = [replayed(model, torch.randn(3, 4), dynamic=names)]
    with torch.inference_mode():
        kept.append(replayed(model, torch.randn(5, 4), dynamic=names))
    assert len(builds) == 1
    kept.append(replayed(model, torch.randn(1, 4), dynamic=names))
    assert len(builds) == 2


ALIKE = {
    "number": [lambda x, y: x * 2, lambda x, y: x * 3, lambda x, y: x * 2.5],
    "zero": [lambda x, y: 1 / (x * 0.0), lambda x, y: 1 / (x * -0.0)],
    "order": [lambda x, y: x - y, lambda x, y: x.sub(x), lambda x, y: torch.rsub(x, y)],
    "keyword": [lambda x, y: F.gelu(x), lambda x, y: F.gelu(x, approximate="tanh")],
    "literal": [
        lambda x, y: x * torch.tensor([1.0, 2, 3]),
        lambda x, y: x * torch.tensor([1.0, 2, 4]),
    ],
    "result": [lambda x, y: (x + 1) * 2, lambda x, y: ((z := x + 1) * 2, z)],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ALIKE)
def test_programs_that_look_alike_do_not(kind, dynamic, builds):
    x, y = torch.randn(2, 3, 3)
    kept = [replayed(program, x, y, dynamic=dynamic) for program in ALIKE[kind]]
    assert len(builds) == len(kept)


@pytest.mark.parametrize("dynamic", [False, True])
def test_nor_do_other_layouts_or_settings(dynamic):
    x = torch.randn(3, 3)
    kept = [replayed(lambda x: x / 3, each, dynamic=dynamic) for each in (x, x.T, x.double())]
    kept.append(replayed(lambda x: x / 3, x.long(), dynamic=dynamic))
    torch.set_default_dtype(torch.float64)
    try:
        replayed(lambda x: x / 3, x.long(), dynamic=dynamic)
    finally:
        torch.set_default_dtype(torch.float32)


def test_nor_does_a_function_whose_callee_is_patched(monkeypatch):
    x = torch.randn(3, 3)
    kept = replayed(lambda x: F.relu(x), x, dynamic=True)
    monkeypatch.setattr(torch, "relu", torch.tanh)
    assert not torch.equal(replayed(lambda x: F.relu(x), x, dynamic=True)(x), x.relu()), kept


def test_deterministic_plans_do_not_depend_on_earlier_sizes(builds):
    torch.use_deterministic_algorithms(True)
    try:
        kept = [replayed(lambda x: x.sum(0), torch.randn(n, 4), dynamic=True) for n in (3, 9, 9)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(builds) == len(kept) - 1


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = x + self.linear(x).tanh()
        return x.view(x.shape[0], 2, 2).softmax(-1).flatten(1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_repeated_layers_are_compiled_once(dynamic, builds, monkeypatch):
    monkeypatch.setattr(layers, "HEAVY_LAYER", 64)
    model = nn.Sequential(nn.Linear(3, 4), *(Layer() for _ in range(12)), nn.Linear(4, 2))
    fast = replayed(model.requires_grad_(False), torch.randn(5, 3), dynamic=dynamic)
    assert sum(len(job.segment.nodes) for job in builds) < 4 * 12
    assert_close(fast(x := torch.randn(7, 3)), model(x))


def test_light_layers_stay_in_one_plan(builds):
    replayed(nn.Sequential(*(Layer() for _ in range(6))).requires_grad_(False), torch.randn(5, 4))
    assert len(builds) == 1


@pytest.mark.parametrize("damage", [b"", b"{}\n{}", None], ids=["empty", "other", "unsafe"])
def test_a_damaged_file_is_compiled_again(damage, folder, builds):
    for expected in (1, 1, 2):
        if expected == 2:
            (path,) = folder.glob("*/*.json")
            path.chmod(0o666) if damage is None else path.write_bytes(damage)
        lookup._entries.clear()
        replayed(mlp(), torch.randn(2, 4))
        assert len(builds) == expected


def test_the_least_recently_used_go_first(folder, monkeypatch):
    for age, key in enumerate("abc"):
        disk.save(key, "x" * 100)
        os.utime(folder / key, (age, age))
    assert disk.load("a") == ["x" * 100]
    monkeypatch.setattr(disk, "SIZE_LIMIT", 250)
    disk.trim(folder)
    assert sorted(os.listdir(folder)) == ["a", "c"]


def test_literals_come_back_as_they_were():
    things = [
        None,
        True,
        2**70,
        -0.0,
        float("inf"),
        1j,
        "é\n",
        ...,
        slice(1, None),
        (1, [2], {3: 4}),
    ]
    things += [torch.bfloat16, torch.channels_last, torch.device("cpu"), torch.Size([2]), int]
    things += [torch.cat, F.relu, torch.Tensor.view, torch.ops.aten.add, torch.ops.aten.add.Tensor]
    tensor = torch.arange(6.0).view(2, 3).T.bfloat16()
    *found, again = codec.decode(json.loads(json.dumps(codec.encode([*things, tensor]))))
    assert list(map(repr, found)) == list(map(repr, things))
    assert_close(again, tensor, check_stride=True)
    for thing in (torch.Generator(), lambda: 0, os.getcwd):
        with pytest.raises(codec.NotPortableError):
            codec.encode(thing)


RESTART = """
import sys, torch, graphtap
from graphtap.backends.cpu import planner
plans = []
planner.watcher.set(lambda plan, tasks: plans.append(plan) or plan)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).requires_grad_(False)
fast = graphtap.compile(model)
for x in torch.randn(2, 3, 8):
    torch.testing.assert_close(fast(x), model(x))
assert len(plans) == 1 and plans[0].source
"""


def test_a_second_process_needs_no_compiler(monkeypatch):
    monkeypatch.undo()  # this process warms the real cache
    exec(RESTART.replace("planner.watcher.set", "token = planner.watcher.set"), space := {})
    space["planner"].watcher.reset(space["token"])
    environment = {k: v for k, v in os.environ.items() if k not in ("GRAPHTAP_SYNC", "CXX")}
    command = [sys.executable, "-W", "error::UserWarning", "-c", RESTART]
    subprocess.run(command, env=environment | {"PATH": ""}, check=True)
