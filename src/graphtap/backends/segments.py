"""Hands a segment to a backend in the form that it wants, and makes what comes back callable alike."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphtap.backends.claims import Claim, Compiler
from graphtap.backends.native import compile_graph
from graphtap.errors import GraphtapError
from graphtap.graph import Node, Value, evaluator
from graphtap.lowering import LoweringError, Segment, lower
from graphtap.recorder.interrupts import interrupts

if TYPE_CHECKING:
    from torch import fx

Backend = str | Compiler | Claim
Plan = Callable[..., tuple[Any, ...] | None]

# By name, functions (GraphModule, example_inputs, *, frozen) -> callable. "reference" takes calls, not ATen ops.
BUILT_IN: dict[str, Callable[..., Any]] = {"native": compile_graph}
NAMES = (*BUILT_IN, "reference")
LEVELS = ("aten", "module")


def resolve(backend: Any, level: str = "aten") -> Backend:
    """The backend, if it is one."""
    if level not in LEVELS:
        raise GraphtapError(f"there is no level {level!r}", remedy=f"Use {' or '.join(map(repr, LEVELS))}.")
    if isinstance(backend, Claim) or callable(backend) or (isinstance(backend, str) and backend in NAMES):
        return backend  # type: ignore[no-any-return]
    remedy = f"Use {', '.join(map(repr, NAMES))} or a function (GraphModule, example_inputs) -> callable."
    raise GraphtapError(f"there is no backend {backend!r}", remedy=remedy)


def compile_segment(
    segment: Segment, examples: Sequence[Any], backend: Backend, *, level: str = "aten", frozen: Collection[int] = ()
) -> Plan:
    """A function from the segment's inputs to its outputs, or to None if the plan does not hold for their sizes."""
    if backend == "reference":
        return _reference(segment)
    if level == "module":
        return _by_layer(segment, examples, backend, frozen)
    lowered = lower(segment, examples)
    fixed = [position for position, source in enumerate(lowered.sources) if source in frozen]
    if isinstance(backend, str):
        compiled = BUILT_IN[backend](lowered.module, lowered.examples, frozen=fixed)
    elif isinstance(backend, Claim):
        compiled = _split(lowered.module, lowered.examples, backend, fixed)
    else:
        compiled = _foreign(backend, lowered.module, lowered.examples)
    plan: Plan = lowered.link(compiled)
    return plan


def _reference(segment: Segment) -> Plan:
    calls, given = segment.calls, set(segment.inputs)
    used = {value for call in calls for value in call.inputs} | set(segment.outputs)
    literals = {value: segment.literals[value] for value in used - given if value in segment.literals}

    def run(*inputs: Any) -> tuple[Any, ...]:
        env = literals | dict(zip(segment.inputs, inputs))
        evaluator.run(calls, env, segment.mode, keep=segment.outputs)
        return tuple(evaluator.substitute(segment.outputs, env))

    return run


def _foreign(compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
    """What a user's backend makes of the module, giving a tuple whatever it returns."""
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    name = getattr(compiler, "__qualname__", type(compiler).__name__)
    with interrupts(held=False):
        compiled = compiler(module, list(examples))
    if not callable(compiled):
        raise GraphtapError(f"the backend {name} returned {type(compiled).__name__}", remedy="Return a callable.")
    is_boxed = _takes_a_list(compiled)

    def run(*inputs: Any) -> tuple[Any, ...]:
        result = compiled(list(inputs)) if is_boxed else compiled(*inputs)
        outputs = tuple(result) if isinstance(result, (tuple, list)) else (result,) * (count > 0)
        if len(outputs) != count:
            raise GraphtapError(f"the backend {name} gave {len(outputs)} outputs for a graph that has {count}")
        return outputs

    return run


def _takes_a_list(compiled: Any) -> bool:
    """aot_autograd's compilers mark such a callable, but the mark gets copied to wrappers that take *args."""
    code = getattr(compiled, "__code__", None)
    return getattr(compiled, "_boxed_call", False) and not (code and code.co_flags & inspect.CO_VARARGS)


def _split(module: fx.GraphModule, examples: Sequence[Any], claim: Claim, frozen: Collection[int]) -> Any:
    """The module as a chain of parts, which the claimant and the native backend take in turn."""
    from torch.fx.passes.split_module import split_module

    parts: dict[fx.Node, int] = {}  # odd where claimed
    part = 0
    for node in module.graph.nodes:
        if node.target is operator.getitem:  # a tuple cannot pass between parts
            parts[node] = parts.get(node.args[0], part)
        elif node.op == "call_function":
            part = parts[node] = part + (claim.takes(node.target) != part % 2)
    chain = split_module(module, module, parts.__getitem__, keep_original_order=True)
    fixed = [node for i, node in enumerate(chain.graph.find_nodes(op="placeholder")) if i in frozen]
    for node in chain.graph.find_nodes(op="call_module"):
        piece: Any = chain._modules.pop(node.target)
        output = piece.graph.output_node()
        if is_lone := not isinstance(output.args[0], tuple):  # backends are promised a graph that gives a tuple
            output.args = (output.args,)
            piece.recompile()
        if int(node.target.rpartition("_")[2]) % 2:
            run = _foreign(claim.compiler, piece, _examples_for(piece))
        else:
            kept = [position for position, source in enumerate(node.args) if source in fixed]
            run = compile_graph(piece, _examples_for(piece), frozen=kept)
        vars(chain)[node.target] = (lambda *inputs, run=run: run(*inputs)[0]) if is_lone else run
    return chain.forward


def _examples_for(module: fx.GraphModule) -> list[Any]:
    """Zeros, laid out as the placeholders record."""

    def concrete(number: Any) -> Any:
        return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number

    def example(like: Any) -> Any:
        if not isinstance(like, Tensor):
            return concrete(like)
        shape, strides = ([concrete(n) for n in numbers] for numbers in (like.shape, like.stride()))
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device).zero_()

    return [example(node.meta["val"]) for node in module.graph.find_nodes(op="placeholder")]


