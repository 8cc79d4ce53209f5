"""Backends turn a segment of a graph into a callable. See docs/guides/backends.md."""

from graphtap.backends.checking import check
from graphtap.backends.claims import only

__all__ = ["check", "only"]
