"""From a graph of ATen ops to the IR.

A node becomes the first of these that fits: an earlier result (`reuse.py`), a view, a constant
(`folding.py`), its lowering (`ops/`), or a call of ATen (`fallback.py`). These choices are made in
one walk, since each depends on the layouts that the earlier ones gave.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch.fx import GraphModule, Node

from graphtap.compiler.frontend import folding, schemas
from graphtap.compiler.frontend.aliasing import Aliasing
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.eager import kind_of, new_results
from graphtap.compiler.frontend.fallback import call_on_host
from graphtap.compiler.frontend.overflow import check_numbers
from graphtap.compiler.frontend.reuse import AvailableResults, call_key
from graphtap.compiler.frontend.symbols import Symbols
from graphtap.compiler.frontend.write_back import indexed_write, write_back
from graphtap.compiler.ir.operations import Procedure
from graphtap.compiler.ir.sizes import hint
from graphtap.compiler.ir.values import Object, Recipe, Unsupported, View
from graphtap.compiler.target import Target
from graphtap.graph.trees import all_leaves, leaves

aten = torch.ops.aten

SIZE_QUERIES = {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default}


class NoKernelError(Exception):
    """A node needs ATen, which the target does not have."""

    def __init__(self, node: Node) -> None:
        super().__init__("graphtap has no kernel for it, or none for these dtypes and options")
        self.node = node


def translate(module: GraphModule, target: Target, frozen: Collection[int]) -> Procedure:
    return _Translator(module, target).translate(frozen)


class _Translator:
    def __init__(self, module: GraphModule, target: Target) -> None:
        self.module = module
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        self.write_backs = [node for node in module.graph.nodes if schemas.is_write_back(node)]
        written = {schemas.operand(node) for node in self.write_backs}
        self.written_inputs = {i for i, node in enumerate(self.placeholders) if node in written}
        self.symbols = Symbols([node.meta.get("val") for node in self.placeholders], target)
        self.b = Builder(target, self.symbols, self.value)
        self.aliasing = Aliasing(self.b)
        self.available = AvailableResults()

    def translate(self, frozen: Collection[int]) -> Procedure:
        for position, node in enumerate(self.placeholders):
            is_frozen = position in frozen and position not in self.written_inputs
            self.b.values[node] = self._input(node, position, is_frozen)
        folding.propagate_constants(self.module.graph, self.b.constant_nodes)
        in_place = {indexed_write(self.b, copy) for copy in self.write_backs}
        for node in self.module.graph.nodes:
            if node.op != "output" and not schemas.is_write_back(node) and node not in in_place:
                self.value(node)
        outputs = self.aliasing.outputs(schemas.output_nodes(self.module))
        write_back(self.b, self.write_backs)
        inputs = [self.b.values[node] for node in self.placeholders]
        return Procedure(inputs, self.symbols.sources, self.b.operations, outputs)

    def value(self, node: Node) -> object:
        if node not in self.b.values:
            outer, self.b.node = getattr(self.b, "node", node), node
            self.b.values[node] = self._translate(node)
            self.b.node = outer
        return self.b.values[node]

    def _input(self, node: Node, position: int, frozen: bool) -> object:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt):
            return self.symbols.size(example)
        buffer = self.symbols.buffer(node.name, example)
        if buffer is None:
            return Object(node.name, kind_of(example), position)
        buffer.input, buffer.frozen = position, frozen
        if buffer.view.is_constant:
            self.b.constant_nodes.add(node)
        return buffer.view

    def _attribute(self, node: Node) -> object:
        value = schemas.attribute(self.module, node)
        buffer = self.symbols.buffer(node.name, value)
        if buffer is None:
            return value
        buffer.recipe = Recipe(torch.Tensor.detach, (value,))
        return buffer.view

    def _translate(self, node: Node) -> object:
        if node.op == "get_attr":
            return self._attribute(node)
        if schemas.is_write_back(node):
            return self.value(schemas.operand(node))
        example = node.meta.get("val")
        is_size = isinstance(example, torch.SymInt) or node.target in SIZE_QUERIES
        if is_size and isinstance(example, int | torch.SymInt):
            size = self.symbols.size(example)
            if size is not None:
                return size
        args, kwargs = schemas.arguments(node, self.value)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            assert isinstance(args[1], int | slice)
            return args[0][args[1]]
        if not self._is_transparent(node, (args, kwargs)):
            return self._call(node)
        key = call_key(node.target, args, kwargs)
        result = self.available.find(key, self.b.clock)
        if result is None or not self._has_all_that_is_used(node, result):
            result = self._lower(node, args, kwargs)
            self.available.add(key, result, self.b.clock)
        return result

    def _is_transparent(self, node: Node, arguments: object) -> bool:
        """Whether it is a pure function from views and numbers to views."""
        if not schemas.is_pure(node) or schemas.sees_storage(node):
            return False
        if any(map(_is_opaque, all_leaves(arguments))):
            return False
        results = [x for x in all_leaves(new_results(self.b, node)) if x is not None]
        return bool(results) and all(isinstance(result, View) for result in results)

    def _has_all_that_is_used(self, node: Node, result: object) -> bool:
        if not isinstance(result, list | tuple):
            return True
        pairs = enumerate(zip(result, node.meta["val"]))
        left_out = (i for i, (item, example) in pairs if item is None and example is not None)
        return not any(map(self.b.uses, left_out))

    def _lower(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        lowering, expected = self.b.target.lowerings.get(node.target), new_results(self.b, node)
        if lowering is None or not lowering.free:
            if folding.is_foldable(self.b, (args, kwargs), expected):
                return expected if folding.fold(self.b, node, expected) else self._call(node)
            is_empty = any(isinstance(x, View) and 0 in x.shape for x in (*args, expected))
            if not self.b.target.has_aten and all(0 in x.shape for x in leaves(expected, View)):
                return expected
            if lowering is None or is_empty:
                return self._call(node)
        try:
            result = _matching(lowering.function(self.b, *args, **kwargs), expected)
            if self._has_all_that_is_used(node, result):
                check_numbers(self.b, args, kwargs, expected)
                return result
        except Unsupported:
            pass
        return self._call(node)

    def _call(self, node: Node) -> object:
        if not self.b.target.has_aten:
            raise NoKernelError(node)
        return call_on_host(self.b, node, self.aliasing, self.written_inputs)


def _is_opaque(value: object) -> bool:
    return value.kind is object if isinstance(value, Object) else isinstance(value, torch.Tensor)


def _matching(result: object, expected: object) -> object:
    """The result, with its sizes spelled as in eager's."""
    if isinstance(expected, list | tuple):
        assert isinstance(result, Sequence)
        return [_matching(*pair) for pair in zip(result, expected, strict=True)]
    if result is None or not isinstance(expected, View):
        return None
    assert isinstance(result, View)
    same_sizes = list(map(hint, result.shape)) == list(map(hint, expected.shape))
    if result.dtype is not expected.dtype or not same_sizes:
        raise Unsupported
    return result if result.shape == expected.shape else replace(result, shape=expected.shape)
