"""Compiled programs in other processes, and copies of them."""

import copy
import io
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from faults.children import PATIENCE, Child
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import graphtap


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)


def replays(fast, calls=3):
    """How many of some calls were replayed. All must be right."""
    before = graphtap.explain(fast).hits
    for x in torch.randn(calls, 2, 4):
        assert_close(fast(x), fast.__wrapped__(x))
    return graphtap.explain(fast).hits - before


@pytest.mark.parametrize("warm", [False, True])
def test_data_loader_workers(warm):
    fast = graphtap.compile(model())
    replays(fast, 2 * warm)
    loader = DataLoader(
        range(2), num_workers=2, collate_fn=lambda _: replays(fast), multiprocessing_context="fork"
    )
    assert list(loader) == [2 + warm] * 2
    assert replays(fast) == 2 + warm


def test_a_worker_that_is_forked_during_a_recording_does_not_go_on_with_it():
    def collate(_):
        return torch.ones(2) + 1, len(graph.nodes)

    with graphtap.record() as graph:
        loader = DataLoader(
            range(3), num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        )
        batches, lengths = zip(*loader)
        total = sum(batches)
    assert len(set(lengths)) == 1 and total.tolist() == [6, 6]
    assert graph.complete and graph.nodes[-1].name.startswith("add")


@pytest.mark.parametrize("doing", ["recording", "compiling"])
def test_a_fork_while_another_thread_is_busy(doing):
    inside, forked, x = threading.Event(), threading.Event(), torch.ones(2)

    def backend(module, _):
        inside.set()
        time.sleep(0.2)
        return module

    def in_child():
        graphs = []
        torch.compile(lambda x: x + 1, backend=lambda module, _: graphs.append(module) or module)(x)
        assert_close(busy(x), x.sin())
        return len(graphs), replays(graphtap.compile(model()))

    torch.compiler.reset()  # which imports Dynamo
    busy = graphtap.compile(lambda x: x.sin(), backend=backend)
    busy(x)
    jobs = {
        "recording": lambda: graphtap.capture(lambda: (inside.set(), forked.wait())),
        "compiling": lambda: busy(x),
    }
    (thread := threading.Thread(target=jobs[doing])).start()
    inside.wait(PATIENCE)
    child = Child(in_child)
    forked.set()
    thread.join()
    assert child.result() == (1, 2)
    assert replays(graphtap.compile(model())) == 2


def test_fork_and_spawn_in_a_new_process():
    script = Path(__file__).with_name("new_process.py")
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.stdout.splitlines() == ["fork: 7 replays", "spawn: 2 replays"], done.stderr


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_a_copy_of_a_module_that_holds_a_compiled_one(duplicate):
    inner = model()
    holder = nn.ModuleDict({"fast": graphtap.compile(inner, freeze=True), "plain": inner})
    assert replays(holder["fast"]) == 2
    twin, x = duplicate(holder), torch.randn(2, 4)
    assert twin["fast"].__wrapped__ is twin["plain"] and replays(twin["fast"]) == 2
    assert_close(twin["fast"](x), inner(x))
    twin["plain"][0].weight.zero_()
    assert replays(twin["fast"]) == replays(holder["fast"]) == 3 and inner[0].weight.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_that_holds_its_own_compiled_method(duplicate):
    original = model()
    original.forward = graphtap.compile(original.forward)
    twin = duplicate(original)
    assert twin.forward.__wrapped__.__self__ is twin and replays(twin.forward) == 2
