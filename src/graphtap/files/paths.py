"""Paths of source files as saved files hold them: without the user's name or folders."""

import hashlib
import json
import linecache
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from graphtap.files.user_cache import cache_folder
from graphtap.graph import Source

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_PROJECT_MARKERS = (".git", "pyproject.toml")


def portable_path(file: str) -> str:
    """The path from where the file's package is installed, or else from the root of its project."""
    if not os.path.isabs(file) and not os.path.isfile(file):  # such as <stdin>
        return file
    path = Path(os.path.abspath(file))
    return path.relative_to(_root(path)).as_posix()


def without_folders(text: str) -> str:
    """A repr, such as a module's, with each quoted path of this machine made portable."""

    def shortened(path: re.Match[str]) -> str:
        return portable_path(path[0]) if os.path.isdir(path["top"]) else path[0]

    return re.sub(r"""(?<=['"])(?P<top>/[^/'"]+)/[^/'"][^'"]*""", shortened, text)


def _root(path: Path) -> Path:
    home = Path(os.path.expanduser("~"))
    folders = [folder for folder in path.parents[:-1] if not home.is_relative_to(folder)]
    installed = [folder for folder in folders if folder.name in _PACKAGE_FOLDERS]
    projects = [
        folder
        for folder in folders
        if any(os.path.exists(folder / name) for name in _PROJECT_MARKERS)
    ]
    working = [folder for folder in folders if folder in _working_folder()]
    outside_packages = [
        folder for folder in path.parents if not os.path.exists(folder / "__init__.py")
    ]
    return [*installed, *projects, *working, *outside_packages, path.parent][0]


def _working_folder() -> list[Path]:
    """Empty if it has been deleted."""
    with suppress(OSError):
        return [Path.cwd()]
    return []


def make_portable(sources: Sequence[Source]) -> list[Source]:
    """For a graph file. The real paths go to the user's cache, where `find_again` looks first."""
    names: dict[str, str] = {}
    for file in dict.fromkeys(source.file for source in sources):
        names[file] = _unused(portable_path(file), names.values())
    portable = [source._replace(file=names[source.file]) for source in sources]
    real = {name: os.path.abspath(file) for file, name in names.items() if _exists(file)}
    if real and (note := _note_of(portable)):
        with suppress(OSError):
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.write_text(json.dumps(real))
    return portable


def _unused(name: str, taken: Iterable[str]) -> str:
    """Two projects may each have a model.py."""
    namesakes = sum(other == name or other.endswith(f"/{name}") for other in taken)
    return f"{namesakes + 1}/{name}" if name in taken else name


def find_again(sources: Sequence[Source], graph_file: Path) -> list[Source]:
    """With the paths that the files have on this machine. One that is not found stays as it is."""
    remembered = _remembered(sources)
    nearby = [
        folder
        for start in (graph_file.resolve().parent, *_working_folder())
        for folder in (start, *start.parents)
    ]
    folders = [*nearby, *(Path(entry).absolute() for entry in sys.path if entry)]

    def found(name: str) -> str:
        candidates = [remembered.get(name, ""), *(os.path.join(folder, name) for folder in folders)]
        return next(filter(_exists, candidates), name)

    files = {name: found(name) for name in {source.file for source in sources}}
    return [source._replace(file=files[source.file]) for source in sources]


def _exists(file: str) -> bool:
    """A notebook's cells have paths, but are only in memory."""
    return os.path.isfile(file) or (os.path.isabs(file) and file in linecache.cache)


def _note_of(portable: Sequence[Source]) -> Path | None:
    folder = cache_folder("sources")
    return folder and folder / hashlib.sha256(repr(list(portable)).encode()).hexdigest()[:32]


def _remembered(portable: Sequence[Source]) -> dict[str, str]:
    with suppress(OSError, ValueError):
        if note := _note_of(portable):
            return dict(json.loads(note.read_text()))
    return {}
