"""Makes an exported file check, on each run, what held when the program was recorded."""

from __future__ import annotations

import ast
import linecache

import numpy as np
import sympy
import torch
from torch import Tensor

from graphtap.errors import ExportError
from graphtap.export.format import Format
from graphtap.export.naming import place_of
from graphtap.export.numbers import SYMBOLIC, Read
from graphtap.graph import Node
from graphtap.graph.targets import expect


class Requirements:
    def __init__(self, format: Format) -> None:
        self._format = format
        self.on_sizes: list[tuple[Node, torch.SymBool]] = []  # each call, and its condition
        self.on_data: list[tuple[Node, object]] = []  # each call, and the value that it expects

    @property
    def count(self) -> int:
        return len(self.on_sizes) + len(self.on_data)

    def equal(self, node: Node, value: object, expected: object, error: str = "") -> None:
        """`error` is what the program itself raises where the value is another."""
        what = f"raises {error}" if error else "takes another path than the one that was exported"
        message = f"the program {what}, at {place_of(node)}"
        if isinstance(value, SYMBOLIC) and not value.node.expr.free_symbols:
            value = value.node.pytype(value.node.expr)
        if isinstance(value, Read):
            self.on_data.append((node, expected))
            torch._assert_async(_is_equal(value.tensor, expected), message)
        elif not isinstance(value, SYMBOLIC):
            expect(
                value,
                expected.item()
                if type(value) is bool and isinstance(expected, np.bool_)
                else expected,
            )
        elif type(expected) is bool:
            self._holds(node, value if expected else torch.sym_not(value), expected, message)
        else:
            self._holds(node, value == expected, expected, message)

    def _holds(self, node: Node, condition: object, expected: object, message: str) -> None:
        if isinstance(condition, torch.SymBool) and condition.node.expr == sympy.true:
            return
        if isinstance(condition, torch.SymBool):
            is_on_data = not condition.node.has_hint()
            if is_on_data:
                self.on_data.append((node, expected))
            else:
                self.on_sizes.append((node, condition))
            # What `_check` leaves may be lost: in taking the graph apart, or among the conditions
            # on strides, which a file leaves out.
            if is_on_data or (self._format.can_fail and _is_inequality(condition)):
                flag = torch.scalar_tensor(condition, dtype=torch.bool)  # type: ignore[arg-type]
                torch._assert_async(flag, message)
        torch._check(condition, lambda: message)

    def no_error(self, node: Node, raises: Tensor) -> None:
        """`raises` says whether Python would raise at this arithmetic."""
        if self._format.can_fail:
            message = f"Python's arithmetic raises an error, at {place_of(node)}"
            torch._assert_async(~raises, message)
        elif _is_in_try(node):
            cause = (
                "the program may catch an error of this arithmetic, "
                f"which a {self._format.title} model cannot raise"
            )
            remedy = "Compute with tensors, and choose with torch.where."
            raise ExportError(cause, place=node.source, remedy=remedy)


def _is_inequality(condition: torch.SymBool) -> bool:
    return bool(condition.node.expr.has(sympy.Ne))


def _is_equal(tensor: Tensor, expected: object) -> Tensor:
    if type(expected) is bool:
        return tensor if expected else ~tensor
    wanted = torch.tensor(expected, dtype=tensor.dtype, device=tensor.device)
    return ((tensor == wanted) | ((tensor != tensor) & (wanted != wanted))).all()


def _is_in_try(node: Node) -> bool:
    """Whether its line is in the body of a `try` that has an `except`."""
    if node.source is None:
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(node.source.file)))
    except SyntaxError:  # the file has been edited since
        return False
    bodies = [each.body for each in ast.walk(tree) if isinstance(each, ast.Try) and each.handlers]
    return any(body[0].lineno <= node.source.line <= (body[-1].end_lineno or 0) for body in bodies)
