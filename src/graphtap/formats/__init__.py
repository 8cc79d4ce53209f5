"""Graphs to and from the outside."""

import importlib
import os
from pathlib import Path
from typing import Any

from graphtap import torch_details
from graphtap.errors import GraphtapError
from graphtap.formats.files import staged
from graphtap.graph import Graph

# For each suffix, the module of this package whose `write(graph, path, **options)` makes it.
# That gets a path in a scratch folder, and what it returns is what `save` returns.
_WRITERS = {
    ".html": "pictures.page",
    ".svg": "pictures.drawing",
    ".png": "pictures.drawing",
    ".dot": "pictures.drawing",
    ".json": "json.writer",
    ".onnx": "export.onnx",
    ".pt2": "export.pt2",
    ".mlpackage": "export.coreml",
}


def suffixes(*packages: str) -> tuple[str, ...]:
    """Those that the modules of these packages write."""
    return tuple(suffix for suffix, writer in _WRITERS.items() if writer.startswith(packages))


def save(graph: Graph, path: str | os.PathLike[str], **options: Any) -> Any:
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        cause = f"graphtap cannot write {path.suffix or 'a name with no suffix'}"
        raise GraphtapError(cause, place=path, remedy=f"End the name in one of {', '.join(_WRITERS)}.")
    if suffix in suffixes("export"):
        torch_details.EXPORT.require()
    writer = importlib.import_module(f"{__name__}.{_WRITERS[suffix]}")
    with staged(path) as scratch:
        return writer.write(graph, scratch, **options)
