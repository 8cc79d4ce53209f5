"""The page, driven in Chromium."""

import itertools
import re
from xml.etree import ElementTree

import pages
import pytest
import torch
from playwright.sync_api import expect
from viewer import subjects
from viewer.driving import TIMES, box, click, headlines, panel, rows, title, under

import graphtap

RECTANGLES = """(selector) => [...document.querySelectorAll(selector)]
    .map((e) => e.getBoundingClientRect().toJSON())"""


def overlapping(page):
    found = page.evaluate(RECTANGLES, ".node:not(.open)")
    return [
        (a, b)
        for a, b in itertools.combinations(found, 2)
        if a["left"] < b["right"]
        and b["left"] < a["right"]
        and a["top"] < b["bottom"]
        and b["top"] < a["bottom"]
    ]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (
            pages.resnet_50,
            [f"ResNetBottleNeckLayer {TIMES}6", "1 differs", "23.5 M", "float32[1, 2048, 7, 7]"],
        ),
        (pages.llama_7b, [f"LlamaDecoderLayer {TIMES}32", "self_attn", "131 M"]),
        (pages.generate, [f"decode {TIMES}7", "Cache", "keys, values"]),
        (pages.training_step, ["backward", "optimizer", "exp_avg", "39 gradients"]),
    ],
)
def test_first_view_fits_one_screen(visit, program, expected):
    page = visit(program())
    boxes, (canvas,) = page.evaluate(RECTANGLES, ".node"), page.evaluate(RECTANGLES, "#canvas")
    assert 8 < len(boxes) <= 40
    assert all(
        canvas["top"] <= b["top"] and b["bottom"] <= 900 and b["right"] <= canvas["right"]
        for b in boxes
    )
    assert 13 * page.evaluate("document.getElementById('scene').getCTM().a") >= 10
    assert overlapping(page) == []
    assert [text for text in expected if text not in page.locator("#scene").text_content()] == []


def test_clicks_open_groups_down_to_aten_and_close_them(visit):
    page = visit(subjects.tower(), depth=0)
    closed = headlines(page)
    assert {"x", "x[mask] = 0", f"Block {TIMES}12", "head", "output"} <= set(closed)
    assert box(page, "x").bounding_box()["y"] < box(page, "head").bounding_box()["y"]
    click(page, f"Block {TIMES}12")
    assert "up" in headlines(page) and "aten.addmm" not in headlines(page)
    click(page, "up")
    assert "aten.addmm" in headlines(page) and overlapping(page) == []
    for text in (
        "blocks.0.up",
        "subjects.py:",
        "self.up(x)",
        "weightfloat32[16, 8]",
        "2.6 kFLOP",
        "640 B",
    ):
        assert text in panel(page)
    page.get_by_label("next instance").click()
    assert "blocks.1" in panel(page) and "aten.addmm" in headlines(page)
    click(page, f"Block {TIMES}12")
    assert headlines(page) == closed


def test_an_instance_that_differs_is_flagged_and_one_click_away(visit):
    page = visit(subjects.tower([subjects.Block(32 if i == 5 else 16) for i in range(8)]), depth=0)
    expect(box(page, f"Block {TIMES}8")).to_contain_text("1 differs")
    click(page, f"Block {TIMES}8")
    page.locator("#panel .link", has_text="blocks.5").click()
    expect(box(page, f"Block {TIMES}8")).to_contain_text("this one differs")
    assert "float32[2, 5, 32]" in page.locator("#scene").text_content()


def test_search_by_name_op_shape_and_line(visit):
    graph = subjects.tower()
    page = visit(graph, depth=0)
    line = graph.find(target="setitem")[0].source.line
    queries = {
        "blocks.7.down": 1,
        "relu": 12,
        "2x5x3": 1,
        "(2, 5, 3)": 1,
        f"subjects.py:{line}": 1,
        "absent(": 0,
        "blocks.4 aten.addmm": 2,
        "blocks.1 relu": 1,
        "head.weight": 1,
        "[3, 8]": 1,  # that weight's shape
        "[2, 5]": 0,
        "5x8": 0,
        f"viewer/subjects.py:{line}": 1,
        f"{subjects.__file__}:{line}": 1,
        f"other/subjects.py:{line}": 0,
    }
    for query, count in queries.items():
        page.fill("#search", query)
        expect(page.locator("#list h2")).to_have_text(re.compile(f"^{count} match"))
        assert (page.locator(".found").count() > 0) == (count > 0)
    page.fill("#search", "blocks.7.down")
    page.keyboard.press("Enter")
    expect(page.locator("#panel h2")).to_have_text("blocks.7.down")
    expect(page.locator(".selected")).to_be_in_viewport()

    page.fill("#search", "relu")
    for _ in range(3):
        page.keyboard.press("Enter")
    assert page.text_content("#list h2") == "3 of 12 matches" and "blocks.2" in panel(page)
    assert [row[2] for row in rows(page)] == [f"blocks.{number}" for number in range(12)]
    page.locator("#list .link").nth(9).click()
    assert page.text_content("#list h2") == "10 of 12 matches" and "relu" in title(page)


