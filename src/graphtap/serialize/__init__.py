"""The saved form of a graph.

docs/reference/format.md is its specification. What a version says never changes.
"""

from pathlib import Path

from graphtap.graph.printer import printable

FORMAT = "graphtap"
VERSION = 2
MAX_BYTES = 1 << 30
MAX_DEPTH = 100  # of a literal, and of nodes within nodes
AGAIN = "Save the graph again."


class MalformedError(Exception):
    """What is wrong with a part of a file. The reader adds where."""


def brief(message: object) -> str:
    """For a message that may quote the file, and so hold anything."""
    text = printable(str(message)[:1000])
    return text if len(text) <= 400 else f"{text[:400]}..."


def weights_beside(path: Path) -> Path:
    """Not plain `model.safetensors`, which may well be the user's checkpoint."""
    return path.with_suffix(".weights.safetensors")
