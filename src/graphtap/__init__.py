"""Capture the graph of any PyTorch program by running it."""

from graphtap import backends, frames
from graphtap.analysis.diff import diff
from graphtap.analysis.extract import extract
from graphtap.api import Graph, capture, load, profile, record
from graphtap.errors import GraphtapError, GraphtapWarning, NotReplayableError
from graphtap.formats.export import register_export
from graphtap.monitor.declared import eager, pure
from graphtap.replay import compile, explain

__all__ = [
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
