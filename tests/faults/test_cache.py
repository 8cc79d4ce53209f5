"""A cache that is at fault costs time, never correctness."""

import ctypes
import errno
import io
import os
import shutil
import signal

import pytest
import torch
from compiler.plans import aten_calls, check, compile_strictly, trace
from faults.children import Child

from graphtap.backends.cpu import cache, sources, toolchain

X = torch.arange(5.0)
is_root = os.geteuid() == 0


def function(x):
    return x * 3 + 1


def compilations(compiler):
    """How often a process that has loaded nothing runs the compiler.

    It must get a native plan that is right.
    """
    before = len(compiler.runs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "_addresses", {})
        plan = compile_strictly(trace(function, [X]), [X])
    assert not aten_calls(plan)
    check(plan, function, X)
    return len(compiler.runs) - before


def replace(entry, content):
    entry.unlink()  # the old file is mapped
    entry.write_bytes(content)


def give_away(path):
    if not is_root:
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


def sealed(content):
    return content + cache.hashlib.sha256(content).digest()


# The next process puts these right.
DAMAGE = {
    "truncated": lambda entry: replace(entry, entry.read_bytes()[:5000]),
    "altered": lambda entry: replace(
        entry, entry.read_bytes().replace(b"\0\0\0\0", b"\1\0\0\0", 1)
    ),
    "of another kernel": lambda entry: replace(
        entry, sealed(entry.read_bytes().replace(entry.stem.encode(), bytes(32)))
    ),
    "a pipe": lambda entry: (entry.unlink(), os.mkfifo(entry)),
    "a link": lambda entry: entry.symlink_to(shutil.move(entry, entry.parent.parent)),
    "writable by others": lambda entry: entry.chmod(0o666),
    "owned by another": give_away,
}
# These last.
OBSTACLES = {
    "a folder in its place": lambda entry: (entry.unlink(), entry.mkdir()),
    "in a folder writable by others": lambda entry: entry.parent.chmod(0o777),
    "in another's folder": lambda entry: give_away(entry.parent),
    "under a folder writable by others": lambda entry: entry.parent.parent.chmod(0o777),
}


@pytest.mark.parametrize("fault", DAMAGE | OBSTACLES)
def test_only_a_sound_entry_is_loaded(fault, compiler):
    assert [compilations(compiler), compilations(compiler)] == [1, 0]
    (entry,) = cache.default_folder().iterdir()
    (DAMAGE | OBSTACLES)[fault](entry)
    assert compilations(compiler) == 1
    assert fault in OBSTACLES or compilations(compiler) == 0


def test_an_entry_that_is_whole_but_does_not_load_is_dropped(compiler):
    Child(compilations, compiler).result()
    (entry,) = cache.default_folder().iterdir()
    replace(entry, sealed(b"for another system " + entry.stem.encode()))
    assert compilations(compiler) == 1 and not entry.exists()


@pytest.mark.parametrize("place", ["a file", "a loop of links", "the home of a user who has none"])
def test_a_cache_that_cannot_be_made(place, compiler, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    (tmp_path / "a loop of links").symlink_to("a loop of links")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "GRAPHTAP_CACHE_DIR", place if os.path.lexists(place) else "~no-such-user/cache"
    )
    assert compilations(compiler) == 1
    assert not list(tmp_path.glob("**/*.so"))


def test_a_cache_that_is_read_only_is_still_read(compiler, monkeypatch):
    def refusing(call):
        def refuse(path, *args, **kwargs):
            if str(path).startswith(str(folder)):
                raise OSError(errno.EROFS, "Read-only file system")
            return call(path, *args, **kwargs)

        return refuse

    compilations(compiler)
    (folder := cache.default_folder()).chmod(0o500)
    for name in ("open", "utime", "unlink") if is_root else ():  # whom permissions do not stop
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    assert compilations(compiler) == 0
    monkeypatch.setenv("GRAPHTAP_CXXFLAGS", "-DNEW")
    assert compilations(compiler) == 1 and len(os.listdir(folder)) == 1


