"""Capture the graph of any PyTorch program by running it."""

from graphtap import backends, frames
from graphtap.analysis.extract import extract
from graphtap.api import Graph, capture, load, record
from graphtap.errors import GraphtapError, GraphtapWarning
from graphtap.formats.export import register_export

__all__ = [
    "Graph",
    "GraphtapError",
    "GraphtapWarning",
    "backends",
    "capture",
    "extract",
    "frames",
    "load",
    "record",
    "register_export",
]
