"""Multiplies all steps of a sequence by a recurrent loop's weight at once, to read it only once."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from torch.fx import Node

from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.schemas import is_view, operand
from graphtap.compiler.ir.expressions import load
from graphtap.compiler.ir.sizes import Size, hint
from graphtap.compiler.ir.values import View

Multiply: TypeAlias = Callable[[Builder, View, View], View]

FEWEST_STEPS = 4
MOST_ROWS = 4  # with more in a step, arithmetic takes longer than reading the weight


def note_step(b: Builder, sequence: View, dim: int, index: Size, step: View, taken: int) -> None:
    """Remembers that a matrix is one of a sequence, if the graph takes most of them."""
    length = sequence.shape[dim]
    few_rows = step.ndim == 2 and hint(step.shape[0]) <= MOST_ROWS
    if few_rows and isinstance(length, int) and FEWEST_STEPS <= length <= 2 * taken:
        b.sequences[step] = (sequence.permute((dim, *(d for d in range(3) if d != dim))), index)


def _times_used(node: object) -> int:
    if not isinstance(node, Node):
        return 0
    return max(len(node.users), _times_used(operand(node)) if is_view(node) else 0)


def product_of_step(b: Builder, x: View, weight: View, multiply: Multiply) -> View | None:
    """x @ weight, where x is a step of a sequence, alone or joined to the loop's state."""
    pieces = x.pieces_along(1).views
    which = next((n for n, piece in enumerate(pieces) if piece in b.sequences), None)
    if which is None or len(pieces) > 2:
        return None
    sequence, index = b.sequences[pieces[which]]
    length, rows, depth = sequence.shape
    # A part of a tensor may well be a weight that only this step uses.
    if weight.numel != weight.buffer.view.numel or 2 * _times_used(b.node.args[-1]) < hint(length):
        return None
    weights = [
        weight.narrow(0, n * pieces[0].shape[1], piece.shape[1]) for n, piece in enumerate(pieces)
    ]

    def multiply_all_steps() -> View:
        return multiply(b, b.reshape(sequence, (length * rows, depth)), weights[which])

    all_steps = b.once(("all steps", sequence, weights[which]), multiply_all_steps)
    product = all_steps.narrow(0, index * rows, rows)
    if len(pieces) == 1:
        return product
    return b.pointwise(load(multiply(b, pieces[1 - which], weights[1 - which])) + product)
