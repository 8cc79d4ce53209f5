"""From a graph of ATen ops to steps. Each node is a view, a constant, a lowering or a call, whichever first fits."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, map_arg

from graphtap.lowering.failures import can_raise

from . import schemas
from .builder import LOWERINGS, Builder
from .overflow import check_numbers
from .sizes import Polynomial, hint
from .steps import Call, Program, places, without_dead_steps
from .symbols import Symbols
from .values import Buffer, Object, Recipe, Unsupported, View, leaves, map_leaves
from .writing import indexed_write, write_back

aten = torch.ops.aten

KINDS: dict[type, type] = {
    **{bool: bool, torch.SymBool: bool},
    **{int: int, torch.SymInt: int},
    **{float: float, torch.SymFloat: float},
}
SIZE_QUERIES = {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default}
# A large result is computed again rather than kept for this many steps, as activation checkpointing intends.
FAR, LARGE = 32, 1 << 16


def _function(node: Node) -> Callable[..., Any]:
    if not callable(node.target):
        raise TypeError(f"{node.op} node {node.name} has no place in a graph of ATen ops")
    return functools.partial(_in_grad_mode, node.target) if schemas.needs_grad_mode(node) else node.target


def _in_grad_mode(op: Callable[..., Any], *args: Any) -> Any:
    with torch.enable_grad():
        return op(*(x.detach() if isinstance(x, torch.Tensor) else x for x in args))


def _effect(node: Node) -> str | None:
    return node.name if schemas.has_effect(node) else None


def _attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def _output_nodes(module: GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def translate_plainly(module: GraphModule) -> Program:
    """The graph as it stands: a call for each node."""
    values: dict[Node, Any] = {}
    inputs: list[Object] = []
    steps: list[Any] = []
    returned = {schemas.root(node) for node in _output_nodes(module) if isinstance(node, Node)}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            values[node] = Object(node.name, input=len(inputs))
            inputs.append(values[node])
        elif node.op == "get_attr" and node not in returned:
            values[node] = _attribute(module, node)
        elif node.op == "get_attr":
            values[node] = Object(node.name)
            steps.append(Call(torch.clone, (_attribute(module, node),), {}, values[node]))
        elif node.op != "output":
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = Object(node.name)
            call = Call(_function(node), args, dict(kwargs), values[node], is_view=schemas.makes_view(node))
            steps.append(replace(call, effect=_effect(node)))
    return Program(inputs, {}, steps, list(map_arg(_output_nodes(module), values.__getitem__)))


def translate(module: GraphModule, frozen: Collection[int]) -> Program:
    return _Translator(module, frozen).program()


class _Translator:
    def __init__(self, module: GraphModule, frozen: Collection[int]) -> None:
        self.module = module
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        self.symbols = Symbols([node.meta.get("val") for node in self.placeholders])
        self.b = Builder(self.symbols, self.value)
        self.write_backs = [node for node in module.graph.nodes if schemas.is_write_back(node)]
        self.written = {schemas.operand(node) for node in self.write_backs}
        self.common: dict[Any, Any] = {}
        self.early: list[Call] = []  # arithmetic on the inputs, which must not come between kernels
        self.early_results: set[Object] = set()
        self.real: dict[Node, Any] = {}
        self.claimed: set[Buffer] = set()
        for position, node in enumerate(self.placeholders):
            self.b.values[node] = self._input(node, position, position in frozen and node not in self.written)
        for node in module.graph.nodes:
            foldable = node.op == "get_attr" or schemas.is_pure(node) or node.target is operator.getitem
            if foldable and self.b.constant_nodes.issuperset(node.all_input_nodes):
                self.b.constant_nodes.add(node)

    def program(self) -> Program:
        in_place = {indexed_write(self.b, copy) for copy in self.write_backs}
        for node in self.module.graph.nodes:
            if node.op != "output" and not schemas.is_write_back(node) and node not in in_place:
                self.value(node)
        outputs = self._outputs()
        write_back(self.b, self.write_backs)
        steps = without_dead_steps([*self.early, *self.b.steps], outputs)
        return Program([self.b.values[node] for node in self.placeholders], self.symbols.sources, steps, outputs)

    def _input(self, node: Node, position: int, frozen: bool) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt):
            return self.symbols.size(example)
        buffer = self.symbols.buffer(node.name, example)
        if buffer is None:
            return Object(node.name, KINDS.get(type(example), object), position)
        buffer.input, buffer.frozen = position, frozen
        if buffer.view.is_constant:
            self.b.constant_nodes.add(node)
        return buffer.view

    def value(self, node: Node) -> Any:
        if node not in self.b.values:
            outer, self.b.node = getattr(self.b, "node", node), node
            self.b.values[node] = self._translate(node)
            self.b.node = outer
        return self.b.values[node]

    def _translate(self, node: Node) -> Any:
        if node.op == "get_attr":
            return self._constant(node, _attribute(self.module, node))
        if schemas.is_write_back(node):
            return self.value(schemas.operand(node))
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt) or node.target in SIZE_QUERIES:
            size = self.symbols.size(example)  # type: ignore[arg-type]
            if size is not None:
                return size
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), self.value)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if not schemas.is_pure(node) or not all(map(_is_transparent, leaves((args, kwargs)))):
            return self._call(node)
        key = (node.target, tuple(map(_identity, leaves((args, kwargs)))), _outline(args), tuple(kwargs))
        shareable = not schemas.sees_storage(node) and _has_only_views(self._results(node), example)
        if not shareable:
            return self._call(node)
        result, made = self.common.get(key, (None, 0))
        if result is None or not self._covers(node, result) or (len(self.b.steps) - made > FAR and _is_large(result)):
            result = self._lower(node, args, kwargs)
            self.common[key] = (result, len(self.b.steps))
        return result

    def _constant(self, node: Node, value: Any) -> Any:
        buffer = self.symbols.buffer(node.name, value)
        if buffer is None:
            return value
        buffer.recipe = Recipe(value.detach)
        return buffer.view

    def _results(self, node: Node) -> Any:
        """New places for the node's results, in eager's layout."""

        def place(example: Any) -> Any:
            buffer = self.symbols.buffer(node.name, example)
            return buffer.view if buffer else Object(node.name, KINDS.get(type(example), object))

        example = node.meta.get("val")
        return place(None) if example is None else map_leaves(lambda x: None if x is None else place(x), example)

    def _covers(self, node: Node, result: Any) -> bool:
        if not isinstance(result, list | tuple):
            return True
        pairs = enumerate(zip(result, node.meta["val"]))
        return not any(item is None and example is not None and self.b.uses(index) for index, (item, example) in pairs)

    def _lower(self, node: Node, args: Any, kwargs: Any) -> Any:
        lowering, expected = LOWERINGS.get(node.target), self._results(node)
        if lowering is None or not lowering.free:
            fixed = not any(isinstance(x, Polynomial | Object) for x in leaves((args, kwargs)))
            if fixed and self.b.can_fold((args, kwargs), expected):
                return self._fold(node, expected)
            if lowering is None or any(isinstance(x, View) and 0 in x.shape for x in (*args, expected)):
                return self._call(node)
        try:
            result = _matching(lowering.function(self.b, *args, **kwargs), expected)
            if self._covers(node, result):
                check_numbers(self.b, args, kwargs, expected)
                return result
        except Unsupported:
            pass
        return self._call(node)

    def _fold(self, node: Node, results: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._as_eager)
        if not self.b.can_fold((args, kwargs), ()):
            return self._call(node)
        recipe = Recipe(_function(node), args, dict(kwargs))
        frozen = any(isinstance(x, Buffer) and x.frozen for x in places((args, kwargs)))
        for index, view in enumerate(leaves(results)):
            if isinstance(view, View):
                view.buffer.recipe = recipe if view is results else Recipe(operator.getitem, (recipe, index))
                view.buffer.frozen = frozen
        return results

    def _as_eager(self, node: Node) -> Any:
        """Its value with eager's strides, on which ATen's choice of kernel, layout and random numbers depends."""

        def laid_out(value: Any, example: Any) -> Any:
            if isinstance(value, list | tuple):
                return [laid_out(*pair) for pair in zip(value, example)]
            eager = self.symbols.buffer(node.name, example) if isinstance(value, View) else None
            return self.b.with_strides(value, eager.strides) if eager else value

        return laid_out(self.value(node), node.meta.get("val"))

    def _call(self, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._as_eager)
        if schemas.sees_storage(node):
            args = (self._real(schemas.operand(node)), *args[1:])
        results = self._results(node)
        call = Call(_function(node), args, dict(kwargs), map_leaves(_place, results), effect=_effect(node))
        is_number = isinstance(results, Object) and results.kind is not object
        movable = schemas.is_pure(node) or not isinstance(node.target, OpOverload)
        if is_number and movable and all(map(self._is_early, call.reads)):
            self.early.append(call)
            self.early_results.add(results)
            return results
        call.can_fail = not schemas.is_pure(node) or (can_raise(node) and not isinstance(results, Object))
        self.b.steps.append(call)
        if not schemas.is_view(node):
            return results
        for buffer in (x for x in call.writes if isinstance(x, Buffer)):
            buffer.borrowed = True
        # Nothing records that the result is a part of the input, so it must not be read once that is written.
        at_risk = any(
            place.input is not None and self.placeholders[place.input] in self.written for place in call.reads
        )
        return map_leaves(self._snapshot, results) if at_risk else results

    def _is_early(self, place: Buffer | Object) -> bool:
        return place.input is not None or place in self.early_results or getattr(place, "recipe", None) is not None

    def _snapshot(self, value: Any) -> Any:
        return self._cloned(
            value, self.b.empty(value.shape, value.dtype) if isinstance(value, View) else Object("copy")
        )

    def _cloned(self, value: Any, result: View | Object) -> Any:
        options = {"memory_format": torch.contiguous_format} if isinstance(result, View) else {}
        self.b.steps.append(Call(torch.clone, (value,), options, _place(result)))
        return result

    def _outputs(self) -> list[Any]:
        nodes = _output_nodes(self.module)
        sharing = Counter(schemas.root(node) for node in set(nodes) if isinstance(node, Node))

        def output(node: Node) -> Any:
            self.b.node, root, value = node, schemas.root(node), self.value(node)
            if node is not root and node not in self.real and root.op != "placeholder" and sharing[root] == 1:
                eager = self._results(node)
                if isinstance(value, View) and isinstance(eager, View) and eager.is_dense:
                    self.real[node] = self._own(value, eager)
            return self._real(node)

        return list(map_arg(nodes, output))

    def _real(self, node: Node) -> Any:
        """Its value as a tensor that shares memory with just those that it does in eager."""
        if node in self.real:
            return self.real[node]
        value = self.value(node)
        if schemas.is_write_back(node):
            value = self._real(schemas.operand(node))
        elif schemas.is_view(node):
            args, kwargs = map_arg((node.args[1:], node.kwargs), self._as_eager)
            base, value = self._real(schemas.operand(node)), Object(node.name)
            self.b.steps.append(
                Call(_function(node), (base, *args), dict(kwargs), value, is_view=schemas.makes_view(node))
            )
        elif isinstance(value, torch.Tensor):
            value = self._cloned(value, Object(node.name))
        elif isinstance(value, View) and node.op != "placeholder":
            value = self._own(value, value if node.op == "get_attr" else self._results(node))
        self.real[node] = value
        return value

    def _own(self, value: View, eager: View) -> View:
        """The value in memory that nothing else returns, with eager's strides."""
        buffer = value.buffer
        new = buffer.input is None and buffer.recipe is None and not buffer.borrowed and buffer not in self.claimed
        whole = value.offset == 0 and value.is_dense and value.numel == buffer.view.span
        if new and whole and value.has_strides(eager.strides):
            self.claimed.add(buffer)
            return replace(eager, buffer=buffer)
        copy = self.b.copy(value, eager.strides)
        self.claimed.add(copy.buffer)
        return copy