def test_keyboard_theme_pan_and_zoom(visit):
    page = visit(subjects.tower(), depth=0)
    closed = headlines(page)
    for _ in range(5):
        page.keyboard.press("ArrowDown")
    expect(page.locator(".selected")).to_contain_text("Block")
    for key in ("Enter", "]", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#panel h2")).to_have_text("blocks.1.up")
    page.keyboard.press("0")
    assert headlines(page) == closed

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.keyboard.press("t")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light

    before = box(page, "head").bounding_box()
    page.mouse.move(before["x"] + 30, before["y"] + 10)
    page.mouse.down(), page.mouse.move(before["x"] + 130, before["y"] + 10), page.mouse.up()
    assert box(page, "head").bounding_box()["x"] == pytest.approx(before["x"] + 100, abs=1)
    page.keyboard.press("-")
    assert box(page, "head").bounding_box()["width"] == pytest.approx(before["width"] * 0.8, abs=1)
    assert headlines(page) == closed


def test_phases_are_told_apart_and_a_gradient_links_to_its_forward_op(visit):
    page = visit(subjects.training(30))
    assert {f"step {TIMES}30", "backward", "optimizer", "optimizer state", "parameters"} <= set(
        headlines(page)
    )
    colour = "(phase) => getComputedStyle(document.querySelector(`.node.${phase} .shape`)).stroke"
    assert (
        len({page.evaluate(colour, phase) for phase in ("forward", "backward", "optimizer")}) == 3
    )
    page.fill("#search", "threshold_backward")
    page.keyboard.press("Enter")
    assert page.locator(".edge.gradient").count() == 1
    page.locator("#panel .link", has_text=".relu()").first.click()
    expect(page.locator(".selected.forward")).to_contain_text("relu")
    page.locator(under("Its gradient")).click()
    expect(page.locator(".selected.backward")).to_contain_text("relu")


def test_extensions_functions_and_checks_look_like_what_they_are(visit):
    page = visit(subjects.every_kind())
    expect(page.locator(".node.extension")).to_contain_text("viewer_tests.blur")
    expect(page.locator(".node.check")).to_contain_text("is True")
    click(page, "Twice")
    assert "gain2.5" in panel(page) and "x * gain" in headlines(page)


def test_time_and_memory_overlays(visit):
    profile = graphtap.profile(subjects.Tower(), torch.randn(2, 5, 8), runs=2)
    page = visit(profile.graph, profile=profile, depth=0)
    expect(box(page, f"Block {TIMES}12")).to_contain_text(re.compile(r"[µm]s · \d+%"))
    page.click("#memory")
    expect(box(page, "head")).to_contain_text("120 B")
    page.click("#memory")
    assert page.locator(".hot").count() == 0
    expect(page.get_by_role("button", name="NaN")).to_be_disabled()


def test_nan_and_diff_overlays_open_on_the_culprit(visit):
    good, blocks = subjects.tower(), [subjects.Block(p=0.5 * (i == 9)) for i in range(12)]
    page = visit(changed := subjects.tower(blocks), diff=graphtap.diff(good, changed))
    expect(page.locator(".culprit")).to_contain_text("p: 0.0 -> 0.5")
    assert "blocks.9.drop" in panel(page) and "second graph" in page.text_content("#totals")
    page = visit(good, diff=graphtap.diff(good, changed))
    assert "picture is of the first graph" in page.text_content("#list")

    page = visit(graphtap.capture(lambda x: (x - 2).log().exp() + 1, torch.ones(3), values=True))
    expect(page.locator(".culprit")).to_contain_text("(x - 2).log()NaN born here")
    assert page.locator(".hot").count() == 3 and "3 NaN" in panel(page)
    click(page, "x")
    page.click("#reset")
    assert title(page) == "(x - 2).log()"

    blocks[3].up.bias.data[0] = torch.nan
    page = visit(subjects.tower(blocks, values=True))
    expect(page.locator(".culprit")).to_contain_text("blocks.3.up.bias: NaN born here")


def test_the_view_downloads_as_svg(visit):
    page = visit(subjects.tower())
    with page.expect_download() as download:
        page.get_by_role("button", name="SVG").click()
    elements = list(ElementTree.parse(download.value.path()).iter())
    assert (
        sum("node" in e.get("class", "").split() for e in elements) == page.locator(".node").count()
    )
    assert all(
        re.fullmatch(r"none|rgb\(.*\)", e.get("fill"))
        for e in elements
        if e.tag.endswith(("path", "text"))
    )


def test_twice_in_one_notebook(visit):
    cell = subjects.tower()._repr_html_()
    page = visit(
        f'<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">{cell}{cell}'
    )
    first, second = (page.frame_locator("iframe").nth(index) for index in (0, 1))
    click(first, "head")
    expect(box(first, "aten.addmm")).to_have_count(1)
    expect(box(second, "head")).to_have_attribute("aria-expanded", "false")


def test_hostile_names_stay_text(visit, tmp_path):
    graph, shown = subjects.hostile(tmp_path), subjects.HOSTILE.replace("\x1b", "\\x1b")
    page = visit(graph)
    assert headlines(page).count(shown) == 2 and page.title().startswith(shown)
    page.locator(".node.module").dispatch_event("click")
    assert shown in panel(page) and "|*data*|.py:2" in panel(page) and "<img src=x>" in panel(page)
    page.fill("#search", "<img src=x")
    assert shown in page.text_content("#list") and page.locator("img").count() == 0
    embedded = visit('<meta charset="utf-8"><link rel="icon" href="data:,">' + graph._repr_html_())
    expect(embedded.frame_locator("iframe").locator("h1")).to_have_text(shown)
    assert embedded.locator("img").count() == 0


def test_an_empty_graph_says_so(visit):
    with graphtap.record() as graph:
        pass
    page = visit(graph)
    for key in ("ArrowDown", "ArrowRight", "ArrowLeft", "Enter", "]", "2"):
        page.keyboard.press(key)
    assert "did nothing to tensors" in panel(page)


@pytest.mark.slow
def test_a_hundred_thousand_nodes(visit):
    graph = pages.long_training()
    page = visit(graph)
    assert len(graph.nodes) > 100_000 and page.locator(".node").count() <= 40
    page.fill("#search", "addcdiv_")
    page.keyboard.press("Shift+Enter")
    assert (
        "200 of 200" in page.locator("#scene").text_content()
        and page.locator(".node").count() < 100
    )
