"""Writes a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphtap.errors import GraphtapError


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path of the same name in a scratch folder. If the block ends well, all in that folder moves beside `path`."""
    if not path.parent.is_dir():
        raise GraphtapError(f"there is no folder {path.parent}", place=path, remedy="Create it first.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".graphtap-") as scratch:
        fresh, old = Path(scratch, "new"), Path(scratch, "old")
        fresh.mkdir()
        yield fresh / path.name
        for part in sorted(fresh.iterdir(), key=lambda part: part.name == path.name):  # the file itself goes last
            target = path.with_name(part.name)
            if target.is_dir() and not part.is_dir():
                raise GraphtapError("this is a folder", place=target, remedy="Choose another name.")
            if target.is_dir():  # a package, which no rename can replace
                os.replace(target, old)
            os.replace(part, target)
