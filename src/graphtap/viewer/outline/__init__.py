"""A graph for a reader: a tree of groups with repeats folded, and the edges in each group."""

from graphtap.viewer.outline.items import FRAME, Edge, Item
from graphtap.viewer.outline.tree import outline

__all__ = ["FRAME", "Edge", "Item", "outline"]
