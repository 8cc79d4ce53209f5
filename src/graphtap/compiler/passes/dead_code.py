"""Removes the operations whose results nothing uses."""

from __future__ import annotations

from dataclasses import replace

from graphtap.compiler.ir.operations import Operation, Procedure, places


def eliminate_dead_code(procedure: Procedure) -> Procedure:
    """An operation that can fail stays, and so does one that writes an input."""
    needed = set(places(procedure.outputs))
    kept: list[Operation] = []
    for operation in reversed(procedure.operations):
        is_used = any(place in needed or place.input is not None for place in operation.writes)
        if is_used or operation.can_fail:
            needed.update(operation.reads)
            kept.append(operation)
    return replace(procedure, operations=kept[::-1])
