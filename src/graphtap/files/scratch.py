"""The hidden folders in which files are written before they get their names."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_PREFIX = ".graphtap-"


class Scratch(NamedTuple):
    new: Path  # an empty folder
    old: Path  # an unused name, for a package that is replaced


@contextmanager
def scratch_in(folder: Path) -> Iterator[Scratch]:
    """It is locked while in use, so that the next save can tell one that a killed process left."""
    _remove_abandoned(folder)
    with (
        tempfile.TemporaryDirectory(dir=folder, prefix=_PREFIX) as name,
        _opened(name) as descriptor,
    ):
        with suppress(OSError):  # where there are no locks, nothing is ever taken for abandoned
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        scratch = Scratch(Path(name, "new"), Path(name, "old"))
        scratch.new.mkdir()
        yield scratch


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError), _opened(path) as descriptor:
            if set(os.listdir(descriptor)) - {"old"} == {"new"}:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)


@contextmanager
def _opened(folder: str | Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
