from pathlib import Path

import pytest
from torchrun import torchrun

import graphtap


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(Path(__file__).with_name("distributed.py"), folder)
    return folder


def collectives(graph, phase):
    ops = [op for node in graph.find(phase=phase) for op in (node, *node.walk()) if not op.inner]
    return [
        op.target.__name__.strip("_")
        for op in ops
        if op.target and op.target.__name__ and "c10d" in repr(op)
    ]


@pytest.mark.parametrize("rank", [0, 1])
def test_ddp(folder, rank):
    graph = graphtap.load(folder / f"ddp{rank}.json")
    assert graph.complete and len(graph.find(target="tanh")) == 3
    assert collectives(graph, "backward") == ["allreduce"] * 3
    assert collectives(graph, "forward")[-2:] == ["allreduce", "barrier"]


@pytest.mark.parametrize("rank", [0, 1])
def test_fsdp2(folder, rank):
    graph = graphtap.load(folder / f"fsdp{rank}.json")
    assert graph.complete and len(graph.find(target="tanh")) == 3
    assert collectives(graph, "forward").count("allgather_base") == 6
    assert collectives(graph, "backward").count("reduce_scatter_base") == 6
    assert graph.find(phase="optimizer", kind="op")
