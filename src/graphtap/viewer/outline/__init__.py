"""A graph for a reader: a tree of groups with repeats folded, and the edges in each group."""

from graphtap.viewer.outline.flows import Flows
from graphtap.viewer.outline.items import FRAME, Edge, Item
from graphtap.viewer.outline.tree import outline, outline_of

__all__ = ["FRAME", "Edge", "Flows", "Item", "outline", "outline_of"]
