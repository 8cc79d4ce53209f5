"""Capture the graph of any PyTorch program by running it."""

from graphtap import _interpreter, torch_details  # noqa: F401
from graphtap.errors import CheckFailedError, ExportError, GraphtapError, GraphtapWarning, NotReplayableError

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
    "profile",
    "pure",
    "record",
    "register_export",
]

if torch_details.CORE.holds():
    from graphtap import backends, frames
    from graphtap.analysis.diff import diff
    from graphtap.analysis.extract import extract
    from graphtap.api import Graph, capture, load, profile, record
    from graphtap.formats.export.hooks import register_export
    from graphtap.monitor.declared import eager, pure
    from graphtap.replay import compile, explain
else:
    from graphtap import plain

    globals().update({name: plain.API.get(name, plain.refuse) for name in __all__ if name not in globals()})
