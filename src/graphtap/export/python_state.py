"""Finds what a program reads in Python that will be different on its next call.

No file can follow that.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from torch import Tensor

from graphtap.errors import ExportError
from graphtap.export import dataflow
from graphtap.export.interface import Interface
from graphtap.graph import Node
from graphtap.graph.ir import values_made
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.steps import ANYTHING, Step

_REMEDY = "Pass it in and return the new one, or keep it in a buffer that is changed in place."


class Change(NamedTuple):
    step: Step  # the read
    before: object


def changed(builder: RecordingBuilder, writer: RecordingBuilder | None = None) -> list[Change]:
    """What the call has read and then replaced, or what another call, `writer`, has replaced.

    Each guard is tried again, as the next call would try it.
    """
    writer = writer or builder
    written = {id(effect.step.args[0]) for effect in writer.effects if effect.step.args}
    loaded = {
        tracked.operand: tracked.thing
        for tracked in builder.tracked.values()
        if type(tracked.operand) is Step
    }
    results: dict[Step, object] = {}
    found = []
    for step in builder.guards:
        if any(type(arg) is Step and arg not in results for arg in step.args):
            continue
        args = [results[arg] if type(arg) is Step else arg for arg in step.args]
        is_written = any(id(arg) in written for arg in args)
        try:
            now = results[step] = step.function(*args)
        except Exception:
            found += [Change(step, None)] if is_written else []
            continue
        if not is_written:
            continue
        if step in loaded and now is not loaded[step]:
            written.add(id(now))  # what it holds may be new as well
            found += [Change(step, loaded[step])] if isinstance(now, Tensor) else []
        elif step.expected is ANYTHING:
            written.add(id(now))
        elif id(now) in writer.numbers.followed or not _is_same(now, step.expected):
            # A number that came of the inputs is the same only by chance.
            found.append(Change(step, step.expected))
    return found


def _is_same(now: object, before: object) -> bool:
    return now is before or (type(now) is type(before) and (now == before) is True)


def refuse_what_matters(interface: Interface, builder: RecordingBuilder) -> None:
    """State such as a count of calls may change, provided that no result depends on it."""
    graph = interface.graph
    needed = dataflow.needed_calls(graph, interface.outputs.values())
    readers = {
        value.root: node
        for node in reversed(dataflow.calls_of(graph.nodes))
        if node in needed
        for value in node.inputs
    }
    for value, step in builder.sources.items():
        if not value.is_tensor and value in readers and step.path in builder.hints.varying:
            raise refusal(step, readers[value])
    tensors = {id(tensor): value.root for value, tensor in graph.tensors.items()}
    for step, before in changed(builder):
        if not isinstance(before, Tensor):
            raise refusal(step, None)
        state = tensors.get(id(before))
        if state and (state in readers or state in interface.outputs.values()):
            raise refusal(step, readers.get(state))
    for node in dataflow.calls_of(graph.nodes):
        if node in needed and _is_drawn_in_python(node):
            cause = "the result depends on this number, which Python draws anew on each call"
            raise ExportError(
                cause, place=node.source, remedy="Draw it with torch, or pass it in as a tensor."
            )


def _is_drawn_in_python(node: Node) -> bool:
    """Whether it is a call of one of Python's or numpy's generators."""
    return (
        node.kind == "op"
        and "random" in node.marks
        and not any(value.is_tensor for value in values_made(node))
    )


def refusal(step: Step, reader: Node | None) -> ExportError:
    path = re.sub(r"vars\((.*)\)\['_buffers'\]\['(\w+)'\]", r"\1.\2", step.path)
    cause = f"the program depends on {path}, which is state in Python that each call changes"
    return ExportError(cause, place=(reader and reader.source) or step.source, remedy=_REMEDY)
