"""Makes a graph's calls again under `torch.export`, which then meets none of the
program's Python.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from graphtap import torch_details
from graphtap.errors import ExportError
from graphtap.export import cases, dataflow, naming, numbers
from graphtap.export.dimensions import Dimensions
from graphtap.export.format import Format
from graphtap.export.hooks import hook_of
from graphtap.export.interface import Interface, as_tensor, identifiers
from graphtap.export.numbers import SYMBOLIC, Read
from graphtap.export.report import first_line
from graphtap.graph import Mode, Node, Value, evaluator
from graphtap.graph.interpreter import successful_calls
from graphtap.graph.modes import switched
from graphtap.graph.signatures import full_name
from graphtap.graph.targets import expect
from graphtap.graph.trees import leaves, map_tree
from graphtap.recorder.ops import LAYOUT_QUERIES


class Tracer:
    def __init__(self, interface: Interface, format: Format, watched: Sequence[Value] = ()) -> None:
        self.interface, self.format = interface, format
        self.conditions: list[tuple[Node, torch.SymBool]] = []  # on sizes
        self.pinned: dict[str, Node] = {}  # for a dimension's name, the call that fixed its size
        self._open: dict[str, torch.SymInt] = {}
        # Each call at which the file requires a value, and that.
        self.checked_values: list[tuple[Node, object]] = []
        # Each that was made, after the Functions that it is in.
        self.calls: list[tuple[Node, ...]] = []
        # If there are any, they are the only outputs.
        self._watched: dict[Value, Any] = dict.fromkeys(watched)
        self._env: dict[Value, Any] = {}
        self._inputs = format.inputs(interface)
        needed = dataflow.needed_calls(interface.graph, [*interface.outputs.values(), *watched])
        self._depend_on_inputs = dataflow.varying_calls(interface)
        self._varying = self._depend_on_inputs & needed
        self._never_empty = cases.tested_for_zero(interface) if format.can_fail else set()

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
        self.conditions, self.checked_values, self.calls = [], [], []
        examples = tuple(self.format.feeds(self.interface, self.interface.examples()))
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
        naming.attribute(exported, self.calls)
        return exported

    def _module(self) -> nn.Module:
        module, weights = nn.Module(), self.interface.fresh_state()
        weights = {
            value: tensor for value, tensor in weights.items() if value not in self._inputs.values()
        }
        literals = [
            op.result
            for node in self.interface.graph.nodes
            for op in node.walk()
            if op.kind == "constant"
        ]
        weights |= {value: self.interface.graph.tensors[value] for value in literals}
        keys = self.interface.keys
        for value, tensor in weights.items():
            is_learnt = isinstance(self.interface.graph.tensors[value], nn.Parameter)
            tensor = tensor.clone() if tensor.is_inference() else tensor
            keys[value] = _hold(
                module, value.name, tensor, is_learnt and value not in self.interface.written
            )

        names = identifiers(self._inputs, ["self"])

        def forward(*args: Tensor, **kwargs: Tensor) -> Any:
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

    def _forward(self, inputs: Sequence[Tensor], weights: dict[Value, Tensor]) -> Any:
        interface, graph = self.interface, self.interface.graph
        env = self._env = {
            node.outputs[0]: node.outputs[0].sample
            for node in graph.nodes[:-1]
            if node.target is None
        }
        env |= weights | {
            v: self.format.entering(t, v) for v, t in zip(self._inputs.values(), inputs)
        }
        self._open = _tie_dimensions({value: env[value] for value in interface.inputs.values()})
        for name in sorted(self._never_empty & self._open.keys()):
            # On a tensor, since torch takes a symbolic size to be positive, and would drop the
            # test.
            size = torch.scalar_tensor(self._open[name], dtype=torch.int64)  # type: ignore[arg-type]
            torch._assert_async(size != 0, f"the program takes another path where {name} is 0")
        if self.format.is_pure:
            env |= {value: env[value].clone() for value in interface.written}
        with traceback.preserve_node_meta():
            for node in graph.nodes:
                self._run([node] if "failed" in node.marks else successful_calls([node]), ())
        if self._watched:
            return tuple(map(self.format.leaving, self._watched.values()))
        results = {name: self._result(value) for name, value in interface.outputs.items()}
        if self.format.is_pure:
            return tuple(map(self.format.leaving, results.values()))
        if type(graph.output) is Value:
            return results[next(iter(interface.results))]
        is_flat = type(graph.output) in (tuple, list) and all(
            type(item) is Value for item in graph.output
        )
        return (
            tuple(results[name] for name in interface.results)
            if is_flat
            else {n: results[n] for n in interface.results}
        )

    def _result(self, value: Value) -> Tensor:
        result = self._substitute(value)
        if isinstance(result, Read):
            return (
                result.tensor.float() if result.tensor.is_floating_point() else result.tensor.long()
            )
        return as_tensor(result)

    def _substitute(self, tree: object) -> Any:
        given = evaluator.substitute(tree, self._env)
        return map_tree(lambda leaf: None if isinstance(leaf, torch.Generator) else leaf, given)

    def _run(self, nodes: Iterable[Node], within: tuple[Node, ...]) -> None:
        for node in nodes:
            if node.target is None:
                continue
            self.calls.append((*within, node))
            try:
                with traceback.annotate({naming.KEY: len(self.calls) - 1}):
                    self._call(node, within)
                    self._watched |= {
                        v: self._substitute(v).clone() for v in node.outputs if v in self._watched
                    }
            except ExportError:
                raise
            except Exception as error:
                cause = f"{full_name(node.target)} cannot be exported: {first_line(error)}"
                raise ExportError(
                    cause, place=node.source, remedy=_remedy((*within, node))
                ) from error
            for name in [name for name, size in self._open.items() if size.node.expr.is_number]:
                self.pinned[name], _ = node, self._open.pop(name)

    def _call(self, node: Node, within: tuple[Node, ...]) -> None:
        if "failed" in node.marks:
            self._require_failure(node)
        elif node.kind == "check":
            self._require(node, self._env[node.args[0]], node.args[1])
        elif hook := hook_of(node, self.format.name):
            self._hooked(node, *hook)
        elif node.kind == "function" or (node.kind == "extension" and self._is_as_recorded(node)):
            self._run(node.inner, (*within, node))
            if node.outputs and not node.outputs[0].is_tensor:
                self._env[node.outputs[0]] = node.outputs[0].sample
        elif not _is_inside_call(within) and _is_constant(node, self._varying):
            self._env |= {value: value.sample for value in node.outputs}
        elif node.target in numbers.READS:
            args, kwargs = numbers.as_symbols(self._substitute((node.args, node.kwargs)))
            self._env[node.outputs[0]] = Read(numbers.READS[node.target](*args, **kwargs).detach())
        elif numbers.needs_tensors(node, args := self._substitute(node.args)):
            self._compute(node, args)
        elif node.target not in self.format.calls and _is_about_python(node):
            _refuse_unseen_read(node)
            self._env |= {value: value.sample for value in node.outputs}
        else:
            with switched(
                Mode(), Mode(autocast=() if _is_inside_call(within) else node.mode.autocast)
            ):
                self._make(node)

    def _make(self, node: Node) -> None:
        args, kwargs = self._substitute((node.args, node.kwargs))
        table = numbers.ON_SYMBOLS if numbers.has_symbols(args) else {}
        target = self.format.calls.get(node.target) or table.get(node.target, node.target)
        is_untracked = (
            self.interface.graph.mode.grad and not node.mode.grad and not self.format.is_pure
        )
        if is_untracked:  # as under no_grad, for whoever differentiates the loaded module
            args, kwargs = map_tree(_detached, (args, kwargs))
        evaluator.Evaluator(self._env).bind(node.result, numbers.call(node, target, args, kwargs))
        if is_untracked:  # a tensor that is changed in place keeps its history
            self._env |= {
                value: self._env[value.same] for value in node.outputs if value.same in self._env
            }

    def _require_failure(self, node: Node) -> None:
        """The program caught this call's error.

        One that is raised without data too will be raised on every run.
        """
        if node not in self._depend_on_inputs:
            return
        args, kwargs = numbers.as_symbols(self._substitute((node.args, node.kwargs)))
        try:
            with disable_proxy_modes_tracing():
                evaluator.callable_of(node)(*args, **kwargs)
        except Exception as error:
            if not torch_details.is_for_lack_of_data(error):
                return
        cause = (
            f"the program catches an error of {full_name(node.target)}, "
            "which other inputs may not raise"
        )
        raise ExportError(
            cause,
            place=node.source,
            remedy="Test for that case with an `if`, or use another example.",
        )

    def _compute(self, node: Node, args: tuple[object, ...]) -> None:
        """What a file cannot compute from a number, it can still require of it."""
        result = numbers.compute(node, args) if len(node.outputs) == 1 else None
        if result is not None:
            self._env[node.outputs[0]] = result
            if (raises := numbers.would_raise(node, args, result)) is not None:
                self._require_no_error(node, raises)
            return
        for value in node.inputs:
            self._require(node, self._env[value], value.sample)
        self._env |= {value: value.sample for value in node.outputs}

    def _require_no_error(self, node: Node, raises: Tensor) -> None:
        if self.format.can_fail:
            torch._assert_async(
                ~raises, f"Python's arithmetic raises an error, at {naming.place_of(node)}"
            )
        elif _is_in_try(node):
            cause = (
                "the program may catch an error of this arithmetic, which a "
                f"{self.format.title} model cannot raise"
            )
            raise ExportError(
                cause,
                place=node.source,
                remedy="Compute with tensors, and choose with torch.where.",
            )

    def _is_as_recorded(self, node: Node) -> bool:
        """Then the ops that an extension ran are what it would run now.

        Otherwise it is called again.
        """
        given = evaluator.substitute(node.inputs, self._env)
        sizes = [
            number
            for each in given
            for number in (each.shape if isinstance(each, Tensor) else [each])
        ]
        is_own_op = any(getattr(op.target, "namespace", "aten") != "aten" for op in node.inner)
        return not is_own_op and not any(isinstance(number, (Read, *SYMBOLIC)) for number in sizes)

    def _hooked(self, node: Node, language: str, lowering: Any) -> None:
        arguments = numbers.as_symbols(self._substitute(node.arguments))
        results = (
            lowering(**arguments)
            if language == "torch"
            else self.format.hooked(node, lowering, arguments)
        )
        self._env.update(zip(node.outputs, leaves(results, Tensor), strict=True))

    def _require(self, node: Node, value: object, expected: object) -> None:
        message = (
            "the program takes another path than the one that was "
            f"exported, at {naming.place_of(node)}"
        )
        if isinstance(value, Read):
            self.checked_values.append((node, expected))
            torch._assert_async(_is_equal(value.tensor, expected), message)
        elif isinstance(value, SYMBOLIC):
            holds = (
                (value if expected else torch.sym_not(value))
                if type(expected) is bool
                else value == expected
            )
            # On a size that depends on data.
            if isinstance(holds, torch.SymBool) and not holds.node.has_hint():
                self.checked_values.append((node, expected))
                # Taking the graph apart may lose what `_check` leaves in it.
                torch._assert_async(torch.scalar_tensor(holds, dtype=torch.bool), message)  # type: ignore[arg-type]
            elif isinstance(holds, torch.SymBool):
                self.conditions.append((node, holds))
            torch._check(holds, lambda: message)
        else:
            expect(value, expected)


def _is_equal(tensor: Tensor, expected: object) -> Tensor:
    if type(expected) is bool:
        return tensor if expected else ~tensor
    wanted = torch.tensor(expected, dtype=tensor.dtype, device=tensor.device)
    return ((tensor == wanted) | ((tensor != tensor) & (wanted != wanted))).all()


def _is_in_try(node: Node) -> bool:
    """Whether its line is in the body of a `try` that has an `except`."""
    if node.source is None:
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(node.source.file)))
    except SyntaxError:  # the file has been edited since
        return False
    bodies = [each.body for each in ast.walk(tree) if isinstance(each, ast.Try) and each.handlers]
    return any(body[0].lineno <= node.source.line <= (body[-1].end_lineno or 0) for body in bodies)


def _detached(leaf: object) -> Any:
    return (
        leaf.detach()
        if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        else leaf
    )


def _is_constant(node: Node, varying: set[Node]) -> bool:
    """Whether a call gives numbers that are the same on every run, or that nothing needs."""
    gives_numbers = bool(node.outputs) and not any(value.is_tensor for value in node.outputs)
    return node.target is type or (gives_numbers and node not in varying and not node.writes)


def _refuse_unseen_read(node: Node) -> None:
    is_text = any(type(value.sample) is str for value in node.outputs) and node.target not in (
        getattr,
        Tensor.type,
    )
    if is_text or any(
        op.target is torch.ops.aten._local_scalar_dense.default for op in node.walk()
    ):
        cause = (
            "the result depends on what this line makes of a tensor's "
            "contents, which no file can compute"
        )
        raise ExportError(
            cause, place=node.source, remedy="Read the number with item(), or keep it a tensor."
        )


def _is_inside_call(within: tuple[Node, ...]) -> bool:
    """Autocast has had its say on the ops that a call ran."""
    return bool(within) and within[-1].kind == "extension"


def _is_about_python(node: Node) -> bool:
    """Whether a call is about Python's view of a tensor: its text, its address, its hooks, its
    identity.
    """
    if (
        node.writes
        or any(value.is_tensor for value in node.outputs)
        or node.target in LAYOUT_QUERIES
    ):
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
    sizes: dict[tuple[str, int], object] = {}
    for value, tensor in inputs.items():
        for name, recorded, size in zip(value.dims, value.shape, tensor.shape):
            if name:
                torch._check(size == sizes.setdefault((name, recorded), size))
    return {name: size for (name, _), size in sizes.items() if isinstance(size, torch.SymInt)}


def _remedy(calls: tuple[Node, ...]) -> str:
    owner = next((node for node in calls if node.kind in ("function", "extension")), None)
    if owner is None:
        return (
            "Write that line with other ops, or put it in an "
            "autograd.Function and use graphtap.register_export."
        )
    return f"Give {full_name(owner.target)} a lowering with graphtap.register_export."
