"""Where graphtap keeps what it can do without."""

import os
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
