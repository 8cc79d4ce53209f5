"""The page's table of tensors: what each is called, which box made it, and which boxes read it."""

from collections.abc import Hashable, Iterable, Sequence

from graphtap.analysis import costs
from graphtap.graph import Node, Stats, Value
from graphtap.graph.printer import printable
from graphtap.viewer.outline import Flows, Item
from graphtap.viewer.outline.gradients import Gradient, find_gradients
from graphtap.viewer.outline.headlines import of_type
from graphtap.viewer.outline.items import Flow, maker_of, value_of
from graphtap.viewer.pool import Pool

NONE = -1


class Tensors:
    """`graphs` has the flows of each graph on the page, and `calls` the item of each call."""

    def __init__(self, graphs: Sequence[Flows], calls: dict[Node, int]) -> None:
        self._calls = calls
        self._flows = {node: flows for flows in graphs for node in flows.graph.nodes}
        self._gradients: dict[Value, Gradient] = {}
        for flows in graphs:
            self._gradients |= find_gradients(flows.graph)
        self._numbers = Pool[Flow]()
        self._makers: dict[Flow, int] = {}

    def add_results(self, item: Item, number: int) -> None:
        """A call must come before the ops inside it."""
        made = item.gives if item.look == "input" else item.node.outputs if item.node else ()
        for flow in made:
            self._makers.setdefault(flow, number)

    def read_by(self, item: Item) -> list[int]:
        reads: Iterable[Flow] = item.needs if item.look == "output" else ()
        if node := item.node:
            flows = self._flows.get(node)
            reads = flows.reads.get(node, ()) if flows else node.inputs
        return [self._numbers[flow] for flow in reads]

    def bundles(self, item: Item) -> str:
        """What its tag stands for, and what each of its edges carries, as in `7;8,9;10`.

        Those of state are the tensors that each member has been. The page parses few of these.
        """
        bundles: list[Sequence[Flow]] = [item.tagged, *(edge.flows for edge in item.edges)]
        if item.look == "state":
            bundles += (versions for state in item.states for versions in state.members.values())
        number = self._numbers.__getitem__
        return ";".join([",".join(map(str, map(number, bundle))) for bundle in bundles])

    def columns(self, pool: Pool[Hashable]) -> dict[str, list[int]]:
        """The `Tensors` of model.js. It comes last, once every tensor has been asked for."""
        numbers = self._numbers
        for flow in (*self._makers, *(gradient.of for gradient in self._gradients.values())):
            numbers[flow]
        origins = [numbers[self._flows_of(flow).makers.origin(flow)] for flow in [*numbers]]
        origins += range(len(origins), len(numbers))
        gradients = [self._gradients.get(flow) if type(flow) is Value else None for flow in numbers]
        return {
            "about": [pool[self._about(*pair)] for pair in zip(numbers, gradients)],
            "maker": [
                self._makers.get(flow) or self._calls.get(maker_of(flow), 0) for flow in numbers
            ],
            "origin": [NONE if origin == own else origin for own, origin in enumerate(origins)],
            "gradientOf": [numbers[gradient.of] if gradient else NONE for gradient in gradients],
        }

    def _flows_of(self, flow: Flow) -> Flows:
        return self._flows[maker_of(flow)]

    def _about(self, flow: Flow, gradient: Gradient | None) -> tuple[str, str, str, str]:
        """The `Tensor` of model.js."""
        value, flows = value_of(flow), self._flows_of(flow)
        if value is None:
            return "", "", "", ""
        name, role = flows.name_of(flow), ""
        if gradient and not name:
            role = "term" if gradient.is_term else "gradient"
        elif costs.is_weight(flows.graph, value):
            role = "parameter"
        elif value.first in flows.held or not flows.is_drawn(value):
            role = "held"
        # A write has no statistics of its own, and those of its tensor are from before it.
        stats = show_stats(value.stats) if value.stats and value is flow else ""
        return printable(name), of_type(value), role, stats


def show_stats(stats: Stats) -> str:
    parts = (
        []
        if stats.min is None
        else [f"{stats.min:.3g} to {stats.max:.3g}, mean {stats.mean:.3g} ± {stats.std:.3g}"]
    )
    counts = zip(stats[4:], ("NaN", "+inf", "-inf"))
    return ", ".join(parts + [f"{count:,} {kind}" for count, kind in counts if count]) or "empty"
