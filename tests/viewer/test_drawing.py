"""SVG, PNG and DOT, and `show`."""

import webbrowser
from pathlib import Path
from urllib.request import url2pathname
from xml.etree import ElementTree

import pygraphviz
import pytest
import torch
from viewer import subjects

import graphtap


def texts(path):
    elements = list(ElementTree.parse(path).iter())
    assert not [element.tag for element in elements if element.tag.endswith(("img", "script"))]
    return [element.text.strip() for element in elements if element.tag.endswith("}text")]


def test_depth_opens_that_many_levels(tmp_path):
    graph, path = subjects.tower(), tmp_path / "g.svg"
    for depth, present, absent in [
        (0, "x[mask] = 0", "up"),
        (1, "up", "aten.relu_"),
        (None, "up", "aten.addmm"),
    ]:
        graph.save(path, depth=depth)
        assert present in texts(path) and absent not in texts(path)
    graph.save(path, depth=2)
    assert texts(path).count("aten.addmm") == 3 and 'class="node"' in path.read_text()
    with pytest.raises(graphtap.GraphtapError, match="depth is -1"):
        graph.save(path, depth=-1)


def test_dot_joins_edges_through_open_groups(tmp_path):
    subjects.tower().save(tmp_path / "g.dot")
    drawing = pygraphviz.AGraph(str(tmp_path / "g.dot"))
    (write,) = (node for node in drawing if "x[mask" in node.attr["label"])
    assert sum("<b>up</b>" in node.attr["label"] for node in drawing.successors(write)) == 1


def test_an_edge_is_labelled_with_what_it_carries(tmp_path):
    def program(x):
        values, indices = x.max(0)
        return values.exp() + indices.neg()

    graphtap.capture(program, torch.ones(2, 3)).save(tmp_path / "g.dot")
    drawing = pygraphviz.AGraph(str(tmp_path / "g.dot"))
    for reader, carried in [("values.exp", "float32[3&#93;"), ("indices.neg", "int64[3&#93;")]:
        node = next(node for node in drawing if reader in node.attr["label"])
        assert [edge.attr["label"].strip("< >") for edge in drawing.in_edges(node)] == [carried]


def test_png(tmp_path, capfd):
    subjects.training(2).save(tmp_path / "g.png")
    data = (tmp_path / "g.png").read_bytes()
    assert data.startswith(b"\x89PNG") and int.from_bytes(data[20:24]) > 400
    assert capfd.readouterr().err == ""


def test_hostile_names_stay_text(tmp_path):
    graph = subjects.hostile(tmp_path)
    graph.save(tmp_path / "g.svg"), graph.save(tmp_path / "g.dot")
    assert texts(tmp_path / "g.svg").count(subjects.HOSTILE.replace("\x1b", "\\x1b")) == 2
    assert "\x1b" not in (tmp_path / "g.dot").read_text()


def test_show_opens_the_page_or_says_where_it_is(monkeypatch, tmp_path, capsys):
    opened = []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(webbrowser, "open", opened.append)
    subjects.tower().show()
    path = Path(url2pathname(opened[0].removeprefix("file://")))
    assert "x[mask] = 0" in path.read_text() and str(path) in capsys.readouterr().err


def test_an_overlay_must_be_of_this_graph(tmp_path):
    a, b, other = (subjects.tower([subjects.Block()]) for _ in range(3))
    with pytest.raises(graphtap.GraphtapError, match="two other graphs"):
        other.save(tmp_path / "g.html", diff=graphtap.diff(a, b))
    assert list(tmp_path.iterdir()) == []
