"""Plans that are not the native backend's: a segment's own calls, and what a user's backend
returns.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from graphtap.backends.claims import Compiler
from graphtap.errors import GraphtapError
from graphtap.graph import evaluator
from graphtap.lowering import Segment
from graphtap.runtime.interrupts import interrupts

if TYPE_CHECKING:
    from torch import fx

CompiledSegment = Callable[..., tuple[object, ...] | None]


def as_calls(segment: Segment) -> CompiledSegment:
    calls, given = segment.calls, set(segment.inputs)
    used = {value for call in calls for value in call.inputs} | set(segment.outputs)
    literals = {
        value: segment.literals[value] for value in used - given if value in segment.literals
    }

    def run(*inputs: object) -> tuple[object, ...]:
        env = literals | dict(zip(segment.inputs, inputs))
        evaluator.run(calls, env, segment.mode, keep=segment.outputs)
        return tuple(evaluator.substitute(segment.outputs, env))

    return run


def foreign(
    compiler: Compiler, module: fx.GraphModule, examples: Sequence[object]
) -> Callable[..., tuple[object, ...]]:
    """What a user's backend makes of the module, giving a tuple whatever it returns."""
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    name = getattr(compiler, "__qualname__", type(compiler).__name__)
    with interrupts(held=False):
        compiled = compiler(module, list(examples))
    if not callable(compiled):
        raise GraphtapError(
            f"the backend {name} returned {type(compiled).__name__}", remedy="Return a callable."
        )
    is_boxed = _takes_a_list(compiled)

    def run(*inputs: object) -> tuple[object, ...]:
        result = compiled(list(inputs)) if is_boxed else compiled(*inputs)
        outputs = (
            tuple(result) if isinstance(result, (tuple, list)) else ((result,) if count > 0 else ())
        )
        if len(outputs) != count:
            raise GraphtapError(
                f"the backend {name} gave {len(outputs)} outputs for a graph that has {count}"
            )
        return outputs

    return run


def _takes_a_list(compiled: object) -> bool:
    """aot_autograd's compilers mark such a callable, but the mark gets copied to wrappers that take
    *args.
    """
    code = getattr(compiled, "__code__", None)
    return getattr(compiled, "_boxed_call", False) and not (
        code and code.co_flags & inspect.CO_VARARGS
    )
