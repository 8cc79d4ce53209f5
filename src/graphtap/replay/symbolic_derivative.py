"""The backward of a stage whose sizes or numbers vary. It comes with the forward's plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphtap.lowering import Segment
from graphtap.lowering.saved import CompiledBackward
from graphtap.replay.differentiable import Forward, result_position
from graphtap.replay.journal import overwrite
from graphtap.runtime.exclusion import exclusively


def run_forward(
    segment: Segment, plan: Callable[..., Any], inputs: Sequence[Any]
) -> Forward | None:
    if (results := plan(*inputs)) is None:
        return None
    backward: CompiledBackward = results[-1]
    count = len(segment.outputs)
    end = count + len(backward.saved.names)
    derivative = SymbolicDerivative(segment, backward, results[end:-1])
    return Forward(list(results[:count]), list(results[count:end]), derivative)


@dataclass(slots=True)
class SymbolicDerivative:
    segment: Segment
    backward: CompiledBackward
    numbers: Sequence[object]

    @property
    def reached(self) -> Sequence[int]:
        return self.backward.saved.reached

    @property
    def exposed(self) -> Sequence[int]:
        return self.backward.saved.exposed

    def gradients(self, saved: Sequence[Tensor], tangent: Tensor) -> Sequence[Tensor]:
        return self.backward.run(*saved, *self.numbers, tangent)

    def with_saved_values(
        self, inputs: list[Any], saved: Sequence[Tensor], changed: list[int]
    ) -> Tensor:
        from graphtap.lowering.joint import lower_joint  # it imports sympy and Dynamo

        with exclusively():
            joint = lower_joint(self.segment, inputs)
        if len(joint.saved.names) != len(saved):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation"
            )
        restoring = _Restoring(joint.forward.module, dict(zip(joint.saved.names, saved)))
        with torch._C._DisableAutocast():
            results = joint.forward.link(restoring.run)(*inputs)
        count = len(self.segment.outputs)
        torch.autograd.graph.increment_version([results[count + i] for i in changed])
        result: Tensor = results[result_position(self.segment)]
        return result


class _Restoring(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, saved: dict[str, Tensor]) -> None:
        super().__init__(module)
        self._saved = saved

    def run_node(self, node: fx.Node) -> object:
        result = super().run_node(node)
        if node.op != "placeholder" and node.name in self._saved:
            overwrite(result.data, self._saved[node.name].data)
        return result
