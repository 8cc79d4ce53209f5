"""The IR, with its printer, verifier and evaluator. It knows no file format."""

from graphtap.graph.ir import Graph, Node, Region, Scope, Source, Stats, Value, Varies, outward
from graphtap.graph.modes import Mode

__all__ = [
    "Graph",
    "Mode",
    "Node",
    "Region",
    "Scope",
    "Source",
    "Stats",
    "Value",
    "Varies",
    "outward",
]