def _place(value: Any) -> Any:
    return value.buffer if isinstance(value, View) else value


def _is_transparent(value: Any) -> bool:
    return value.kind is not object if isinstance(value, Object) else not isinstance(value, torch.Tensor)


def _has_only_views(results: Any, example: Any) -> bool:
    pairs = [(result, x) for result, x in zip(leaves(results), leaves(example)) if x is not None]
    return bool(pairs) and all(isinstance(result, View) for result, _ in pairs)


def _is_large(result: Any) -> bool:
    return any(isinstance(x, View) and not x.is_constant and hint(x.numel) >= LARGE for x in leaves(result))


def _identity(value: Any) -> Any:
    """Tells apart 1, 1.0 and True, and 0.0 and -0.0."""
    return value if isinstance(value, View | Object | Polynomial) else repr(value)


def _outline(args: Any) -> tuple[int, ...]:
    return tuple(len(arg) if isinstance(arg, list | tuple) else -1 for arg in args)


def _matching(result: Any, expected: Any) -> Any:
    """The result, with its sizes spelled as in eager's."""
    if isinstance(expected, list | tuple):
        return [_matching(*pair) for pair in zip(result, expected, strict=True)]
    if result is None or not isinstance(expected, View):
        return None
    if result.dtype is not expected.dtype or list(map(hint, result.shape)) != list(map(hint, expected.shape)):
        raise Unsupported
    return result if result.shape == expected.shape else replace(result, shape=expected.shape)
