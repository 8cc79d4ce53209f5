"""Puts the blocks of a graph with regions through `torch.export`, side by side."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import traceback

from graphtap.export import naming
from graphtap.export.blocks import Block, Copy, blocks_of, by_block, packed, unpacked
from graphtap.export.format import Format
from graphtap.export.interface import Interface
from graphtap.export.planning import Planner
from graphtap.export.tracing import Tracer, tie_dimensions
from graphtap.graph import Value


class BlockTracer(Tracer):
    def __init__(self, interface: Interface, format: Format) -> None:
        super().__init__(interface, format)
        self._body = interface.body = Planner(interface, format).plan()
        self.remaker.allows_empty = True
        self._fixed = interface.fixed_values()
        _, *later = blocks_of(self._body)
        self._wires = [each.example for block in later for each in block.inputs]
        wires = {f"wire{i}": value for i, value in enumerate(self._wires)}
        self._inputs = interface.inputs | interface.carried | wires

    def export(self) -> ExportedProgram:
        inputs = self._inputs.values()
        return self._export({(v, dim) for v in inputs for dim, name in enumerate(v.dims) if name})

    def _examples(self) -> list[Tensor]:
        wires = [torch.zeros(v.shape, dtype=v.dtype, device=v.device) for v in self._wires]
        given = [*self.interface.examples(), *self.interface.carried_state(), *wires]
        return list(map(self.format.example, given))

    def _forward(self, inputs: Sequence[Tensor], weights: dict[Value, Tensor]) -> object:
        weights = {v: t for v, t in weights.items() if v not in self.interface.written}
        outputs = []
        for i, (block, tensors) in enumerate(by_block(self._body, inputs, "inputs").items()):
            self.remaker.env = self._fixed | weights
            with traceback.preserve_node_meta(), traceback.annotate({naming.BLOCK: i}):
                outputs += self._block(block, tensors, is_first=i == 0)
        return tuple(outputs)

    def _block(self, block: Block, tensors: list[Tensor], is_first: bool) -> list[Tensor]:
        remaker, env = self.remaker, self.remaker.env
        given = {
            each.example: self.format.entering(tensor, each.example)
            for each, tensor in zip(block.inputs, tensors)
        }
        sizes = tie_dimensions(given)
        remaker.open_sizes = sizes if is_first else {}
        for (value, wire, _), tensor in zip(block.inputs, given.values()):
            env[value] = unpacked(tensor.clone() if value in block.written else tensor, wire.type)

        def look_up(source: object) -> object:
            return env[source] if type(source) is Value else source

        for step in block.steps:
            if isinstance(step, Copy):
                env[step.value] = look_up(step.source)
            else:
                remaker.run([step])
        results = [packed(look_up(source), wire.type) for source, wire in block.outputs]
        return list(map(self.format.leaving, results))
