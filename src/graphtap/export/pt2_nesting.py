"""Moves the blocks of an exported program into `torch.cond` and `torch.while_loop`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from graphtap.export import naming
from graphtap.export.blocks import Block, Body, Cond, Loop, Wire, blocks_of, by_block
from graphtap.export.dimensions import Dimensions
from graphtap.export.interface import Interface
from graphtap.export.numbers import SYMBOLIC
from graphtap.export.owners import owners_of

aten, higher_order = torch.ops.aten, torch.ops.higher_order


class _Graph:
    """An fx graph while it is filled. It knows what is outside by its wire or its node."""

    def __init__(self, module: torch.nn.Module | None = None) -> None:
        self.graph, self.module = fx.Graph(), module or torch.nn.Module()
        self.nodes: dict[object, fx.Node] = {}

    def placeholder(self, key: object, val: object) -> None:
        self.nodes[key] = self.graph.placeholder(f"arg{len(self.nodes)}")
        self.nodes[key].meta["val"] = val

    def call(self, target: Callable[..., object], *args: Any, val: object = None) -> fx.Node:
        node = self.graph.call_function(target, args)
        node.meta["val"] = val
        return node

    def attribute(self, name: str, inner: _Graph, results: Any) -> fx.Node:
        inner.graph.output(results)
        self.module.add_module(name, fx.GraphModule(inner.module, inner.graph))
        return self.graph.get_attr(name)


class _Nesting:
    def __init__(self, exported: ExportedProgram, interface: Interface, body: Body) -> None:
        self._exported, self._interface, self._body = exported, interface, body
        ops = {op.name: op for op in exported.graph.nodes}
        given = [ops[str(name)] for name in exported.graph_signature.user_inputs]
        self._inputs = by_block(body, given, "inputs")
        self._outputs = by_block(body, exported.graph.output_node().args[0], "outputs")
        self._weights = [
            op for op in exported.graph.find_nodes(op="placeholder") if op not in given
        ]
        self._ops = self._ops_by_block()
        self._vals: dict[object, Any] = {weight: weight.meta["val"] for weight in self._weights}
        self._count = 0

    def _ops_by_block(self) -> dict[Block, list[fx.Node]]:
        found: dict[Block, list[fx.Node]] = {block: [] for block in self._inputs}
        for op, block in owners_of(self._exported.graph, self._inputs).items():
            if op.op == "call_function":
                op.meta.get("custom", {}).pop(naming.BLOCK, None)
                found[block].append(op)
        return found

    def nest(self) -> None:
        exported, interface = self._exported, self._interface
        top, first = _Graph(exported.graph_module), next(iter(self._inputs))
        signature, count = exported.graph_signature, len(interface.inputs)
        for op in (*self._weights, *self._inputs[first][:count]):
            top.nodes[op] = top.graph.node_copy(op)
        held = {spec.target: spec.arg.name for spec in signature.input_specs}
        by_name = {op.name: op for op in self._weights}
        state = [by_name[held[interface.keys[value]]] for value in interface.carried.values()]
        tensors = {}
        for (value, wire, _), op in zip(first.inputs, (*self._inputs[first][:count], *state)):
            tensors[value] = top.nodes[wire] = top.nodes[op]
            self._vals[wire] = op.meta["val"]
        results = self._fill(top, self._body)
        count = len(interface.results)
        for value, result in zip(interface.written, results[count:]):
            top.call(aten.copy_.default, tensors[value], result, val=tensors[value].meta["val"])
        top.graph.output(tuple(results[:count]))
        self._replace_graph(top.graph, results[:count])

    def _replace_graph(self, graph: fx.Graph, results: list[fx.Node]) -> None:
        exported, count = self._exported, len(self._interface.inputs)
        signature, call = exported.graph_signature, exported.module_call_graph[0].signature
        assert call is not None and call.forward_arg_names is not None
        wires = "|".join(call.forward_arg_names[count:])
        exported._guards_code[:] = [
            code
            for code in exported._guards_code
            if not (wires and re.search(f"'({wires})'", code))
        ]
        exported.graph_module.graph = graph
        for symbol in exported.range_constraints.keys() - _symbols_in(exported.graph_module):
            del exported.range_constraints[symbol]  # or loading warns of it
        del signature.input_specs[len(self._weights) + count :]
        signature.output_specs[:] = [
            OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(op.name), None) for op in results
        ]
        call.forward_arg_names = call.forward_arg_names[:count]
        call.in_spec = pytree.tree_structure(((0,) * count, {}))
        call.out_spec = pytree.tree_structure(self._interface.as_returned(range(len(results))))
        exported.example_inputs = tuple(self._interface.examples()), {}

    def _fill(self, into: _Graph, body: Body) -> list[fx.Node]:
        for step in body.steps:
            if isinstance(step, Block):
                self._block(into, step)
            else:
                self._cond(into, step) if isinstance(step, Cond) else self._loop(into, step)
        return [into.nodes[wire] for wire in body.results]

    def _block(self, into: _Graph, block: Block) -> None:
        given = [into.nodes[each.wire] for each in block.inputs]
        copies: dict[Any, fx.Node] = into.nodes | dict(zip(self._inputs[block], given))
        if block is not next(iter(self._inputs)):
            self._require_sizes(into, block, given)
        for op in self._ops[block]:
            for attribute in (each for each in op.all_input_nodes if each.op == "get_attr"):
                name = str(attribute.target)
                into.module.add_module(name, self._exported.graph_module.get_submodule(name))
                copies[attribute] = into.graph.get_attr(name)
            copies[op] = into.graph.node_copy(op, copies.__getitem__)
        for output, op in zip(block.outputs, self._outputs[block]):
            into.nodes[output.wire], self._vals[output.wire] = copies[op], op.meta["val"]

    def _require_sizes(self, into: _Graph, block: Block, given: list[fx.Node]) -> None:
        """What tracing assumed of a block's inputs, which the module checks only of its own."""
        dimensions = Dimensions(self._interface, self._exported, block)
        tracer = fx.proxy.GraphAppendingTracer(into.graph)
        symbols: dict[sympy.Symbol, tuple[fx.Node, int]] = {}
        start, conditions = len(into.graph.nodes), dimensions.conditions()
        for index, dim, size in dimensions.open_places():
            is_first = isinstance(size, sympy.Symbol) and size not in symbols
            symbol = size if is_first else sympy.Symbol(f"size{len(symbols)}", integer=True)
            symbols[symbol] = given[index], dim
            conditions += [] if is_first else [sympy.Eq(symbol, size, evaluate=False)]
        for condition in (each for each in conditions if each.free_symbols <= symbols.keys()):
            sizes = {
                symbol: fx.Proxy(into.call(aten.sym_size.int, *symbols[symbol]), tracer)
                for symbol in condition.free_symbols
            }
            holds = sympy_interp(PythonReferenceAnalysis, sizes, condition)
            message = f"the file holds only where {dimensions.show(condition)}"
            into.call(aten._assert_scalar.default, holds.node, message)
        vals = {op: own.meta["val"] for op, own in zip(given, self._inputs[block])}
        for op in list(into.graph.nodes)[start:]:  # the format wants the type of each number
            if op.target is not aten._assert_scalar.default:
                args = fx.node.map_arg(op.args, lambda arg: vals.get(arg, arg.meta["val"]))
                op.meta["val"] = op.target(*args)

    def _captured(self, step: Cond | Loop, into: _Graph) -> list[object]:
        """The wires and the weights from outside that its blocks use."""
        blocks = [block for body in step.bodies for block in blocks_of(body)]
        used: list[object] = [each.wire for block in blocks for each in block.inputs]
        used += [arg for block in blocks for op in self._ops[block] for arg in op.all_input_nodes]
        return [key for key in dict.fromkeys(used) if key in into.nodes]

    def _subgraph(self, keys: Iterable[object]) -> _Graph:
        inner = _Graph()
        for key in keys:
            inner.placeholder(key, self._vals[key])
        return inner

    def _cond(self, into: _Graph, cond: Cond) -> None:
        captured, arms = self._captured(cond, into), []
        self._count += 1
        for name, body in zip(
            (f"true_graph_{self._count}", f"false_graph_{self._count}"), cond.bodies
        ):
            inner = self._subgraph(captured)
            arms.append(into.attribute(name, inner, tuple(self._fill(inner, body))))
        operands = tuple(into.nodes[key] for key in captured)
        op = into.call(higher_order.cond, into.nodes[cond.predicate], *arms, operands)
        self._unpack(into, op, cond.outputs, cond.bodies[0].results)

    def _loop(self, into: _Graph, loop: Loop) -> None:
        """The predicate is the first of what the loop carries."""
        captured, flag = self._captured(loop, into), Wire(loop.predicate.type)
        self._count += 1
        prefix, initial = f"while_loop_{{}}_graph_{self._count}", [loop.predicate, *loop.initial]
        parameters = [flag, *loop.parameters]
        self._vals |= {wire: self._val_of(wire, like) for wire, like in zip(parameters, initial)}
        test, body = (self._subgraph([*parameters, *captured]) for _ in range(2))
        goes_on = test.call(aten.clone.default, test.nodes[flag], val=self._vals[flag])
        graphs = (
            into.attribute(prefix.format("cond"), test, goes_on),
            into.attribute(prefix.format("body"), body, tuple(self._fill(body, loop.bodies[0]))),
        )
        operands = [tuple(into.nodes[key] for key in keys) for keys in (initial, captured)]
        op = into.call(higher_order.while_loop, *graphs, *operands)
        self._unpack(into, op, [Wire(flag.type), *loop.outputs], initial)

    def _unpack(self, into: _Graph, op: fx.Node, wires: list[Wire], likes: list[Wire]) -> None:
        op.meta["val"] = tuple(map(self._val_of, wires, likes))
        for i, (wire, val) in enumerate(zip(wires, op.meta["val"])):
            into.nodes[wire], self._vals[wire] = into.call(operator.getitem, op, i, val=val), val

    def _val_of(self, wire: Wire, like: Wire) -> object:
        """A fake tensor of the wire's type, with the sizes of `like` where they are the same."""
        val = self._vals[like]
        with val.fake_mode as mode:
            shape = [
                own if size == other else size if type(size) is int else _new_size(mode)
                for size, other, own in zip(wire.type.shape, like.type.shape, val.shape)
            ]
            return val.new_empty(shape)


def _symbols_in(module: torch.nn.Module) -> set[sympy.Symbol]:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    vals = pytree.tree_leaves([op.meta.get("val") for graph in graphs for op in graph.nodes])
    return set(free_symbols([val for val in vals if isinstance(val, (torch.Tensor, *SYMBOLIC))]))


def _new_size(mode: Any) -> object:
    size = mode.shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def nest(exported: ExportedProgram, interface: Interface) -> None:
    """Changes the program in place, if its graph has regions."""
    if interface.body:
        _Nesting(exported, interface, interface.body).nest()
