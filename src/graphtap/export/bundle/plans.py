"""Writes a plan as a C++ function, which does what the executor would do with its instructions."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from graphtap.compiler.plan import (
    Builtin,
    Instruction,
    KernelAddress,
    Plan,
    Table,
    table_and_index,
)
from graphtap.export.bundle import cpp

_ARITHMETIC = {"add": "add", "mul": "multiply", "div": "floor_divide", "max": "std::max"}


class PlanWriter:
    """The function takes the inputs that are not frozen, and then a variable for each output."""

    def __init__(
        self,
        plan: Plan,
        parameters: Mapping[int, str],
        weight_at: Callable[[int], int],
        kernel_number: Callable[[str], int],
        failures: Sequence[str],
    ) -> None:
        """`parameters` has their C++ types, by the inputs' positions. `weight_at` gives the offset
        in the weights of a frozen input or a constant, from its operand. `failures` has a message
        for each kernel that is run.
        """
        self._plan, self._parameters = plan, parameters
        self._weight_at, self._kernel_number = weight_at, kernel_number
        self._failures = iter(failures)
        # For each temporary: a C++ expression, or a list of them.
        self._objects: dict[int, Any] = {}
        self._outputs = 0

    def function(self, name: str) -> list[str]:
        words = self._plan.words
        values = [cpp.integer(word) if isinstance(word, int) else "0" for word in words]
        body = ["int64_t w[] = {", *cpp.indented(_listed(values)), "};"]
        body += [
            f"w[{index}] = call.kernel({self._kernel_number(word.key)});"
            for index, word in enumerate(words)
            if isinstance(word, KernelAddress)
        ]
        for are_kernels, run in groupby(self._plan.instructions, lambda x: x.op == "kernel"):
            if are_kernels:
                body += self._kernels(list(run))
            else:
                body += [line for instruction in run for line in self._lines(instruction)]
        parameters = ["Call& call", *(f"{kind} x{i}" for i, kind in self._parameters.items())]
        parameters += [f"Tensor& y{i}" for i in range(self._outputs)]
        return [f"void {name}({', '.join(parameters)}) {{", *cpp.indented(body), "}"]

    def _kernels(self, kernels: Sequence[Instruction]) -> list[str]:
        launches = []
        for kernel in kernels:
            launches += [f"// {kernel.label}", f"{{{cpp.string(next(self._failures))}, {{"]
            launches += [*cpp.indented(_listed(map(str, kernel.operands))), "}},"]
        lines = ["static const Launch launches[] = {", *cpp.indented(launches), "};"]
        return ["{", *cpp.indented([*lines, f"call.run(launches, {len(kernels)}, w);"]), "}"]

    def _lines(self, instruction: Instruction) -> list[str]:
        op, operands = instruction.op, instruction.operands
        if op in ("fold", "free"):
            return []
        if op == "return":
            self._outputs = len(operands)
            return [f"y{i} = {self._object(x)};" for i, x in enumerate(operands)]
        result, *sources = operands
        if op == "box":
            self._objects[result] = f"w[{sources[0]}]"
        elif op in ("tuple", "list"):
            self._objects[result] = list(map(self._object, sources))
        elif op == "call":
            function, _, shape, _, dtype = map(self._object, sources)
            assert function in (Builtin.ALLOCATE, Builtin.ALLOCATE_LARGE), instruction.label
            variable = self._objects[result] = f"t{table_and_index(result)[1]}"
            sizes = ", ".join(map(str, shape))
            return [f"const Tensor {variable}(Shape{{{sizes}}}, {dtype.itemsize});"]
        else:
            return [f"w[{result}] = {self._word(op, sources)};"]
        return []

    def _word(self, op: str, sources: Sequence[int]) -> str:
        if op in _ARITHMETIC:
            return f"{_ARITHMETIC[op]}(w[{sources[0]}], w[{sources[1]}])"
        if op == "arena":
            return f"call.arena(w[{sources[0]}])"
        table, index = table_and_index(sources[0])
        if table is Table.CONSTANT or (table is Table.INPUT and index not in self._parameters):
            assert op == "pointer"
            return f"call.weights({self._weight_at(sources[0])})"
        spelling = {"pointer": "{}.address()", "size": "{}.size({})", "int": "{}"}
        spelling["float"] = "bits_of({})"
        return spelling[op].format(self._object(sources[0]), *sources[1:])

    def _object(self, operand: int) -> Any:
        table, index = table_and_index(operand)
        if table is Table.INPUT:
            return f"x{index}"
        return self._plan.statics[index] if table is Table.STATIC else self._objects[operand]


def _listed(items: Iterable[str]) -> list[str]:
    return textwrap.wrap(", ".join(items), 90)
