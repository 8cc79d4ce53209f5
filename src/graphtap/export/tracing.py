"""Puts a graph through `torch.export`, which then meets none of the program's Python."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import traceback

from graphtap.errors import ExportError
from graphtap.export import cases, naming
from graphtap.export.dimensions import Dimensions
from graphtap.export.format import Format
from graphtap.export.interface import Interface, as_tensor, identifiers
from graphtap.export.numbers import Read
from graphtap.export.remaking import Remaker
from graphtap.graph import Value, relations


class Tracer:
    def __init__(self, interface: Interface, format: Format, watched: Sequence[Value] = ()) -> None:
        self.interface, self.format = interface, format
        self._watched = watched  # if there are any, they are the only outputs
        self.remaker = Remaker(interface, format, watched)  # of the latest attempt
        self._inputs = format.inputs(interface)

    def export(self) -> ExportedProgram:
        """A dimension that is 1 in the example is left open if the calls allow."""
        inputs = self.interface.inputs.values()
        self._never_empty = cases.tested_for_zero(self.interface) if self.format.can_fail else set()
        named = {(value, dim) for value in inputs for dim, name in enumerate(value.dims) if name}
        ones = {(value, dim) for value, dim in named if value.shape[dim] == 1}
        try:
            exported = self._export(named)
            stuck = Dimensions(self.interface, exported).stuck_at_one()
        except ExportError:
            if not (stuck := ones):
                raise
        if not stuck:
            return exported
        pinned = self.remaker.pinned
        self.remaker = Remaker(self.interface, self.format, self._watched)
        self.remaker.pinned = pinned
        return self._export(named - stuck)

    def _examples(self) -> list[Tensor]:
        return self.format.feeds(self.interface, self.interface.examples())

    def _export(self, free: set[tuple[Value, int]]) -> ExportedProgram:
        examples = tuple(self._examples())
        dims = [
            {dim: Dim.AUTO for owner, dim in free if owner is value}
            for value in self._inputs.values()
        ]
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            self.format.tracing(is_dynamic=bool(free)),
        ):
            exported = torch.export.export(
                self._module(), examples, dynamic_shapes=dims if free else None, strict=False
            )
        naming.attribute(exported, self.remaker.made)
        return exported

    def _module(self) -> nn.Module:
        module, weights = nn.Module(), self.interface.fresh_state()
        given = self.format.inputs(self.interface).values()
        weights = {value: tensor for value, tensor in weights.items() if value not in given}
        weights |= self.interface.literals()
        keys = self.interface.keys
        for value, tensor in weights.items():
            is_learnt = isinstance(self.interface.graph.tensors[value], nn.Parameter)
            tensor = tensor.clone() if tensor.is_inference() else tensor
            keys[value] = _hold(
                module, value.name, tensor, is_learnt and value not in self.interface.written
            )

        names = identifiers(self._inputs, ["self"])

        def forward(*args: Tensor, **kwargs: Tensor) -> object:
            inputs = [*args, *(kwargs[name] for name in names[len(args) :])]
            return self._forward(
                inputs, {value: attrgetter(key)(module) for value, key in keys.items()}
            )

        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names
        ]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        module.forward = forward
        return module

    def _forward(self, inputs: Sequence[Tensor], weights: dict[Value, Tensor]) -> object:
        self._enter(inputs, weights)
        with traceback.preserve_node_meta():
            self.remaker.run(self.interface.graph.nodes)
        if self._watched:
            return tuple(map(self.format.leaving, self.remaker.watched.values()))
        return self._results()

    def _enter(self, inputs: Sequence[Tensor], weights: dict[Value, Tensor]) -> None:
        """Gives the remaker all that the graph starts with."""
        interface, env = self.interface, self.remaker.env
        given = [node.outputs[0] for node in interface.graph.nodes[:-1] if node.target is None]
        env |= {value: value.sample for value in given} | weights
        for value, tensor in zip(self._inputs.values(), inputs):
            env[value] = self.format.entering(tensor, value)
        sizes = tie_dimensions({value: env[value] for value in interface.inputs.values()})
        self.remaker.open_sizes = sizes
        for name in sorted(self._never_empty & sizes.keys()):
            # On a tensor, since torch takes a symbolic size to be positive and would drop the test.
            size = torch.scalar_tensor(sizes[name], dtype=torch.int64)  # type: ignore[arg-type]
            torch._assert_async(size != 0, f"the program takes another path where {name} is 0")
        if self.format.is_pure:
            env |= {value: env[value].clone() for value in interface.written}

    def _results(self) -> object:
        results = list(map(self._result, self.interface.outputs.values()))
        if self.format.is_pure:
            return tuple(map(self.format.leaving, results))
        return self.interface.as_returned(results)

    def _result(self, value: Value) -> Tensor:
        result = self.remaker.substitute(value)
        if not isinstance(result, Read):
            return as_tensor(result)
        return result.tensor.float() if result.tensor.is_floating_point() else result.tensor.long()


def _hold(module: nn.Module, name: str, tensor: Tensor, is_parameter: bool) -> str:
    """Put a weight where its name says, so that the file's state dict has the model's keys."""
    *path, last = (part if part.isdigit() else identifiers([part])[0] for part in name.split("."))
    prefix = ""
    for part in path:
        while hasattr(module, part) and part not in module._modules:
            part += "_"
        if part not in module._modules:
            module.add_module(part, nn.Module())
        module, prefix = module.get_submodule(part), f"{prefix}{part}."
    while hasattr(module, last):
        last += "_"
    if is_parameter:
        module.register_parameter(last, nn.Parameter(tensor, requires_grad=False))
    else:
        module.register_buffer(last, tensor)
    return prefix + last


def tie_dimensions(inputs: dict[Value, Tensor]) -> dict[str, torch.SymInt]:
    sizes: dict[tuple[str, int], object] = {}
    for value, tensor in inputs.items():
        for name, recorded, size in zip(value.dims, value.shape, tensor.shape):
            if name:
                torch._check(size == sizes.setdefault((name, recorded), size))
    named = {name: size for (name, _), size in sizes.items()}
    for name in filter(relations.is_relation, named):
        with suppress(KeyError):  # a block may get only some of the inputs
            torch._check(named[name] == relations.size_of(name, named))
    return {name: size for name, size in named.items() if isinstance(size, torch.SymInt)}
