"""Rows for clocks, and for other calls that measure the process."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Iterator

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.graph import Graph, Node, Value, Varies
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import row
from graphtap.monitor.state.builder import KEEP_OUT
from graphtap.monitor.state.numbers import Pending
from graphtap.monitor.state.steps import source_at

_CLOCKS = "time perf_counter monotonic process_time"


@row(of=time, named=_CLOCKS)
@row(of=time, named=" ".join(f"{name}_ns" for name in _CLOCKS.split()))
def _reads_clock(context: Context, call: Call) -> Pending:
    """A replay reads it again, in its place among the calls."""

    def follow(result: object) -> object:
        value = _measurement(context, call, result)
        context.builder.clock_reads.add(value.node)
        return context.numbers.result(value)

    if context.builder.recorder.open:
        return _must_be_unused(context, call)  # a Function's forward is replayed as one call
    return follow if context.builder.strict else None


@row(gc.collect)
def _must_be_unused(context: Context, call: Call) -> Pending:
    """A replay would measure something else, so it serves only if nothing comes of the result."""
    builder, function = context.builder, call.function
    pure(context, call)
    name, place = f"{function.__module__}.{function.__name__}", source_at(_C.user_position())

    def refusal() -> NotReplayableError:
        cause = f"the program calls {name}, and uses what that measures"
        return NotReplayableError(cause, place=place, remedy=KEEP_OUT)

    def require_unused(first: Value) -> None:
        builder.unwanted[first] = refusal
        for node in _users(builder.recorder.graph, first):
            if node.kind == "check" or node.inner or any(v.is_tensor for v in node.inputs):
                raise refusal()
            builder.unwanted |= dict.fromkeys(node.outputs, refusal)

    def follow(result: object) -> object:
        value = _measurement(context, call, result)
        builder.at_end.append(functools.partial(require_unused, value))
        return context.numbers.result(value)

    return follow if builder.strict else None


def _measurement(context: Context, call: Call, result: object) -> Value:
    again = functools.partial(call.function, *call.args, **call.kwargs)
    value: Value = context.builder.recorder.compute(again, (), result, Varies.WITH_DATA)
    value.node.marks |= {"opaque"}
    return value


def _users(graph: Graph, first: Value) -> Iterator[Node]:
    """The calls that depend on the value."""
    derived = {first}
    for node in (node for outer in graph.nodes for node in (outer, *outer.walk())):
        if not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
            yield node
