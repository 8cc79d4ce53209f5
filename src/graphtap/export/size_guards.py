"""Which of the conditions that tracing put on sizes a file depends on.

torch also notes each question that only chose between two ways to the same result, such as whether
a tensor is dense. A file that checked those would refuse a length of 1, or the greatest one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy

from graphtap.graph import Node
from graphtap.graph.signatures import short_name

# The functions of torch's under which views are made functional, and a write to one is traced.
_FUNCTIONAL = "in _call_impl"
_ON_VIEWS = (_FUNCTIONAL, "in meta_copy_", "in _special_op_to_decompose_cia")


def needed(shapes: Any, calls: Sequence[Node]) -> list[Any]:
    """Of a ShapeEnv's guards, as expressions. `calls` are those that were traced."""
    # Where a size is 1, a squeeze gives another rank, and a write may reach another tensor.
    one_matters = any(
        call.writes or short_name(call.target).startswith("squeeze") for call in calls
    )
    return [
        shapes.replace(_with_its_end(guard))
        for guard in shapes.guards
        if not _says_not_dense(guard) and (one_matters or not _rules_out_one(guard, shapes))
    ]


def _says_not_dense(guard: Any) -> bool:
    """The ops for a view that is not dense hold for one that is."""
    differs = isinstance(guard.expr, sympy.Ne) and all(x.free_symbols for x in guard.expr.args)
    return differs and any(name in str(guard.sloc) for name in _ON_VIEWS)


def _rules_out_one(guard: Any, shapes: Any) -> bool:
    symbols = guard.expr.free_symbols
    if not isinstance(guard.expr, sympy.Ne) or "graphtap/export" in str(guard.sloc):
        return False
    if any(shapes.var_to_range[symbol].lower > 1 for symbol in symbols):
        return False  # tracing has made use of it
    return guard.expr.xreplace(dict.fromkeys(symbols, sympy.Integer(1))) is sympy.false


def _with_its_end(guard: Any) -> Any:
    """A slice that ends before its tensor does is made in the same way as one that ends with it."""
    is_on_an_end = isinstance(guard.expr, sympy.Lt) and guard.expr.rhs.is_number
    return (
        sympy.Le(*guard.expr.args)
        if is_on_an_end and _FUNCTIONAL in str(guard.sloc)
        else guard.expr
    )
