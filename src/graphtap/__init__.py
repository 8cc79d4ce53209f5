"""Capture the graph of any PyTorch program by running it."""

from graphtap import _interpreter  # noqa: F401  (first, since it says why the extension would not load)

# isort: split
from graphtap import backends, frames
from graphtap.analysis.diff import diff
from graphtap.analysis.extract import extract
from graphtap.analysis.patch import patch
from graphtap.api import Graph, capture, load, profile, record
from graphtap.errors import (
    CheckFailedError,
    ExportError,
    GraphtapError,
    GraphtapWarning,
    NotReplayableError,
)
from graphtap.export.hooks import register_export
from graphtap.monitor.declared import eager, pure
from graphtap.replay import compile, explain

__version__ = "0.1.0"
__all__ = [
    "CheckFailedError",
    "ExportError",
    "Graph",
    "GraphtapError",
    "GraphtapWarning",
    "NotReplayableError",
    "backends",
    "capture",
    "compile",
    "diff",
    "eager",
    "explain",
    "extract",
    "frames",
    "load",
    "patch",
    "profile",
    "pure",
    "record",
    "register_export",
]
