"""Names of dimensions that are arithmetic on other names, such as "past + new"."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def is_relation(name: str) -> bool:
    """A hyphen between letters, as in "seq-len", is part of a plain name."""
    return bool(re.search(r"[+*]|//|\s-\s|-\s*\d+$", name))


def size_of(relation: str, sizes: Mapping[str, Any]) -> Any:
    """Raises KeyError for a name that `sizes` lacks, and ValueError for what is no relation."""

    def compute(part: ast.expr) -> Any:
        if isinstance(part, ast.Name):
            return sizes[part.id]
        if isinstance(part, ast.Constant) and type(part.value) is int:
            return part.value
        if isinstance(part, ast.BinOp) and type(part.op) in _OPERATORS:
            return _OPERATORS[type(part.op)](compute(part.left), compute(part.right))
        raise ValueError(relation)

    try:
        return compute(ast.parse(relation.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, ZeroDivisionError):
        raise ValueError(relation) from None


def completed(sizes: Mapping[str, int]) -> dict[str, int]:
    """The sizes by name, with those of relations computed from the others."""
    return {name: size_of(name, sizes) if is_relation(name) else n for name, n in sizes.items()}
