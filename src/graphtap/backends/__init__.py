"""Backends turn a segment of a graph into a callable. See docs/backends.md."""

from graphtap.backends.checking import check
from graphtap.backends.claims import only
from graphtap.backends.segments import compile_segment as compile_segment
from graphtap.backends.segments import resolve as resolve

__all__ = ["check", "only"]
