"""Which of its operands a loop could write a result over."""

from __future__ import annotations

from collections import defaultdict

from graphtap.compiler.ir.operations import Loop
from graphtap.compiler.ir.values import Buffer, View


def overwritable(loop: Loop) -> list[tuple[Buffer, Buffer]]:
    """Pairs of a result and an operand that it reads whole, and only where that result is stored.

    At each position, a loop without a reduction reads everything before it stores anything.
    """
    if any(loop.reduced):
        return []
    reads: dict[Buffer, set[View]] = defaultdict(set)
    for statement in loop.statements:
        for view in statement.sources.values():
            reads[view.buffer].add(view)
    excluded = {*loop.writes, *(x for statement in loop.statements for x in statement.scattered)}
    operands = [views.pop() for x, views in reads.items() if len(views) == 1 and x not in excluded]
    return [
        (statement.output.buffer, operand.buffer)
        for operand in filter(_is_whole, operands)
        for statement in loop.statements
        if _coincide(statement.output, operand)
    ]


def _is_whole(view: View) -> bool:
    return view.offset == 0 and view.is_dense and view.numel == view.buffer.view.span


def _coincide(result: View, operand: View) -> bool:
    is_alike = result.strides == operand.strides and result.dtype is operand.dtype
    return is_alike and _is_whole(result)
