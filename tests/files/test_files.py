"""What saving does to the files and folders that are there."""

import contextlib
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import graphtap
from graphtap import GraphtapError
from graphtap.files.atomic import staged

X = torch.ones(2, 200)
NOBODY = 65534


def layer():
    return graphtap.capture(nn.Linear(200, 200), X)


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def unprivileged():
    """Permissions do not bind root."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.fixture
def public_folder():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def test_new_files_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        layer().save(tmp_path / "g.json", weights=True)
    finally:
        os.umask(before)
    assert modes(tmp_path) == {"g.json": 0o640, "g.weights.safetensors": 0o640}


def test_a_private_file_stays_private_and_so_are_its_weights(tmp_path):
    for name in ("g.json", "g.html"):
        (tmp_path / name).touch(0o600)
    layer().save(tmp_path / "g.json", weights=True)
    layer().save(tmp_path / "g.html")
    assert modes(tmp_path) == dict.fromkeys(["g.json", "g.weights.safetensors", "g.html"], 0o600)


@pytest.mark.parametrize("name", ["g.json", "g.weights.safetensors"])
def test_a_read_only_file_is_refused_and_nothing_is_replaced(name, tmp_path):
    layer().save(tmp_path / "g.json", weights=True)
    (tmp_path / name).chmod(0o444)
    before = contents(tmp_path)
    with pytest.raises(GraphtapError, match=f"{name}: the file is read-only"):
        layer().save(tmp_path / "g.json", weights=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("target", ["third.json", "blob"])
def test_a_link_is_followed(target, tmp_path):
    (tmp_path / "runs").mkdir()
    link = tmp_path / "latest.json"
    link.symlink_to(f"runs/{target}")
    for graph in (layer(), layer()):
        graph.save(link, weights=True)
        assert link.is_symlink() and torch.equal(graphtap.load(link)(X), graph(X))
    if target.endswith(".json"):
        assert torch.equal(graphtap.load(tmp_path / "runs" / target)(X), graph(X))


def test_linked_weights_are_followed(tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "g.weights.safetensors").symlink_to("big/w")
    (graph := layer()).save(tmp_path / "g.json", weights=True)
    assert os.listdir(tmp_path / "big") == ["w"] and torch.equal(
        graphtap.load(tmp_path / "g.json")(X), graph(X)
    )


def test_each_part_of_a_package_is_replaced_whole(tmp_path):
    for name in ("first", "second"):
        with staged(tmp_path / "m.mlpackage") as package:
            (package / "Data").mkdir(parents=True)
            (package / "Data" / name).touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["m.mlpackage", "Data", "second"]


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "g.json")
    with pytest.raises(GraphtapError, match="a pipe"):
        layer().save(tmp_path / "g.json")


def test_a_save_that_stops_between_its_files_is_noticed(tmp_path, monkeypatch):
    def replace(source, target, rename=os.replace):
        if target.name == "g.json":
            raise KeyboardInterrupt
        rename(source, target)

    layer().save(tmp_path / "g.json", weights=True)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        layer().save(tmp_path / "g.json", weights=True)
    with pytest.raises(GraphtapError, match="another save"):
        graphtap.load(tmp_path / "g.json")


def test_the_next_save_removes_what_a_killed_one_left_and_no_more(tmp_path):
    killed = "import os, pathlib; from graphtap.files.atomic import staged\n"
    killed += (
        "with staged(pathlib.Path('g.json')) as path: path.write_text('{'); os.kill(os.getpid(), 9)"
    )
    assert (
        subprocess.run([sys.executable, "-c", killed], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    assert len(list(tmp_path.glob(".graphtap-*"))) == 1
    (tmp_path / ".graphtap-settings").mkdir()
    with staged(tmp_path / "slow.json") as in_progress:
        in_progress.touch()
        layer().save(tmp_path / "g.json")
    assert sorted(os.listdir(tmp_path)) == [".graphtap-settings", "g.json", "slow.json"]


def test_a_read_only_folder_is_named(public_folder):
    graph = layer()
    graph.save(public_folder / "g.json")
    public_folder.chmod(0o555)
    with (
        unprivileged(),
        pytest.raises(
            GraphtapError, match=f"cannot write in the folder {public_folder}: Permission"
        ),
    ):
        graph.save(public_folder / "other.json")


def test_weights_that_may_not_be_read_are_not_called_missing(public_folder):
    layer().save(public_folder / "g.json", weights=True)
    graphtap.load(public_folder / "g.json")
    (public_folder / "g.json").chmod(0o644)
    (public_folder / "g.weights.safetensors").chmod(0)
    with (
        unprivileged(),
        pytest.raises(GraphtapError, match="cannot read the weights: Permission denied"),
    ):
        graphtap.load(public_folder / "g.json")


@pytest.mark.parametrize(("name", "options"), [("g.json", {"weights": True}), ("g.html", {})])
def test_a_failed_write_gives_the_systems_reason(name, options, tmp_path):
    graph, limits = layer(), resource.getrlimit(resource.RLIMIT_FSIZE)
    graph.save(tmp_path / name, **options)
    before = contents(tmp_path)
    with pytest.raises(
        GraphtapError, match=f"{tmp_path / name}: cannot write the file: File too large"
    ):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
            graph.save(tmp_path / name, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
