"""Graphs with conds and loops are saved and loaded like any other."""

import json
from pathlib import Path

import pytest
import torch
from export import branching

import graphtap
from graphtap import GraphtapError


def explored(name):
    torch.manual_seed(0)
    program, example, dynamic, later = getattr(branching, name)()
    return program, graphtap.capture(program, example, dynamic=dynamic).explore(), later


@pytest.mark.parametrize("name", ["writes_in_place", "elifs_on_a_size"])
def test_regions_come_back_and_run(name, tmp_path):
    program, graph, later = explored(name)
    graph.save(tmp_path / "g.json", weights=True)
    loaded = graphtap.load(tmp_path / "g.json")
    assert loaded.has_regions and str(loaded) == str(graph)
    module = loaded.to_fx()
    for x in later:
        torch.testing.assert_close([loaded(x), module(x)], [program(x)] * 2, rtol=0, atol=0)


def test_a_loaded_graph_exports_its_regions(tmp_path):
    program, graph, later = explored("loop_that_the_example_skips")
    graph.save(tmp_path / "g.json", weights=True)
    module = graphtap.load(tmp_path / "g.json").to_exported_program().module()
    torch.testing.assert_close(list(map(module, later)), list(map(program, later)))


def test_regions_that_are_not_the_rows_after_their_owner_are_refused(tmp_path):
    explored("arms_of_different_sizes")[1].save(path := tmp_path / "g.json")
    text = path.read_text()
    position = next(i for i, row in enumerate(json.loads(text)["nodes"]) if "regions" in row)
    for nodes in ([position], [0], [position + 1, position + 1], [], [10**6]):
        document = json.loads(text)
        document["nodes"][position]["regions"][0]["nodes"] = nodes
        path.write_text(json.dumps(document))
        with pytest.raises(GraphtapError, match="the file is damaged"):
            graphtap.load(path)


def test_regions_of_version_2_still_load_and_run():
    graph = graphtap.load(Path(__file__).parent / "saved/version2_regions.json")
    program, _, _, later = branching.loop_that_the_example_skips()
    assert graph.find(kind="loop") and graph.find(kind="cond")
    torch.testing.assert_close(list(map(graph, later)), list(map(program, later)), rtol=0, atol=0)
