"""Compiles the parts of a program, and collects their functions, kernels and weights."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, fx

from graphtap.backends.cpu.standalone import STANDALONE, GuardedLaunch
from graphtap.compiler.frontend.translate import NoKernelError
from graphtap.compiler.link import constants_of
from graphtap.compiler.pipeline import compile_plan
from graphtap.compiler.plan import Table, table_and_index
from graphtap.compiler.target import KernelSource
from graphtap.export import naming
from graphtap.export.bundle.parts import Extracted, Part
from graphtap.export.bundle.plans import PlanWriter
from graphtap.export.bundle.weights import Weights

_NUMBER_TYPES = {torch.SymInt: "int64_t", torch.SymFloat: "double", torch.SymBool: "bool"}


class Compiled:
    def __init__(self, frozen: Mapping[fx.Node, tuple[str, Tensor]]) -> None:
        """`frozen` has the name and the value of each weight."""
        self.frozen = frozen
        self.functions: list[list[str]] = []
        self.kernels: list[KernelSource] = []
        self.weights = Weights()
        self._kernel_numbers: dict[str, int] = {}

    def add(self, part: Part, extracted: Extracted) -> str:
        """The name of its function."""
        given = list(extracted.module.graph.find_nodes(op="placeholder"))
        weights = {
            i: self.frozen[op] for i, op in enumerate(extracted.tensors) if op in self.frozen
        }
        ops = {op.name: op for op in part.ops}
        try:
            plan, tasks = compile_plan(extracted.module, STANDALONE, weights.keys())
        except NoKernelError as error:
            raise NoKernelError(ops.get(error.node.name, error.node)) from None
        inputs = [weights[i][1].contiguous() if i in weights else None for i in range(len(given))]
        constants = constants_of(plan, STANDALONE, inputs)

        def weight_at(operand: int) -> int:
            table, index = table_and_index(operand)
            if table is Table.CONSTANT:
                return self.weights.add("constant", constants[index])
            return self.weights.add(weights[index][0], weights[index][1].contiguous())

        def kernel_number(key: str) -> int:
            if key not in self._kernel_numbers:
                self._kernel_numbers[key] = len(self.kernels)
                self.kernels.append(plan.kernels[key])
            return self._kernel_numbers[key]

        parameters = {
            i: _NUMBER_TYPES.get(type(op.meta["val"]), "const Tensor&")
            for i, op in enumerate(given)
            if i not in weights
        }
        failures = [_message(task, ops) for task in tasks if isinstance(task, GuardedLaunch)]
        name = f"plan{len(self.functions)}"
        writer = PlanWriter(plan, parameters, weight_at, kernel_number, failures)
        self.functions.append(writer.function(name))
        return name


def _message(launch: GuardedLaunch, ops: Mapping[str, fx.Node]) -> str:
    causes = (
        f"{cause} in {described(ops[name])}" if name in ops else cause
        for name, cause in launch.failures
    )
    return ", or ".join(dict.fromkeys(causes))


def described(op: fx.Node) -> str:
    place = naming.about(op).get("source")
    name = getattr(op.target, "overloadpacket", op.target)
    return f"{name} at {place}" if place else str(name)
