"""Turns each concatenation into a loop for each piece, which can fuse with the piece's producer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphtap.compiler.ir.expressions import cast
from graphtap.compiler.ir.operations import Concatenation, Loop, Operation, Procedure
from graphtap.compiler.ir.sizes import Size, is_static
from graphtap.compiler.target import Target


def expand_concatenations(procedure: Procedure, target: Target) -> Procedure:
    operations: list[Operation] = []
    for operation in procedure.operations:
        if isinstance(operation, Concatenation):
            operations += _copies(operation, target)
        else:
            operations.append(operation)
    return replace(procedure, operations=operations)


def _copies(concatenation: Concatenation, target: Target) -> Iterator[Operation]:
    output, dim = concatenation.output, concatenation.dim
    start: Size = 0
    for piece in concatenation.pieces:
        place = output.narrow(dim, start, piece.shape[dim])
        # Such as the past of a KV cache.
        is_growing_input = piece.buffer.input is not None and not is_static(piece.shape[dim])
        call = target.bulk_copy(piece, place) if is_growing_input else None
        yield call or Loop.storing(place, cast(piece, output.dtype))
        start += piece.shape[dim]
