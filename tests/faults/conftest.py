import shutil

import pytest

from graphtap.backends.cpu import toolchain


class Compiler:
    """A script that stands for the compiler and counts its runs."""

    def __init__(self, path):
        self.path, self._real = path, shutil.which(toolchain.compiler()[0])
        self.does()

    def does(self, first=""):
        self.path.with_suffix(".first").write_text(first)
        if not self.path.exists():
            self.path.write_text(
                f'#!/bin/sh\necho $$ >> "$0.runs"\n. "$0.first"\nexec {self._real} "$@"\n'
            )
            self.path.chmod(0o700)

    @property
    def runs(self):
        """The id of each process."""
        log = self.path.with_suffix(".runs")
        return list(map(int, log.read_text().split())) if log.exists() else []


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """With an empty cache, and no kernel in memory."""
    monkeypatch.setattr(toolchain, "_addresses", {})
    script = Compiler(tmp_path / "compiler")
    monkeypatch.setenv("CXX", str(script.path))
    monkeypatch.setenv("GRAPHTAP_CACHE_DIR", str(tmp_path / "cache"))
    return script
