"""A compiler or a cache that is at fault costs time, never correctness."""

import os
import shutil
import warnings

import pytest
import torch
from native.plans import aten_calls, check, trace

from graphtap.backends.native import cache, compile_graph, toolchain
from graphtap.errors import GraphtapWarning

X = torch.arange(5.0)


def function(x):
    return x * 3 + 1


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A script that stands for the compiler and counts its runs, with an empty cache."""
    script = tmp_path / "compiler"
    script.write_text(f'#!/bin/sh\necho >> "$0.runs"\nexec {shutil.which(toolchain._compiler()[0])} "$@"\n')
    script.chmod(0o700)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("GRAPHTAP_CACHE_DIR", str(tmp_path / "cache"))
    return script


def runs_in_a_new_process(compiler, monkeypatch):
    monkeypatch.setattr(toolchain, "_addresses", {})
    log = compiler.with_suffix(".runs")
    log.write_text("")
    plan = compile_graph(trace(function, [X]), [X])
    assert not aten_calls(plan)
    check(plan, function, X)
    return len(log.read_text())


def replace(entry, content):
    entry.unlink()  # the old file is mapped
    entry.write_bytes(content)


DAMAGE = {
    "none": lambda entry: None,
    "truncated": lambda entry: replace(entry, entry.read_bytes()[:5000]),
    "altered": lambda entry: replace(entry, entry.read_bytes().replace(b"\0\0\0\0", b"\1\0\0\0", 1)),
    "writable by others": lambda entry: entry.chmod(0o666),
    "in a folder writable by others": lambda entry: entry.parent.chmod(0o777),
    "under a folder writable by others": lambda entry: entry.parent.parent.chmod(0o777),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_only_a_sound_entry_is_loaded(damage, compiler, monkeypatch):
    assert runs_in_a_new_process(compiler, monkeypatch) == 1
    (entry,) = cache.default_folder().iterdir()
    DAMAGE[damage](entry)
    assert runs_in_a_new_process(compiler, monkeypatch) == (damage != "none")


def test_a_cache_that_cannot_be_made(compiler, monkeypatch):
    monkeypatch.setenv("GRAPHTAP_CACHE_DIR", str(compiler))
    assert runs_in_a_new_process(compiler, monkeypatch) == 1


def test_a_cache_that_is_full(compiler, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache, "_link", refuse)
    assert runs_in_a_new_process(compiler, monkeypatch) == 1
    assert not list(cache.default_folder().iterdir())


def test_a_cache_whose_files_cannot_be_loaded(compiler, monkeypatch):
    monkeypatch.setattr(cache.Cache, "find", lambda self, key: self.path and self.path / "removed meanwhile")
    assert runs_in_a_new_process(compiler, monkeypatch) == 1


def test_the_oldest_entries_make_room(compiler, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 100_000)
    folder = cache.Cache(cache.default_folder()).path
    for age, name in enumerate(["recent.so", "old.so", "killed.partial"], 1):
        (folder / name).write_bytes(bytes(45_000))
        os.utime(folder / name, (1000 - age,) * 2)
    runs_in_a_new_process(compiler, monkeypatch)
    assert {"recent.so", "old.so", "killed.partial"} & set(os.listdir(folder)) == {"recent.so"}


@pytest.mark.parametrize("behaviour", [None, "exit 1", "exit 0", "sleep 60"])
def test_a_bad_compiler_gives_one_warning(behaviour, compiler, monkeypatch):
    monkeypatch.setattr(toolchain, "TIMEOUT", 0.3)
    compiler.write_text(f"#!/bin/sh\n{behaviour}\n") if behaviour else compiler.unlink()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plans = [compile_graph(trace(function, [X]), [X]) for _ in range(2)]
    assert [warning.category for warning in caught] == [GraphtapWarning]
    assert aten_calls(plans[1]) == ["mul.Tensor", "add.Tensor"]
    check(plans[0], function, X)
