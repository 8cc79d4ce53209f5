"""A graph as a torch.fx.GraphModule."""

from torch import fx

from graphtap.errors import GraphtapError
from graphtap.fx.aten import add_lowered
from graphtap.fx.layers import by_layer
from graphtap.fx.writer import FxWriter
from graphtap.graph import Graph, Value, evaluator, trees
from graphtap.graph.interpreter import successful_calls

LEVELS = ("call", "module", "aten")


def to_fx(graph: Graph, level: str) -> fx.GraphModule:
    if level not in LEVELS:
        raise GraphtapError(
            f"there is no level {level!r}", remedy=f"Use one of {', '.join(map(repr, LEVELS))}."
        )
    if graph.has_regions and level != "call":
        cause = f"a graph with a cond or a loop has no level {level!r}"
        raise GraphtapError(
            cause, remedy="Use level='call', or to_exported_program() for ATen ops."
        )
    evaluator.require_runnable(graph)
    evaluator.warn_of_escapes(graph)
    needed = trees.leaves(graph.output, Value)
    builder = FxWriter(graph.mode, graph.tensors)
    builder.take(graph.inputs)
    if level == "aten":
        add_lowered(builder, graph, needed)
    else:
        builder.add(
            by_layer(graph.nodes, needed)
            if level == "module"
            else list(successful_calls(graph.nodes))
        )
    return builder.finish(graph.output, graph.name)
