"""Lowers calls whose sizes are fixed, straight from the ops that they ran."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from graphtap.errors import CheckFailedError, GraphtapError
from graphtap.graph import Node, Value
from graphtap.graph.interpreter import Interpreter
from graphtap.graph.trees import leaves, map_tree
from graphtap.lowering import scalars
from graphtap.lowering.calls import calls_to_lower, is_about_numbers, ops_of
from graphtap.lowering.functionaliser import Functionaliser, Slot
from graphtap.lowering.layouts import Layouts
from graphtap.lowering.numbers import Number, Prologue
from graphtap.lowering.segment import Segment
from graphtap.lowering.writes import LoweringError, rule_of
from graphtap.signals import reraise_interrupt


class StaticLowering(Interpreter[Any]):
    """`env` holds a tensor under the first value of its object."""

    def __init__(self, segment: Segment, examples: Sequence[object], layouts: Layouts) -> None:
        super().__init__({})
        self.segment, self.layouts = segment, layouts
        self.functionaliser = Functionaliser(layouts, self.operand)
        self.prologue = Prologue(len(examples))
        self.arguments: dict[fx.Node, Number] = {}  # what each placeholder is given
        self._placeholders: dict[str, fx.Node] = {}
        for value, example, code in zip(segment.inputs, examples, self.prologue.parameters):
            given = Number(example, code)
            if value.is_tensor:
                slot = self.functionaliser.input(value.name, self.describe(value, given))
                self.arguments[slot.node] = given
                self.env.setdefault(value.first, self.admit(slot))
            else:
                self.env[value] = given

    def describe(self, value: Value, given: Number) -> Tensor:
        """The fake tensor for an input."""
        require_recorded_layout(value, given.example)
        return self.layouts.like(given.example)

    def admit(self, slot: Slot) -> object:
        """What `env` holds for an input tensor."""
        return slot

    def slot_of(self, value: Value) -> Slot:
        slot: Slot = self.look_up(value)
        return slot

    def look_up(self, leaf: object) -> Any:
        return self.env[leaf.first] if type(leaf) is Value else leaf

    def operand(self, number: object) -> fx.Node:
        """The placeholder for a number or a generator."""
        if type(number) is not Number:
            raise LoweringError(f"an op takes a {type(number).__name__}")
        if number.code not in self._placeholders:
            self.prologue.pin_type(number)
            name = "generator" if isinstance(number.example, torch.Generator) else "number"
            node = self.functionaliser.placeholder(
                name, number.example if number.symbolic is None else number.symbolic
            )
            self._placeholders[number.code], self.arguments[node] = node, number
        return self._placeholders[number.code]

    def calls(self, nodes: Iterable[Node]) -> Iterable[Node]:
        return calls_to_lower(nodes)

    def call(self, node: Node) -> None:
        top = node.outputs[0].node if node.outputs else node
        origin: dict[str, object] = {"call": top.name, "module": node.module, "source": node.source}
        self.functionaliser.origin = origin
        try:
            if node.kind == "check":
                self.check(node)
            elif is_about_numbers(node):
                self.compute(node)
            else:
                self.lower_ops(node)
        except GraphtapError as error:
            place = error.place or node.source
            raise type(error)(error.cause, place=place, remedy=error.remedy) from None
        except Exception as error:  # eager would raise too, or torch has no meta function for an op
            reraise_interrupt(error)
            cause = f"{node.name} cannot be lowered: {type(error).__name__}: {error}"
            raise LoweringError(cause, place=node.source) from error

    def store(self, value: Value, result: object) -> None:
        self.env[value.first] = result

    def item(self, result: Any, key: object) -> object:
        return result[key]

    def require_length(self, result: Sized, template: Sized) -> None:
        if len(result) != len(template):
            cause = f"a call gave {len(template)} results when recorded, and now {len(result)}"
            raise CheckFailedError(cause)

    # Numbers

    def check(self, call: Node) -> None:
        number, expected = map_tree(self.look_up, call.args)
        try:
            call.target(example_of(number), expected)
        except CheckFailedError as error:
            raise CheckFailedError(error.cause, place=call.source, remedy=error.remedy) from None
        if type(number) is Number:
            self.pin(number)

    def pin(self, number: Number) -> None:
        self.prologue.pin(number)

    def compute(self, call: Node) -> None:
        args, kwargs = map_tree(self.look_up, (call.args, call.kwargs))
        result = call.target(*map_tree(example_of, args), **map_tree(example_of, kwargs))
        if not leaves((args, kwargs), Number):
            self.bind(call.result, result)
        elif type(call.result) is Value:
            self.env[call.result] = self.prologue.call(call.target, args, kwargs, result)
        else:
            whole = self.prologue.call(call.target, args, kwargs, result)
            self.bind(
                call.result, [Number(item, f"{whole.code}[{i}]") for i, item in enumerate(result)]
            )

    # Tensors

    def lower_ops(self, call: Node) -> None:
        ops = ops_of(call)
        for op, (target, args, kwargs) in zip(ops, self._with_values(call, ops)):
            if op.kind == "constant":
                self.env[op.result] = self.segment.literals[op.result]
                continue
            args, kwargs = (
                map_tree(self.look_up, args),
                map_tree(self.look_up, kwargs) if kwargs else kwargs,
            )
            # It handed its input back.
            if rule_of(target).kind == "view" and op.outputs and op.outputs[0].same:
                continue
            slots = self.functionaliser.add(
                target, args, kwargs, partial(map_tree, self._fake, op.result)
            )
            for value, slot in zip(
                op.result if isinstance(op.result, (tuple, list)) else [op.result], slots
            ):
                if type(value) is Value:
                    self.env[value.first] = slot

    def _with_values(self, call: Node, ops: Sequence[Node]) -> list[scalars.Call]:
        """Each op, with the call's numbers and generator as Values."""
        calls = [(op.target, op.args, op.kwargs) for op in ops]
        others = [value for value in call.inputs if not value.is_tensor] if call.inner else []
        if not others:
            return calls
        if not (numbers := scalars.numbers_of(call)):
            return list(
                map_tree(
                    lambda leaf: others[0] if isinstance(leaf, torch.Generator) else leaf, calls
                )
            )
        if any(
            type(example_of(self.look_up(number))) is not type(number.sample) for number in numbers
        ):
            raise LoweringError("a number is not of the type that it had when recorded")
        if (placed := scalars.with_numbers(call)) is None:
            raise LoweringError(f"{call.name} does more with a number than pass it on")
        return placed

    def _fake(self, leaf: object) -> object:
        if type(leaf) is not Value:
            return leaf
        return self.layouts.empty(leaf.shape, leaf.strides or (), leaf.dtype, leaf.device)

    def finish(self) -> None:
        """Add the conditions that have come up along the way to the prologue."""


def example_of(leaf: object) -> Any:
    return leaf.example if type(leaf) is Number else leaf


def require_recorded_layout(value: Value, tensor: Tensor) -> None:
    is_alike = (tensor.shape, tensor.dtype, tensor.device) == (
        value.shape,
        value.dtype,
        value.device,
    )
    strides = zip(value.shape, tensor.stride(), value.strides or ())
    if not is_alike or any(size > 1 and now != then for size, now, then in strides):
        raise LoweringError(f"{value.name} is not laid out as it was when recorded")
