"""Picks the writer for a file's suffix. Each is imported only when it is used."""

import importlib
import os
from pathlib import Path
from typing import NamedTuple

from graphtap.errors import GraphtapError
from graphtap.files.atomic import staged
from graphtap.graph import Graph


class _Writer(NamedTuple):
    """`write(graph, path, **options)` gets a path in a scratch folder, and what it returns is what
    `save` returns.
    """

    module: str  # of graphtap, with that function
    options: tuple[str, ...]


_VERIFYING = ("check_inputs", "tolerance", "progress")
_NAMING = ("input_names", "output_names")
_WRITERS = {
    ".html": _Writer("viewer.page", ("depth", "profile", "diff")),
    **dict.fromkeys([".svg", ".png", ".dot"], _Writer("viewer.drawing", ("depth",))),
    ".json": _Writer("serialize.writer", ("weights",)),
    ".onnx": _Writer("export.onnx.writer", ("opset_version", *_NAMING, *_VERIFYING)),
    ".pt2": _Writer("export.pt2", _VERIFYING),
    ".mlpackage": _Writer("export.coreml.writer", ("precision", "state", *_NAMING, *_VERIFYING)),
    ".bundle": _Writer("export.bundle.writer", ("name", *_NAMING, *_VERIFYING)),
}


def suffixes(*packages: str) -> tuple[str, ...]:
    """Those that the modules of these packages write."""
    return tuple(
        suffix for suffix, writer in _WRITERS.items() if writer.module.startswith(packages)
    )


def save(graph: Graph, path: str | os.PathLike[str], **options: object) -> object:
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        cause = f"graphtap cannot write {path.suffix or 'a name with no suffix'}"
        raise GraphtapError(
            cause, place=path, remedy=f"End the name in one of {', '.join(_WRITERS)}."
        )
    writer = _WRITERS[suffix]
    if strangers := [name for name in options if name not in writer.options]:
        raise TypeError(
            f"{suffix} has no option {strangers[0]!r}. It takes {', '.join(writer.options)}."
        )
    module = importlib.import_module(f"graphtap.{writer.module}")
    with staged(path) as scratch:
        return module.write(graph, scratch, **options)
