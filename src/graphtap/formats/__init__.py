"""Graphs to and from the outside."""

import importlib
import os
from pathlib import Path
from typing import Any

from graphtap.errors import GraphtapError
from graphtap.formats.files import staged
from graphtap.graph import Graph

# For each suffix, `module:function` in this package. It is called as function(graph, path, **options),
# where `path` is in a scratch folder, and what it returns is what `save` returns.
_WRITERS: dict[str, str] = {
    # Structure
    ".json": "json.writer:write",
    # Pictures
    ".html": "pictures.page:write",
    ".svg": "pictures.drawing:write",
    ".png": "pictures.drawing:write",
    ".dot": "pictures.drawing:write",
    # Runtimes
    ".pt2": "export.pt2:save",
    ".onnx": "export.onnx:save",
    ".mlpackage": "export.coreml:save",
}


def save(graph: Graph, path: str | os.PathLike[str], **options: Any) -> Any:
    path = Path(path).expanduser()
    writer = _WRITERS.get(path.suffix.lower())
    if writer is None:
        cause = f"graphtap cannot write {path.suffix or 'a name with no suffix'}"
        raise GraphtapError(cause, place=path, remedy=f"End the name in one of {', '.join(_WRITERS)}.")
    module, _, function = writer.partition(":")
    write = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    with staged(path) as scratch:
        return write(graph, scratch, **options)
