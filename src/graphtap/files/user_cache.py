"""Where graphtap keeps what it can do without."""

import contextlib
import os
import stat
import sys
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """A folder in the cache, which may not exist yet. None for a user who has no home."""
    caches = os.environ.get("XDG_CACHE_HOME") or (
        "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    )
    folder = os.path.expanduser(
        os.environ.get("GRAPHTAP_CACHE_DIR") or os.path.join(caches, "graphtap")
    )
    return None if folder.startswith("~") else Path(folder, name)


def private_folder(folder: Path | None) -> Path | None:
    """Makes it if need be. None if another user could put code there for us to run."""
    if folder is None:
        return None
    with contextlib.suppress(OSError):
        path = Path(os.path.realpath(folder))
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
        parents = (parent.stat() for parent in path.parents)
        if _is_private(path.stat()) and all(map(_is_safe_parent, parents)):
            return path
    return None


def is_private_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and _is_private(status)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_safe_parent(status: os.stat_result) -> bool:
    """In a sticky folder such as /tmp, others cannot replace what is ours."""
    others = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid != os.getegid() else 0)
    return status.st_uid in (0, os.geteuid()) and bool(
        status.st_mode & stat.S_ISVTX or not status.st_mode & others
    )
