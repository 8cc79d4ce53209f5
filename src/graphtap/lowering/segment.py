"""A stretch of a graph that a backend can take in one piece."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphtap.graph import Mode, Node, Value
from graphtap.graph.interpreter import successful_calls


@dataclass(eq=False)
class Segment:
    """Calls in order.

    It is run on an object for each of `inputs`, and gives a tuple of one for each of `outputs`.
    """

    nodes: list[Node]
    inputs: list[Value]  # tensors, numbers and generators that come from outside it
    outputs: list[Value]
    mode: Mode  # in force whenever it is run
    literals: Mapping[Value, Any]  # the tensors of the constant nodes inside calls
    # The position of the output whose backward a plan has to bring: see joint.py.
    differentiated: int | None = None

    @staticmethod
    def of(
        nodes: Sequence[Node],
        needed: Container[Value],
        mode: Mode,
        literals: Mapping[Value, object],
    ) -> Segment:
        """The segment of these nodes, whose outputs are those of their values that are `needed`
        afterwards.
        """
        made: dict[Value, None] = {}
        inputs: dict[Value, None] = {}
        for node in nodes:
            for call in (node, *node.walk()):
                made.update(dict.fromkeys(call.outputs))
                inputs.update(dict.fromkeys(value for value in call.inputs if value not in made))
        outputs = [value for value in made if value in needed]
        return Segment(list(nodes), list(inputs), outputs, mode, literals)

    @property
    def calls(self) -> list[Node]:
        return list(successful_calls(self.nodes))
