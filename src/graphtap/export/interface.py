"""What an exported file takes, holds and gives."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from graphtap.errors import ExportError
from graphtap.export.blocks import Body
from graphtap.graph import Graph, Node, Value
from graphtap.graph.ir import all_nodes
from graphtap.graph.restoring import written_memory
from graphtap.graph.trees import named_leaves


class Interface:
    """A graph's tensors by their names in the file."""

    def __init__(self, graph: Graph) -> None:
        if not graph.complete or graph.output is None:
            remedy = (
                "Export what graphtap.capture(program, args) gives for a "
                "program that returns tensors."
            )
            raise ExportError("the graph has no result", remedy=remedy)
        self.graph = graph
        self.is_told_of_export = False  # whether `is_exporting()` was true when it was recorded
        self.unexplored: dict[Node, str] = {}  # for a check, why its other arm is not in the graph
        self.refused_arms: list[Exception] = []  # why tracing put checks in place of some
        # From exploring: inputs that take other arms, and how to read and write what arms change.
        self.other_cases: list[list[Tensor]] = []
        self.python_state: list[tuple[Callable[[], object], Callable[[Any], object]]] = []
        self.body: Body | None = None  # the blocks of a graph with regions, once it is traced
        self.inputs = {value.name: value for value in graph.inputs if value.is_tensor}
        state = [node.outputs[0] for node in graph.nodes if node.kind in ("parameter", "constant")]
        self.state = [value for value in state if value.is_tensor]
        for value in (*self.inputs.values(), *self.state):
            if value not in graph.tensors:
                remedy = "A saved graph can be exported only if it was saved with weights=True."
                raise ExportError(f"there is no tensor for {value.name}", remedy=remedy)
        self.keys: dict[Value, str] = {}  # in the file's state dict, once it is traced
        self.paths = dict(named_leaves(graph.output, Value))
        self.results = {self._result_name(path): path for path in self.paths}
        roots = written_memory(graph)
        self.written = [
            value for value in (*self.inputs.values(), *self.state) if value.root in roots
        ]
        # A file that can change nothing takes this state after its inputs, and gives it back
        # changed.
        self.carried = {value.name: value for value in self.written if value.node.kind != "input"}
        self.outputs = {name: self.paths[path] for name, path in self.results.items()}
        self.outputs |= {f"updated.{value.name}": value for value in self.written}
        if not self.outputs:
            raise ExportError(
                "the program returns no tensor and changes none",
                remedy="Have it return its results.",
            )

    def _result_name(self, path: str) -> str:
        is_free = path[:1].isalpha() and path not in self.inputs
        return path if is_free else f"output.{path}".rstrip(".")

    def examples(self) -> list[Tensor]:
        return [self.graph.tensors[value].detach().clone() for value in self.inputs.values()]

    def carried_state(self) -> list[Tensor]:
        return [self.graph.tensors[value].detach().clone() for value in self.carried.values()]

    def literals(self) -> dict[Value, Tensor]:
        """The tensors that calls made of Python's data."""
        ops = (op for node in all_nodes(self.graph.nodes) for op in node.walk())
        return {op.result: self.graph.tensors[op.result] for op in ops if op.kind == "constant"}

    def fixed_values(self) -> dict[Value, Any]:
        """All that the graph starts with, and that is the same on every run."""
        given = [node.result for node in self.graph.nodes[:-1] if node.target is None]
        numbers = {value: value.sample for value in given if not value.is_tensor}
        weights = {v: self.graph.tensors[v].detach() for v in self.state if v not in self.written}
        return numbers | weights | self.literals()

    def as_returned(self, results: Iterable[object]) -> object:
        """The results as a .pt2 file returns them: one, a tuple, or a dict by their names."""
        output, named = self.graph.output, dict(zip(self.results, results))
        if type(output) is Value:
            return next(iter(named.values()))
        is_flat = type(output) in (tuple, list) and all(type(item) is Value for item in output)
        return tuple(named.values()) if is_flat else named

    def fresh_state(self) -> dict[Value, Tensor]:
        """The weights, with copies of those that the program changes."""
        tensors = {value: self.graph.tensors[value].detach() for value in self.state}
        return {
            value: tensor.clone() if value in self.written else tensor
            for value, tensor in tensors.items()
        }


def identifiers(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """Distinct Python names, as near to these as may be."""
    taken, chosen = set(reserved), []
    for name in names:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII)
        name = f"_{name}" if not name or name[0].isdigit() else name
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.add(name)
        chosen.append(name)
    return chosen


def as_tensor(result: Any) -> Tensor:
    """A number among a program's results leaves as a tensor."""
    if isinstance(result, Tensor):
        return result
    is_float = isinstance(result, float | torch.SymFloat)
    return torch.scalar_tensor(result, dtype=torch.float32 if is_float else torch.int64)
