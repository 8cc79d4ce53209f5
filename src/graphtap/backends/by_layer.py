"""level="module": hands a backend graphs in which leaf modules are whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import Any

import torch

from graphtap.backends.claims import Claim, Compiler
from graphtap.backends.plans import CompiledSegment, as_calls, foreign
from graphtap.graph import Node, Value, evaluator
from graphtap.lowering import LoweringError, Segment

# Compiles what a backend does not claim.
Rest = Callable[[Segment, Sequence[object], Collection[int]], CompiledSegment]


def compile_layers(
    segment: Segment,
    examples: Sequence[object],
    backend: Compiler | Claim,
    frozen: Collection[int],
    rest: Rest,
) -> CompiledSegment:
    from graphtap.fx.layers import by_layer

    calls = by_layer(segment.nodes, segment.outputs)
    if isinstance(backend, Claim):
        return _chain(segment, calls, backend, frozen, rest)
    return _layers(segment, calls, examples, backend)


def _layers(
    segment: Segment, calls: list[Node], examples: Sequence[object], compiler: Compiler
) -> CompiledSegment:
    """The placeholders are only those inputs that the calls name: a module brings its own
    parameters.
    """
    from graphtap.fx.writer import FxWriter

    named = [*(value for call in calls for value in call.inputs), *segment.outputs]
    made = {value for call in calls for value in call.outputs}
    used = {alias for value in named if value not in made for alias in (value, value.same)}
    positions = [position for position, value in enumerate(segment.inputs) if value in used]
    held = _held_by_modules(segment, calls, examples)
    builder = FxWriter(segment.mode, segment.literals)
    builder.take(segment.inputs[position] for position in positions)
    builder.add(calls)
    compiled = foreign(
        compiler, builder.finish(tuple(segment.outputs), ""), [examples[i] for i in positions]
    )

    def run(*inputs: object) -> tuple[object, ...] | None:
        if any(table.get(key) is not inputs[position] for position, table, key in held):
            return None  # the program now uses another module of the same form
        return compiled(*[inputs[position] for position in positions])

    return run


def _held_by_modules(
    segment: Segment, calls: list[Node], examples: Sequence[object]
) -> list[tuple[int, Any, str]]:
    """Where the modules keep each input that they use without being passed it."""
    positions = {
        value: position for position, value in enumerate(segment.inputs) if value.is_tensor
    }
    held = []
    for call in calls:
        if isinstance(module := call.target, torch.nn.Module):
            tables = vars(module), module._parameters, module._buffers
            places = {id(item): (table, key) for table in tables for key, item in table.items()}
            used = {value for node in call.inner for value in node.inputs if value in positions}
            for value in used.difference(call.inputs):
                if id(examples[positions[value]]) not in places:
                    raise LoweringError(
                        f"the module {call.name} uses {value.name}, which is not its attribute"
                    )
                held.append((positions[value], *places[id(examples[positions[value]])]))
    return held


def _chain(
    segment: Segment, calls: list[Node], claim: Claim, frozen: Collection[int], rest: Rest
) -> CompiledSegment:
    fixed = {segment.inputs[position] for position in frozen}
    present, needed, links = set(segment.nodes), set(segment.outputs), list[_Link]()
    runs = [
        (claimed, list(run))
        for claimed, run in groupby(calls, lambda call: claim.takes(call.target))
    ]
    for claimed, run in reversed(runs):
        nodes = [node for call in run for node in _unfolded(call, present)]
        part = Segment.of(nodes, needed, segment.mode, segment.literals)
        needed.update(part.inputs)
        links.insert(0, _Link(part, run, claim.compiler if claimed else None, fixed, rest))

    def run_links(*inputs: object) -> tuple[object, ...]:
        env = dict(zip(segment.inputs, inputs))
        for link in links:
            env.update(
                zip(link.part.outputs, link.run(evaluator.substitute(link.part.inputs, env)))
            )
        return tuple(evaluator.substitute(segment.outputs, env))

    return run_links


def _unfolded(call: Node, present: set[Node]) -> list[Node]:
    return (
        [node for node in call.inner if node in present]
        if isinstance(call.target, torch.nn.Module)
        else [call]
    )


class _Link:
    """One part of a chain.

    It is compiled when first run, since only then are there inputs to show its backend.
    """

    def __init__(
        self,
        part: Segment,
        calls: list[Node],
        compiler: Compiler | None,
        fixed: set[Value],
        rest: Rest,
    ) -> None:
        self.part, self._calls, self._compiler, self._rest = part, calls, compiler, rest
        self._frozen = [position for position, value in enumerate(part.inputs) if value in fixed]
        self._plan: CompiledSegment | None = None

    def run(self, inputs: list[object]) -> tuple[Any, ...]:
        if self._plan is None and self._compiler:
            self._plan = _layers(self.part, self._calls, inputs, self._compiler)
        elif self._plan is None:
            self._plan = self._rest(self.part, inputs, self._frozen)
        outputs = self._plan(*inputs)
        # Earlier parts have run, so it is too late to decline these sizes.
        return as_calls(self.part)(*inputs) or () if outputs is None else outputs
