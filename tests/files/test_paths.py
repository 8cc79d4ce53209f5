"""Saved files name sources without the user's folders, and loading finds them again."""

import json
import runpy
import shutil

import pytest
import torch

import graphtap
from graphtap.files.paths import portable_path


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("alice", "elsewhere"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    monkeypatch.setenv("GRAPHTAP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path / "alice"


def create(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def function_in(path, expression):
    return runpy.run_path(str(create(path, f"def f(x):\n    return {expression}\n")))["f"]


@pytest.mark.parametrize(
    ("file", "other", "expected"),
    [
        ("work/project/src/net.py", "work/project/pyproject.toml", "src/net.py"),
        ("work/.venv/lib/site-packages/vision/net.py", "work/.git", "vision/net.py"),
        ("work/vision/net.py", "work/vision/__init__.py", "vision/net.py"),
        ("work/net.py", ".git", "net.py"),
    ],
)
def test_a_path_starts_at_its_project_or_package(home, file, other, expected):
    create(home / other)
    assert portable_path(str(create(home / file))) == expected


@pytest.mark.parametrize(
    ("folder", "expected"), [("work", "nets/net.py"), (".", "net.py"), ("..", "net.py")]
)
def test_the_working_folder_is_a_project_unless_it_holds_the_home(
    home, folder, expected, monkeypatch
):
    file = create(home / "work/nets/net.py")
    monkeypatch.chdir(home / folder)
    assert portable_path(str(file)) == expected


@pytest.mark.parametrize("name", ["g.json", "g.html", "g.svg", "g.dot"])
def test_no_file_holds_a_folder(home, name):
    graphtap.capture(function_in(home / "secret/net.py", "x.exp()"), torch.ones(2)).save(name)
    text = (home.parent / "elsewhere" / name).read_text()
    assert (
        "exp" in text
        and "alice" not in text
        and "secret" not in text
        and str(home.parent) not in text
    )


def test_no_file_holds_the_folder_of_an_argument(home):
    graphtap.capture(lambda x, *_: x.exp(), (torch.ones(2), home / "data.csv", json)).save(
        home / "g.json"
    )
    text = (home / "g.json").read_text()
    assert "<module 'json' from" in text
    assert str(home)[:20] not in text and json.__file__[:20] not in text


def test_the_machine_that_saved_it_finds_each_source(home):
    files = [home / "one/net.py", home / "two/net.py"]
    first, second = function_in(files[0], "x.exp()"), function_in(files[1], "x.sin()")
    graphtap.capture(lambda x: second(first(x)), torch.ones(2)).save("g.json")
    graph = graphtap.load("g.json")
    assert [graph[name].source.file for name in ("exp", "sin")] == list(map(str, files))


def test_another_machine_finds_the_source_in_its_copy_of_the_project(home, monkeypatch):
    create(home / "project/.git")
    function = function_in(home / "project/src/net.py", "x.exp()")
    graphtap.capture(function, torch.ones(2)).save(create(home / "project/out/g.json"))
    assert "src/net.py" in [
        row["file"] for row in json.loads((home / "project/out/g.json").read_text())["sources"]
    ]
    copy = shutil.move(home / "project", home.parent / "copy")
    monkeypatch.setenv("GRAPHTAP_CACHE_DIR", str(home / "another cache"))
    assert graphtap.load(copy / "out/g.json")["exp"].source.file == str(copy / "src/net.py")
