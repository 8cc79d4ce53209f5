"""Makes the ops of a converted MIL function again, on other inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from coremltools.converters.mil.mil import Builder


class Copier:
    """It is made in the outermost block, so that all the copies share the weights."""

    def __init__(self, function: Any) -> None:
        self._ops = [op for op in function.operations if op.op_type != "const"]
        constants = (op.outputs[0] for op in function.operations if op.op_type == "const")
        self._constants = {var: Builder.const(val=var.val, name=var.name) for var in constants}

    def copy(self, given: dict[Any, Any], results: Sequence[Any]) -> list[Any]:
        """Adds the ops that the results need to the open block, with `given` for inputs."""
        made, needed = self._constants | given, set(results)
        for op in reversed(self._ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.get_flattened_inputs())

        def operand(var: Any) -> Any:
            return [made[each] for each in var] if isinstance(var, tuple | list) else made[var]

        for op in (op for op in self._ops if not needed.isdisjoint(op.outputs)):
            operands = {name: operand(var) for name, var in op.inputs.items() if var is not None}
            copies = getattr(Builder, op.op_type)(**operands, name=op.name)
            made |= dict(zip(op.outputs, listed(copies)))
        return [made[var] for var in results]


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, Sequence) else [results]
