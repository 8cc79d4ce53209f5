"""Moves arithmetic on numbers to the front, so that no call of Python comes between two kernels."""

from __future__ import annotations

from dataclasses import replace

from graphtap.compiler.ir.operations import HostCall, Operation, Place, Procedure
from graphtap.compiler.ir.values import Buffer


def hoist_scalar_calls(procedure: Procedure) -> Procedure:
    """Hoists those that read only inputs, constants and each other's results."""
    hoisted: list[Operation] = []
    rest: list[Operation] = []
    results: set[Place] = set()

    def is_ready(place: Place) -> bool:
        is_constant = isinstance(place, Buffer) and place.recipe is not None
        return is_constant or place.input is not None or place in results

    for call in procedure.operations:
        if isinstance(call, HostCall) and call.is_scalar and all(map(is_ready, call.reads)):
            hoisted.append(replace(call, can_fail=False))
            results.update(call.writes)
        else:
            rest.append(call)
    return replace(procedure, operations=hoisted + rest)