def writing_half(monkeypatch, then):
    class File(io.FileIO):
        def write(self, content):
            super().write(content[: len(content) // 2])
            then()

    monkeypatch.setattr(cache, "open", File, raising=False)


def test_a_cache_that_is_full(compiler, monkeypatch):
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    writing_half(monkeypatch, refuse)
    assert compilations(compiler) == 1
    assert not os.listdir(cache.default_folder())


def test_a_cache_left_by_a_killed_process(compiler, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(toolchain.tempfile, "tempdir", str(tmp_path))
        writing_half(patch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(EOFError):
            Child(compilations, compiler).result()
    (partial,) = cache.default_folder().iterdir()
    os.utime(partial, (0, 0))
    assert compilations(compiler) == 1 and not partial.exists()


def test_eight_processes_fill_one_cache_at_once(compiler):
    compiler.does('until [ $(wc -l < "$0.runs") -ge 8 ]; do sleep 0.02; done')
    for child in [Child(compilations, compiler) for _ in range(8)]:
        child.result()
    assert len(compiler.runs) == 8
    assert compilations(compiler) == 0 and len(os.listdir(cache.default_folder())) == 1


@pytest.mark.parametrize("flags", ["", "-mtune=native"])
def test_a_cache_from_another_processor(flags, compiler, monkeypatch):
    """It serves only where the compiler would make the same code."""
    monkeypatch.setenv("GRAPHTAP_CXXFLAGS", flags)
    monkeypatch.setattr(toolchain, "_salt", toolchain._salt.__wrapped__)
    compilations(compiler)
    monkeypatch.setattr(toolchain, "_processor", lambda: "another model")
    assert compilations(compiler) == bool(flags)
    is_lesser = toolchain.instruction_set() != "portable"
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert compilations(compiler) == is_lesser


def test_an_entry_that_is_removed_just_before_loading(compiler, monkeypatch):
    monkeypatch.setattr(
        cache.Cache, "find", lambda self, key: self.path and self.path / "removed meanwhile"
    )
    assert compilations(compiler) == 1


def test_the_oldest_entries_make_room(compiler, monkeypatch):
    megabyte = 1 << 20
    monkeypatch.setattr(cache, "SIZE_LIMIT", 2 * megabyte)
    folder = cache.Cache(cache.default_folder()).path
    for age, name in enumerate(["recent.so", "old.so", "not ours"], 1):
        (folder / name).write_bytes(bytes(megabyte))
        os.utime(folder / name, (1000 - age,) * 2)
    compilations(compiler)
    assert {"recent.so", "old.so", "not ours"} & set(os.listdir(folder)) == {
        "recent.so",
        "not ours",
    }
    assert compilations(compiler) == 0


@pytest.mark.parametrize("copy", ["sound", "damaged", "for other flags"])
def test_the_library_that_was_built_at_install_time(copy, compiler, tmp_path, monkeypatch):
    (kernels := tmp_path / "kernels").mkdir()
    (kernels / "answer.h").write_text("#include <cstdint>\nnamespace gt { int answer(); }")
    (kernels / "answer.cpp").write_text('#include "answer.h"\nint gt::answer() { return 1; }')
    texts = {path.name: path.read_text() + f"\n// {copy}" for path in kernels.iterdir()}
    for module in (sources, toolchain):
        monkeypatch.setattr(module, "KERNELS", kernels)
    monkeypatch.setattr(sources, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setattr(sources, "_texts", lambda: texts)
    monkeypatch.setattr(sources, "namespace", sources.namespace.__wrapped__)
    monkeypatch.delenv("GRAPHTAP_CXXFLAGS", raising=False)

    sources.prebuild([str(compiler.path)], sources.PREBUILT)
    for library in sources.PREBUILT.iterdir() if copy == "damaged" else ():
        library.write_bytes(b"for another system")
    if copy == "for other flags":
        monkeypatch.setenv("GRAPHTAP_CXXFLAGS", "-DOTHER")
    before = len(compiler.runs)
    (address,) = toolchain.load({"bad = answer();": ["answer.h"]}).values()
    assert ctypes.CFUNCTYPE(ctypes.c_int)(address)() == 1
    assert len(compiler.runs) - before == (1 if copy == "sound" else 2)
