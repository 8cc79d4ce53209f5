"""Lowers a segment together with its backward, on symbolic sizes, and partitions the two.

Autograd itself derives the backward, on the fake tensors that the calls were made on.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import SymInt, Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from graphtap.graph import Node
from graphtap.graph.trees import leaves, map_tree
from graphtap.lowering.lowered import Lowered, require_ordinary, undisturbed, wrapped
from graphtap.lowering.saved import Saved
from graphtap.lowering.segment import Segment
from graphtap.lowering.symbolic import OpLog, SymbolicLowering, hint_of
from graphtap.lowering.writes import LoweringError, rule_of
from graphtap.signals import reraise_interrupt

aten = torch.ops.aten


@dataclass(eq=False)
class Joint:
    """`forward` gives the segment's outputs, then the saved tensors, then some numbers.

    `backward` takes those tensors and numbers and the result's gradient, and gives a gradient for
    each of `saved.reached`.
    """

    forward: Lowered
    backward: fx.GraphModule
    saved: Saved

    def backward_examples(self) -> list[object]:
        return [_example(node.meta["val"]) for node in _placeholders(self.backward.graph)]


def lower_joint(segment: Segment, examples: Sequence[object]) -> Joint:
    require_ordinary(segment, examples)
    with undisturbed():
        lowering = _JointLowering(segment, examples)
        with torch.enable_grad():
            lowering.run(segment.nodes)
        outputs = [lowering.slot_of(value) for value in segment.outputs if value.is_tensor]
        for slot in outputs:
            lowering.functionaliser.read(slot)
        forward_nodes = set(lowering.functionaliser.graph.nodes)
        tangent, gradients = lowering.differentiate()
        module = lowering.functionaliser.finish([*outputs, *map(lowering.slot, gradients.values())])
        lowering.finish()
    return _Partitioner(lowering, module, forward_nodes, tangent).split(examples, list(gradients))


class _JointLowering(SymbolicLowering):
    def may_hide_numbers(self, call: Node) -> bool:
        """Backward needs them too."""
        return not any(fake.requires_grad for fake in self._fakes(call))

    def _fakes(self, call: Node) -> list[Tensor]:
        return leaves(map_tree(self.look_up, (call.args, call.kwargs)), Tensor)

    def differentiate(self) -> tuple[fx.Node, dict[int, Tensor]]:
        """The placeholder for the result's gradient, and the gradients by the input's position."""
        segment = self.segment
        assert segment.differentiated is not None
        result = self.look_up(segment.outputs[segment.differentiated])
        if self.slot(result).root.placeholder or not result.requires_grad:
            raise LoweringError("at some sizes their result is a view of an input")
        wanted: dict[int, Tensor] = {}
        for position, value in enumerate(segment.inputs):
            fake = self.look_up(value) if value.is_tensor else None
            is_new = all(fake is not other for other in wanted.values())
            if fake is not None and fake.requires_grad and is_new:
                fake.grad_dtype = None  # the real input decides what its gradient is cast to
                wanted[position] = fake
        self.functionaliser.origin = {"call": "backward", "module": "", "source": None}
        slot = self.functionaliser.input("tangent", self.layouts.contiguous_like(result))
        log, gradients = self._run_backward(result, [*wanted.values()], self.admit(slot))
        self.add_ops(log)
        found = zip(wanted, gradients)
        return slot.node, {position: each for position, each in found if each is not None}

    def _run_backward(
        self, result: Tensor, wanted: list[Tensor], tangent: Tensor
    ) -> tuple[OpLog, Sequence[Tensor | None]]:
        """As for a call, the C++ of composite ops comes first."""
        for dispatcher in (nullcontext, enable_python_dispatcher):
            try:
                with self.logging_ops(dispatcher) as log:
                    return log, torch.autograd.grad(
                        result, wanted, tangent, retain_graph=True, allow_unused=True
                    )
            except Exception as error:
                reraise_interrupt(error)
                failure = f"their backward fails with {error!r:.160}"
        raise LoweringError(failure)


class _Partitioner:
    """Backward gets what autograd saved. Sizes, and views of activations, it makes again."""

    def __init__(
        self,
        lowering: _JointLowering,
        joint: fx.GraphModule,
        forward_nodes: set[fx.Node],
        tangent: fx.Node,
    ) -> None:
        self._lowering, self._joint = lowering, joint
        self._forward_nodes, self._tangent = forward_nodes, tangent

    def split(self, examples: Sequence[object], reached: list[int]) -> Joint:
        lowering, graph = self._lowering, self._joint.graph
        results = leaves(graph.output_node().args, fx.Node)
        count = len(results) - len(reached)
        outputs, gradients = results[:count], results[count:]

        needed = _ancestors(gradients, stop_at=self._is_handed_over)
        handed = [node for node in graph.nodes if node in needed and self._is_handed_over(node)]
        saved = [node for node in handed if isinstance(node.meta["val"], Tensor)]
        numbers = [node for node in handed if node not in saved]
        if not set(lowering.functionaliser.written()).isdisjoint(map(_viewed, saved)):
            raise LoweringError("their backward needs an input that they overwrite")
        symbols = self._symbols_in(needed, numbers)
        backward = self._module([*saved, *numbers, *symbols, self._tangent], needed, gradients)

        computed = [node for node in saved if node.op != "placeholder"]
        forward, arguments = self._forward([*outputs, *computed])
        codes = [None if node in computed else lowering.arguments[node].code for node in saved]
        codes += map(self._code_of, numbers)
        codes += map(lowering.code_of, symbols)
        visible = {*map(_viewed, outputs), *arguments}
        facts = Saved(
            reached=reached,
            names=[node.name for node in saved],
            exposed=[i for i, node in enumerate(saved) if _viewed(node) in visible],
        )
        return Joint(wrapped(lowering, forward, arguments, examples, codes), backward, facts)

    def _is_handed_over(self, node: fx.Node) -> bool:
        if node.op == "placeholder" or node.target is aten.sym_size.int:
            return node is not self._tangent
        # It stays on the same memory, even if the input is then given other `.data`.
        if _viewed(node).op == "placeholder" and isinstance(node.meta["val"], Tensor):
            return node in self._forward_nodes
        is_cheap = node.op == "get_attr" or _is_view(node) or not leaves(node.meta["val"], Tensor)
        return node in self._forward_nodes and not is_cheap

    def _code_of(self, number: fx.Node) -> str:
        if number.op == "placeholder":
            return self._lowering.arguments[number].code
        return self._lowering.code_of(number.meta["val"])

    def _symbols_in(self, nodes: set[fx.Node], numbers: list[fx.Node]) -> list[SymInt]:
        """A saved tensor may have only a product of sizes, from which a plan cannot tell each."""
        tensors = leaves([node.meta["val"] for node in nodes], Tensor)
        given = [node.meta["val"] for node in numbers]
        symbols = set(free_symbols(tensors)) - {n.node.expr for n in given if type(n) is SymInt}
        shapes = self._lowering.shapes
        made = [shapes.create_symintnode(each, hint=None) for each in sorted(symbols, key=str)]
        return [number for number in made if isinstance(number, SymInt)]

    def _forward(self, results: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
        """It keeps the writes to inputs, and the calls that are made only to draw or to raise."""
        graph = self._joint.graph
        kept = [
            node
            for node in graph.nodes
            if not node.users and (node in self._forward_nodes or node.target is aten.copy_.default)
        ]
        needed = _ancestors([*results, *kept], stop_at=lambda _: False)
        if self._tangent in needed:
            raise LoweringError("their backward writes to one of their tensors")
        inputs = [node for node in _placeholders(graph) if node is not self._tangent]
        return self._module(inputs, needed, results), inputs

    def _module(
        self, inputs: Sequence[fx.Node | SymInt], nodes: set[fx.Node], results: list[fx.Node]
    ) -> fx.GraphModule:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for given in inputs:
            if isinstance(given, fx.Node):
                made = copies[given] = graph.placeholder(given.name)
                made.meta.update(given.meta)
            else:
                made = graph.placeholder(str(given))
                made.meta["val"] = given
        for node in self._joint.graph.nodes:
            if node in nodes and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        vals = tuple(node.meta["val"] for node in results)
        graph.output(tuple(copies[node] for node in results)).meta["val"] = vals
        return _LazyGraphModule(self._joint, graph)


def _placeholders(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def _ancestors(nodes: Iterable[fx.Node], stop_at: Callable[[fx.Node], bool]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if stop_at(node) else node.all_input_nodes
    return found


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return node.op == "call_function" and rule_of(node.target).kind == "view"


def _viewed(node: fx.Node) -> fx.Node:
    """The node that owns its memory."""
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _example(val: object) -> object:
    if not isinstance(val, Tensor):
        return hint_of(val)
    shape, strides = map_tree(hint_of, (list(val.shape), list(val.stride())))
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    return torch.zeros(span, dtype=val.dtype, device=val.device).as_strided(shape, strides)
