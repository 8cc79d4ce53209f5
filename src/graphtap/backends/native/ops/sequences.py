"""A loop that multiplies each step of a sequence by one weight reads that weight once if all steps go together."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Node

from ..builder import Builder
from ..expressions import load
from ..schemas import is_view, operand
from ..sizes import Size, hint
from ..values import View

FEWEST_STEPS = 4
MOST_ROWS = 4  # with more in a step, arithmetic takes longer than reading the weight


def note_step(b: Builder, sequence: View, dim: int, index: Size, step: View, taken: int) -> None:
    """Remembers that a matrix is one of a sequence, if the graph takes most of them."""
    length = sequence.shape[dim]
    few_rows = step.ndim == 2 and hint(step.shape[0]) <= MOST_ROWS
    if few_rows and isinstance(length, int) and FEWEST_STEPS <= length <= 2 * taken:
        b.memo["step", step] = (sequence.permute((dim, *(d for d in range(3) if d != dim))), index)


def _times_used(node: object) -> int:
    if not isinstance(node, Node):
        return 0
    return max(len(node.users), _times_used(operand(node)) if is_view(node) else 0)


def product_of_step(b: Builder, x: View, weight: View, multiply: Callable[[Builder, View, View], View]) -> View | None:
    """x @ weight, where x is a step of a sequence, alone or joined to the loop's state."""
    pieces = x.pieces_along(1)
    which = next((n for n, piece in enumerate(pieces) if ("step", piece) in b.memo), None)
    if which is None or len(pieces) > 2:
        return None
    sequence, index = b.memo["step", pieces[which]]
    length, rows, depth = sequence.shape
    # A part of a tensor may well be a weight that only this step uses.
    if weight.numel != weight.buffer.view.numel or 2 * _times_used(b.node.args[-1]) < length:
        return None
    weights = [weight.narrow(0, n * pieces[0].shape[1], piece.shape[1]) for n, piece in enumerate(pieces)]
    key = ("all steps", sequence, weights[which])
    if key not in b.memo:
        b.memo[key] = multiply(b, b.reshape(sequence, (length * rows, depth)), weights[which])
    product: View = b.memo[key].narrow(0, index * rows, rows)
    if len(pieces) == 1:
        return product
    return b.pointwise(load(multiply(b, pieces[1 - which], weights[1 - which])) + product)
