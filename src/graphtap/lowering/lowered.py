"""A segment as a pure ATen graph, with what it takes to call that graph in the segment's place."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor, fx

from graphtap.graph import Value
from graphtap.lowering.calls import calls_to_lower, is_symbolic
from graphtap.lowering.layouts import StaticLayouts
from graphtap.lowering.segment import Segment
from graphtap.lowering.static import StaticLowering
from graphtap.lowering.writes import LoweringError


@dataclass(eq=False)
class Wrapper:
    """The Python around a lowered graph: it tests the inputs' sizes, and computes numbers."""

    code: str | None  # None if none is needed
    names: dict[str, object]  # that the code reads

    def around(self, compiled: Callable[..., object]) -> Callable[..., Any]:
        """From the segment's inputs to its outputs, or to None where the graph does not hold for
        them.
        """
        if self.code is None:
            return compiled
        namespace = self.names | {"plan": compiled, "without_autocast": torch._C._DisableAutocast}
        exec(self._bytecode, namespace)
        return cast(Callable[..., object], namespace.pop("linked"))

    @cached_property
    def _bytecode(self) -> CodeType:
        return compile(self.code or "", "<graphtap segment>", "exec")


@dataclass(eq=False)
class Lowered:
    """Each node of `module` has `val` in its meta, and the `call`, `module` and `source` that it
    comes from.
    """

    module: fx.GraphModule
    examples: list[object]  # for the module's placeholders
    sources: list[int | None]  # for each placeholder, its position among the segment's inputs
    wrapper: Wrapper

    def link(self, compiled: Callable[..., object]) -> Callable[..., Any]:
        return self.wrapper.around(compiled)


def lower(segment: Segment, examples: Sequence[object]) -> Lowered:
    """`examples` has an object for each of the segment's inputs.

    Only the result's `examples` refers to them.
    """
    require_ordinary(segment, examples)
    with undisturbed():
        lowering = _lowering_for(segment, examples)
        lowering.run(segment.nodes)
        module = lowering.functionaliser.finish(
            [lowering.slot_of(value) for value in segment.outputs if value.is_tensor]
        )
        lowering.finish()
    return wrapped(lowering, module, module.graph.find_nodes(op="placeholder"), examples)


def require_ordinary(segment: Segment, examples: Sequence[object]) -> None:
    for value, example in zip(segment.inputs, examples, strict=True):
        if value.is_tensor and not is_ordinary(example):
            raise LoweringError(f"{value.name} is not an ordinary strided tensor")


def wrapped(
    lowering: StaticLowering,
    module: fx.GraphModule,
    placeholders: Sequence[fx.Node],
    examples: Sequence[object],
    more_results: Sequence[str | None] = (),
) -> Lowered:
    """`more_results` follow the segment's outputs. Each is code, or None for the module's next."""
    segment, prologue = lowering.segment, lowering.prologue
    given = [lowering.arguments[node] for node in placeholders]
    positions = {code: i for i, code in enumerate(prologue.parameters)}
    written = [
        positions[lowering.arguments[node].code] for node in lowering.functionaliser.written()
    ]
    _refuse_aliases(segment.inputs, examples, written)
    results = [
        None if value.is_tensor else prologue.code(lowering.look_up(value))
        for value in segment.outputs
    ]
    results += more_results
    # The casts are in the graph already, and ops inside a call that autocast left alone must stay
    # so.
    code = prologue.source([number.code for number in given], results, bool(segment.mode.autocast))
    sources = [positions.get(number.code) for number in given]
    words = set(re.findall(r"\w+", code or ""))
    names = {name: thing for name, thing in prologue.namespace.items() if name in words}
    return Lowered(module, [number.example for number in given], sources, Wrapper(code, names))


def needs_symbols(segment: Segment) -> bool:
    if segment.differentiated is not None:
        return True
    varies = any(value.is_tensor and value.varies for value in segment.inputs)
    return varies or any(map(is_symbolic, calls_to_lower(segment.nodes)))


def _lowering_for(segment: Segment, examples: Sequence[object]) -> StaticLowering:
    if not needs_symbols(segment):
        return StaticLowering(segment, examples, StaticLayouts())
    from graphtap.lowering.symbolic import SymbolicLowering  # it imports sympy and Dynamo

    return SymbolicLowering(segment, examples)


@contextmanager
def undisturbed() -> Iterator[None]:
    # Fake tensors log a traceback for each op that they cannot follow, which here only means
    # calling it as it is.
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            yield
    finally:
        log.disabled = was_disabled


def is_ordinary(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return torch._C._has_storage(tensor) and not (
        tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )


def _refuse_aliases(inputs: list[Value], examples: Sequence[Any], written: list[int]) -> None:
    """The graph takes its inputs to be apart, so a write to one would not show in another."""
    if not written:
        return
    objects = {value.first: example for value, example in zip(inputs, examples) if value.is_tensor}
    sharing: dict[int, list[Value]] = {}
    for value, tensor in objects.items():
        sharing.setdefault(tensor.untyped_storage()._cdata, []).append(value)
    for i in written:
        target = inputs[i].first
        for other in sharing[examples[i].untyped_storage()._cdata]:
            if other is not target:
                raise LoweringError(f"{target.name} is written, and {other.name} views its memory")
