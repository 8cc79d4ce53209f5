"""Both arms of a branch are drawn, and a loop's body."""

import pytest
import torch
from export import branching
from viewer.driving import click, go_to, headlines, panel, rows, title, under
from viewer.wiring_checks import check_wiring

import graphtap
from graphtap.viewer.outline import outline


def explored(case):
    program, example, dynamic, _ = case()
    return graphtap.capture(program, example, dynamic=dynamic).explore()


def halving(x):
    while x.norm() > 1:
        x = x / 2
    y = x.clone()
    if x[0] > 0:
        y.exp_()
    else:
        x = y.sin()
    return x + y


@pytest.fixture(scope="module")
def graph():
    return graphtap.capture(halving, torch.ones(3)).explore()


def find(root, headline):
    return next(item for item in root.walk() if item.headline == headline)


def test_each_region_is_a_labelled_group_after_a_round_trip_too(graph, tmp_path):
    graph.save(tmp_path / "g.json")
    for each in (graph, graphtap.load(tmp_path / "g.json")):
        root = outline(each)
        branch, loop = find(root, "if x[0] > 0"), find(root, "while x.norm() > 1")
        assert [item.headline for item in branch.children] == ["then", "else", "end if"]
        assert [item.headline for item in loop.children] == ["start of pass", "body", "end of pass"]
        each.save(tmp_path / "g.dot", depth=2)
        text = (tmp_path / "g.dot").read_text()
        assert text.count("subgraph") == 5 and "y.exp_()" in text and "y.sin()" in text


def test_a_write_in_one_arm_is_read_after_the_branch_and_not_in_the_other(graph):
    root = outline(graph)
    assert [flow.node.name for flow in find(root, "y.sin()").needs] == ["clone"]
    end = find(root, "if x[0] > 0").children[-1]
    assert find(root, "y.exp_()").node in end.needs and end.node in find(root, "x + y").needs


@pytest.mark.parametrize("case", [branching.writes_in_place, branching.nested_loops])
def test_every_reader_is_joined_to_its_true_maker(case):
    assert check_wiring(explored(case)) > 20


def test_a_diff_is_drawn(graph, tmp_path):
    plain = graphtap.capture(halving, torch.ones(3))
    graph.save(tmp_path / "g.html", diff=graphtap.diff(plain, graph))
    assert '"drawn":"second"' in (tmp_path / "g.html").read_text()


def test_the_page_opens_searches_and_follows_inside_an_arm(graph, visit):
    page = visit(graph, depth=0)
    click(page, "if x[0] > 0")
    assert {"then", "else"} <= set(headlines(page))
    go_to(page, "else aten.sin")
    assert title(page) == "y.sin()" and "if x[0] > 0: else" in panel(page)
    assert "Name for" not in panel(page)  # a plain run numbers its calls in another way
    page.click("#panel dl .link")
    assert rows(page, under("Made by"))[0][0] == "x.clone()"
    assert {"y.exp_()", "y.sin()"} <= {cells[0] for cells in rows(page)}
