"""Makes a graph's calls again under `torch.export`, which then meets none of the program's Python."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import traceback

from graphtap.errors import ExportError
from graphtap.formats.export import naming, rewrites
from graphtap.formats.export.dimensions import Dimensions
from graphtap.formats.export.format import Format
from graphtap.formats.export.hooks import hook_of
from graphtap.formats.export.interface import Interface, as_tensor, identifiers
from graphtap.formats.export.report import first_line
from graphtap.graph import Mode, Node, Value, evaluator
from graphtap.graph.modes import switched
from graphtap.graph.signatures import full_name
from graphtap.graph.trees import leaves, map_tree
from graphtap.recorder.ops import LAYOUT_QUERIES

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(eq=False)
class _Read:
    """A number, or a list of them, that the program took out of a tensor."""

    tensor: Tensor


class Tracer:
    def __init__(self, interface: Interface, format: Format, watched: Sequence[Value] = ()) -> None:
        self.interface, self.format = interface, format
        self.conditions: list[tuple[Node, torch.SymBool]] = []  # on sizes
        self.pinned: dict[str, Node] = {}  # for a dimension's name, the call that fixed its size
        self._open: dict[str, torch.SymInt] = {}
        self.sized_by_data: list[Node] = []
        self.calls: list[tuple[Node, ...]] = []  # each that was made, after the Functions that it is in
        self._watched: dict[Value, Any] = dict.fromkeys(watched)  # if there are any, they are the only outputs
        self._env: dict[Value, Any] = {}

    def export(self) -> ExportedProgram:
        """A dimension that is 1 in the example is left open if the calls allow."""
        inputs = self.interface.inputs.values()
        named = {(value, dim) for value in inputs for dim, name in enumerate(value.dims) if name}
        ones = {(value, dim) for value, dim in named if value.shape[dim] == 1}
        try:
            exported = self._export(named)
            stuck = Dimensions(self.interface, exported).stuck_at_one()
        except ExportError:
            if not (stuck := ones):
                raise
        return self._export(named - stuck) if stuck else exported

    def _export(self, free: set[tuple[Value, int]]) -> ExportedProgram:
        self.conditions, self.sized_by_data, self.calls = [], [], []
        examples = tuple(map(self.format.example, self.interface.examples()))
        dims = [{dim: Dim.AUTO for owner, dim in free if owner is value} for value in self.interface.inputs.values()]
        with torch.inference_mode(False), torch.no_grad(), self.format.tracing(is_dynamic=bool(free)):
            exported = torch.export.export(
                self._module(), examples, dynamic_shapes=dims if free else None, strict=False
            )
        naming.attribute(exported, self.calls)
        return exported

    def _module(self) -> nn.Module:
        module, weights = nn.Module(), self.interface.fresh_state()
        literals = [op.result for node in self.interface.graph.nodes for op in node.walk() if op.kind == "constant"]
        weights |= {value: self.interface.graph.tensors[value] for value in literals}
        keys = self.interface.keys
        for value, tensor in weights.items():
            is_learnt = isinstance(self.interface.graph.tensors[value], nn.Parameter)
            tensor = tensor.clone() if tensor.is_inference() else tensor
            keys[value] = _hold(module, value.name, tensor, is_learnt and value not in self.interface.written)

        names = identifiers(self.interface.inputs, ["self"])

        def forward(*args: Tensor, **kwargs: Tensor) -> Any:
            inputs = [*args, *(kwargs[name] for name in names[len(args) :])]
            return self._forward(inputs, {value: attrgetter(key)(module) for value, key in keys.items()})

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        module.forward = forward
        return module

    def _forward(self, inputs: Sequence[Tensor], weights: dict[Value, Tensor]) -> Any:
        interface, graph = self.interface, self.interface.graph
        env = self._env = {node.outputs[0]: node.outputs[0].sample for node in graph.nodes[:-1] if node.target is None}
        env |= weights | {v: self.format.entering(t, v) for v, t in zip(interface.inputs.values(), inputs)}
        self._open = _tie_dimensions({value: env[value] for value in interface.inputs.values()})
        if self.format.is_pure:
            env |= {value: env[value].clone() for value in interface.written}
        with traceback.preserve_node_meta():
            self._run(evaluator.flatten(graph.nodes), ())
        if self._watched:
            return tuple(map(self.format.leaving, self._watched.values()))
        results = {name: as_tensor(self._substitute(value, reads=False)) for name, value in interface.outputs.items()}
        if self.format.is_pure:
            return tuple(map(self.format.leaving, results.values()))
        if type(graph.output) is Value:
            return results[next(iter(interface.results))]
        is_flat = type(graph.output) in (tuple, list) and all(type(item) is Value for item in graph.output)
        return (
            tuple(results[name] for name in interface.results)
            if is_flat
            else {n: results[n] for n in interface.results}
        )

    def _substitute(self, tree: Any, *, reads: bool = True) -> Any:
        def actual(leaf: Any) -> Any:
            if type(leaf) is _Read:
                return leaf.tensor.tolist() if reads else leaf.tensor
            return None if isinstance(leaf, torch.Generator) else leaf

        return map_tree(actual, evaluator.substitute(tree, self._env))

    def _run(self, nodes: Iterable[Node], within: tuple[Node, ...]) -> None:
        for node in nodes:
            if node.target is None:
                continue
            self.calls.append((*within, node))
            try:
                with traceback.annotate({naming.KEY: len(self.calls) - 1}):
                    self._call(node, within)
                    self._watched |= {v: self._substitute(v).clone() for v in node.outputs if v in self._watched}
            except ExportError:
                raise
            except Exception as error:
                cause = f"{full_name(node.target)} cannot be exported: {first_line(error)}"
                raise ExportError(cause, place=node.source, remedy=_remedy((*within, node))) from error
            for name in [name for name, size in self._open.items() if size.node.expr.is_number]:
                self.pinned[name], _ = node, self._open.pop(name)

    def _call(self, node: Node, within: tuple[Node, ...]) -> None:
        if node.kind == "check":
            self._check(node)
        elif hook := hook_of(node, self.format.name):
            self._hooked(node, *hook)
        elif node.kind == "function" or (node.kind == "extension" and self._is_as_recorded(node)):
            self._run(node.inner, (*within, node))
            if node.outputs and not node.outputs[0].is_tensor:
                self._env[node.outputs[0]] = node.outputs[0].sample
        elif node.target in rewrites.READS:
            args, kwargs = self._substitute((node.args, node.kwargs))
            self._env[node.outputs[0]] = _Read(rewrites.READS[node.target](*args, **kwargs))
        elif _is_left_out(node):
            self._env |= {value: value.sample for value in node.outputs}
        else:
            args, kwargs = self._substitute((node.args, node.kwargs))
            table = rewrites.ON_SYMBOLS if any(leaves(args, kind) for kind in _SYMBOLIC) else {}
            target = self.format.calls.get(node.target) or table.get(node.target, node.target)
            with switched(Mode(), Mode(autocast=() if _is_inside_call(within) else node.mode.autocast)):
                evaluator.bind(node.result, result := target(*args, **kwargs), self._env)
            if _has_unknown_size(result) and not _has_unknown_size((args, kwargs)):
                self.sized_by_data.append(node)

    def _is_as_recorded(self, node: Node) -> bool:
        """Then the ops that an extension ran are what it would run now. Otherwise it is called again."""
        given = evaluator.substitute(node.inputs, self._env)
        numbers = [number for each in given for number in (each.shape if isinstance(each, Tensor) else [each])]
        is_own_op = any(getattr(op.target, "namespace", "aten") != "aten" for op in node.inner)
        return not is_own_op and not any(isinstance(number, (_Read, *_SYMBOLIC)) for number in numbers)

    def _hooked(self, node: Node, language: str, lowering: Any) -> None:
        arguments = self._substitute(node.arguments)
        results = lowering(**arguments) if language == "torch" else self.format.hooked(node, lowering, arguments)
        self._env.update(zip(node.outputs, leaves(results, Tensor), strict=True))

    def _check(self, node: Node) -> None:
        value, expected = self._env[node.args[0]], node.args[1]
        message = f"the program took another path than the one that was exported, at {node.source}"
        if type(value) is _Read:
            if not self.format.is_pure:
                wanted = torch.tensor(expected, dtype=value.tensor.dtype, device=value.tensor.device)
                torch._assert_async(((value.tensor == wanted) | (wanted != wanted)).all(), message)
        elif isinstance(value, _SYMBOLIC):
            holds = (value if expected else torch.sym_not(value)) if type(expected) is bool else value == expected
            if isinstance(holds, torch.SymBool):
                self.conditions.append((node, holds))
            torch._check(holds, lambda: message)
        else:
            node.target(value, expected)


def _has_unknown_size(tree: Any) -> bool:
    sizes = [size for tensor in leaves(tree, Tensor) for size in tensor.shape]
    return any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in sizes)


def _is_inside_call(within: tuple[Node, ...]) -> bool:
    """Autocast has had its say on the ops that a call ran."""
    return bool(within) and within[-1].kind == "extension"


def _is_left_out(node: Node) -> bool:
    """Whether a call is about Python's view of a tensor: its text, its address, its hooks, its identity."""
    if node.writes or any(value.is_tensor for value in node.outputs) or node.target in LAYOUT_QUERIES:
        return False
    if node.target is getattr:
        return node.args[1] not in ("shape", "nbytes")
    return not node.outputs or any(value.is_tensor for value in node.inputs)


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


def _tie_dimensions(inputs: dict[Value, Tensor]) -> dict[str, torch.SymInt]:
    sizes: dict[tuple[str, int], Any] = {}
    for value, tensor in inputs.items():
        for name, recorded, size in zip(value.dims, value.shape, tensor.shape):
            if name:
                torch._check(size == sizes.setdefault((name, recorded), size))
    return {name: size for (name, _), size in sizes.items() if isinstance(size, torch.SymInt)}


def _remedy(calls: tuple[Node, ...]) -> str:
    owner = next((node for node in calls if node.kind in ("function", "extension")), None)
    if owner is None:
        return "Write that line with other ops, or put it in an autograd.Function and use graphtap.register_export."
    return f"Give {full_name(owner.target)} a lowering with graphtap.register_export."
