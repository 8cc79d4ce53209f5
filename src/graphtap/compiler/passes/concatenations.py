"""Turns each concatenation into a loop for each piece, which can fuse with the piece's producer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphtap.compiler.ir.expressions import cast
from graphtap.compiler.ir.operations import Concatenation, Loop, Operation, Procedure
from graphtap.compiler.ir.sizes import Size


def expand_concatenations(procedure: Procedure) -> Procedure:
    operations: list[Operation] = []
    for operation in procedure.operations:
        if isinstance(operation, Concatenation):
            operations += _loops(operation)
        else:
            operations.append(operation)
    return replace(procedure, operations=operations)


def _loops(concatenation: Concatenation) -> Iterator[Loop]:
    output, dim = concatenation.output, concatenation.dim
    start: Size = 0
    for piece in concatenation.pieces:
        yield Loop.storing(output.narrow(dim, start, piece.shape[dim]), cast(piece, output.dtype))
        start += piece.shape[dim]