def _by_layer(segment: Segment, examples: Sequence[Any], backend: Backend, frozen: Collection[int]) -> Plan:
    from graphtap.formats.layers import by_layer

    if isinstance(backend, str):
        return _unclaimed(segment, examples, frozen, backend)
    calls = by_layer(segment.nodes, segment.outputs)
    if isinstance(backend, Claim):
        return _chain(segment, calls, backend, frozen)
    return _layers(segment, calls, examples, backend)


def _layers(segment: Segment, calls: list[Node], examples: Sequence[Any], compiler: Compiler) -> Plan:
    """The placeholders are only those inputs that the calls name: a module brings its own parameters."""
    from graphtap.formats.fx import Builder

    named = [*(value for call in calls for value in call.inputs), *segment.outputs]
    made = {value for call in calls for value in call.outputs}
    used = {alias for value in named if value not in made for alias in (value, value.same)}
    positions = [position for position, value in enumerate(segment.inputs) if value in used]
    held = _held_by_modules(segment, calls, examples)
    builder = Builder(segment.mode, segment.literals)
    builder.take(segment.inputs[position] for position in positions)
    builder.add(calls)
    compiled = _foreign(compiler, builder.finish(tuple(segment.outputs), ""), [examples[i] for i in positions])

    def run(*inputs: Any) -> tuple[Any, ...] | None:
        if any(table.get(key) is not inputs[position] for position, table, key in held):
            return None  # the program now uses another module of the same form
        return compiled(*[inputs[position] for position in positions])

    return run


def _held_by_modules(segment: Segment, calls: list[Node], examples: Sequence[Any]) -> list[tuple[int, Any, str]]:
    """Where the modules keep each input that they use without being passed it."""
    positions = {value: position for position, value in enumerate(segment.inputs) if value.is_tensor}
    held = []
    for call in calls:
        if isinstance(module := call.target, torch.nn.Module):
            tables = vars(module), module._parameters, module._buffers
            places = {id(item): (table, key) for table in tables for key, item in table.items()}
            used = {value for node in call.inner for value in node.inputs if value in positions}
            for value in used.difference(call.inputs):
                if id(examples[positions[value]]) not in places:
                    raise LoweringError(f"the module {call.name} uses {value.name}, which is not its attribute")
                held.append((positions[value], *places[id(examples[positions[value]])]))
    return held


def _unclaimed(segment: Segment, examples: Sequence[Any], frozen: Collection[int], name: str = "native") -> Plan:
    """Native kernels are invisible to autograd, so calls that it has to see are made as they are."""
    needs_grad = any(call.mode.grad and value.requires_grad for call in segment.nodes for value in call.outputs)
    return compile_segment(segment, examples, "reference" if needs_grad else name, frozen=frozen)


def _chain(segment: Segment, calls: list[Node], claim: Claim, frozen: Collection[int]) -> Plan:
    fixed = {segment.inputs[position] for position in frozen}
    present, needed, links = set(segment.nodes), set(segment.outputs), list[_Link]()
    runs = [(claimed, list(run)) for claimed, run in groupby(calls, lambda call: claim.takes(call.target))]
    for claimed, run in reversed(runs):
        nodes = [node for call in run for node in _unfolded(call, present)]
        part = Segment.of(nodes, needed, segment.mode, segment.literals)
        needed.update(part.inputs)
        links.insert(0, _Link(part, run, claim.compiler if claimed else None, fixed))

    def run_links(*inputs: Any) -> tuple[Any, ...]:
        env = dict(zip(segment.inputs, inputs))
        for link in links:
            env.update(zip(link.part.outputs, link.run(evaluator.substitute(link.part.inputs, env))))
        return tuple(evaluator.substitute(segment.outputs, env))

    return run_links


def _unfolded(call: Node, present: set[Node]) -> list[Node]:
    return [node for node in call.inner if node in present] if isinstance(call.target, torch.nn.Module) else [call]


class _Link:
    """One part of a chain. It is compiled when first run, since only then are there inputs to show its backend."""

    def __init__(self, part: Segment, calls: list[Node], compiler: Compiler | None, fixed: set[Value]) -> None:
        self.part, self._calls, self._compiler = part, calls, compiler
        self._frozen = [position for position, value in enumerate(part.inputs) if value in fixed]
        self._plan: Plan | None = None

    def run(self, inputs: list[Any]) -> tuple[Any, ...]:
        if self._plan is None and self._compiler:
            self._plan = _layers(self.part, self._calls, inputs, self._compiler)
        elif self._plan is None:
            self._plan = _unclaimed(self.part, inputs, self._frozen)
        outputs = self._plan(*inputs)
        # Earlier parts have run, so it is too late to decline these sizes.
        return _reference(self.part)(*inputs) or () if outputs is None else outputs
