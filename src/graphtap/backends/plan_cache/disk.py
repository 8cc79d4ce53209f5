"""Plans on disk. Whatever is wrong with the folder costs time, never correctness.

Each key has a folder, with a file for each of its plans. A file is named by the hash of its key and
content, and appears by renaming, so readers need no lock.
"""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphtap.files.user_cache import cache_folder, is_private_file, private_folder

SIZE_LIMIT = 256 << 20
MOST_PLANS = 16  # that are read for one key, the newest first
_PATIENCE = 60.0  # seconds


def default_folder() -> Path | None:
    return private_folder(cache_folder("plans"))


def is_empty() -> bool:
    root = default_folder()
    return root is None or not any(root.glob("*"))


def _file_name(key: str, content: bytes) -> str:
    return hashlib.sha256(key.encode() + content).hexdigest()[:40] + ".json"


def load(key: str) -> list[str]:
    if (root := default_folder()) is None:
        return []
    texts = []
    for status, path in _newest_first(root / key, "*.json")[:MOST_PLANS]:
        with suppress(OSError):
            if is_private_file(status) and status.st_size <= SIZE_LIMIT:
                content = path.read_bytes()
                if path.name == _file_name(key, content):
                    texts.append(content.decode())
    with suppress(OSError):
        os.utime(root / key)
    return texts


def save(key: str, text: str) -> None:
    if (root := default_folder()) is None:
        return
    content, partial = text.encode(), root / key / f"{uuid.uuid4().hex}.partial"
    with suppress(OSError):
        partial.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            partial.touch(mode=0o600)
            partial.write_bytes(content)
            partial.replace(partial.with_name(_file_name(key, content)))
        finally:
            partial.unlink(missing_ok=True)
    _trim_once(root)


@contextmanager
def compiling(key: str) -> Iterator[None]:
    """Waits while another process compiles a plan for this key, as the ranks of one job would."""
    with ExitStack() as stack:
        with suppress(OSError):
            if root := default_folder():
                (root / key).mkdir(mode=0o700, exist_ok=True)
                descriptor = os.open(root / key, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                _lock(descriptor)
        yield


def _lock(descriptor: int) -> None:
    """It gives up in time, since the other process may have been suspended."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)


def trim(root: Path) -> None:
    """Removes the keys that have gone unused longest, until the rest fit the limit."""
    total = 0
    for _, folder in _newest_first(root, "*"):
        files = _newest_first(folder, "*")
        total += sum(status.st_size for status, _ in files)
        if total > SIZE_LIMIT:
            with suppress(OSError):
                for _, path in files:
                    path.unlink()
                folder.rmdir()


_trim_once = functools.cache(trim)


def _newest_first(folder: Path, pattern: str) -> list[tuple[os.stat_result, Path]]:
    entries = []
    with suppress(OSError):
        for path in folder.glob(pattern):
            with suppress(OSError):  # another process may remove it meanwhile
                entries.append((path.lstat(), path))
    return sorted(entries, key=lambda entry: -entry[0].st_mtime)
