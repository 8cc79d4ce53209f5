"""Capture the graph of any PyTorch program by running it."""

from graphtap import backends, frames
from graphtap.api import Graph, capture, record
from graphtap.errors import GraphtapError, GraphtapWarning

__all__ = ["Graph", "GraphtapError", "GraphtapWarning", "backends", "capture", "frames", "record"]
