"""Builds the blocks of a converted program again, inside MIL's `cond` and `while_loop`."""

from __future__ import annotations

from functools import partial
from typing import Any

from coremltools.converters.mil.mil import Builder, get_new_symbol, types

from graphtap.export.blocks import Block, Body, Cond, Loop, Size, Wire, blocks_of, by_block
from graphtap.export.coreml.copying import Copier, listed


def nested(main: Any, body: Body, inputs: list[Any]) -> list[Any]:
    """Builds in the function that is open, from these inputs, and gives its results."""
    nesting = _Nesting(main, body)
    nesting.wires |= {each.wire: var for each, var in zip(next(blocks_of(body)).inputs, inputs)}
    return nesting.fill(body)


class _Nesting:
    def __init__(self, main: Any, body: Body) -> None:
        self._copier = Copier(main)
        self._inputs = by_block(body, main.inputs.values(), "inputs")
        self._outputs = by_block(body, main.outputs, "outputs")
        self.wires: dict[Wire, Any] = {}

    def fill(self, body: Body) -> list[Any]:
        for step in body.steps:
            if isinstance(step, Block):
                self._block(step)
                continue
            results = self._cond(step) if isinstance(step, Cond) else self._loop(step)
            self.wires |= dict(zip(step.outputs, results))
        return [self.wires[wire] for wire in body.results]

    def _block(self, block: Block) -> None:
        given = {var: self.wires[each.wire] for each, var in zip(block.inputs, self._inputs[block])}
        for (_, wire), var in zip(block.outputs, self._copier.copy(given, self._outputs[block])):
            is_scalar = not wire.type.shape  # coremltools does not keep to their rank
            self.wires[wire] = Builder.reshape(x=var, shape=[1]) if is_scalar else var

    def _results(self, body: Body, flag: Any) -> list[Any]:
        return [_opaque(var, wire, flag) for var, wire in zip(self.fill(body), body.results)]

    def _cond(self, cond: Cond) -> list[Any]:
        flag = self.wires[cond.predicate]
        then, otherwise = (partial(self._results, body, flag) for body in cond.bodies)
        return listed(Builder.cond(pred=_truth(flag), _true_fn=then, _false_fn=otherwise))

    def _loop(self, loop: Loop) -> list[Any]:
        """The predicate is the first of what the loop carries."""
        wires = [loop.predicate, *loop.parameters]

        def goes_on(*parameters: Any) -> Any:
            # coremltools takes each to have the value and the shape that it starts with.
            for var, wire in zip(parameters, wires):
                shape = [get_new_symbol() if isinstance(n, Size) else n for n in wire.type.shape]
                var._sym_val, var._sym_type = None, types.tensor(var.dtype, shape or [1])
            return _truth(parameters[0])

        def body(*parameters: Any) -> list[Any]:
            self.wires |= dict(zip(loop.parameters, parameters[1:]))
            return self._results(loop.bodies[0], parameters[0])

        initial = [Builder.identity(x=self.wires[wire]) for wire in (loop.predicate, *loop.initial)]
        return listed(Builder.while_loop(_cond=goes_on, _body=body, loop_vars=initial))[1:]


def _truth(flag: Any) -> Any:
    return Builder.cast(x=Builder.squeeze(x=flag), dtype="bool")


def _opaque(var: Any, wire: Wire, flag: Any) -> Any:
    """The variable, with a value and open sizes that coremltools cannot know.

    It would take what one arm gives for what the other does.
    """
    if var.sym_val is not None:
        zero = Builder.cast(x=Builder.sub(x=flag, y=flag), dtype=types.builtin_to_string(var.dtype))
        var = Builder.add(x=var, y=zero)
    is_fixed = [not isinstance(size, Size) for size in wire.type.shape]
    if all(is_fixed):
        return Builder.identity(x=var)
    end = Builder.add(x=Builder.shape(x=var), y=Builder.sub(x=flag, y=flag))
    masks = {"begin_mask": [True] * var.rank, "end_mask": is_fixed}
    return Builder.slice_by_index(x=var, begin=[0] * var.rank, end=end, **masks)
