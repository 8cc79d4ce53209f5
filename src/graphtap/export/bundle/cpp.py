"""Spells text, types and Python's numbers in C++."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "uint16_t",
    torch.float16: "uint16_t",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
}

# By the name of sympy's class. These take any number of operands, two at a time.
_ON_INTEGERS = {
    "Add": "add({}, {})",
    "Mul": "multiply({}, {})",
    "Max": "std::max<int64_t>({}, {})",
    "Min": "std::min<int64_t>({}, {})",
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floor_divide({}, {})"),
    **dict.fromkeys(("Mod", "PythonMod"), "modulo({}, {})"),
    **dict.fromkeys(("Pow", "PowByNatural"), "power({}, {})"),
}
_ON_FLOATS = {
    "Add": "({} + {})",
    "Mul": "({} * {})",
    "Max": "std::max<double>({}, {})",
    "Min": "std::min<double>({}, {})",
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "divide({}, {})"),
    **dict.fromkeys(("Pow", "FloatPow"), "std::pow({}, {})"),
    "And": "({} && {})",
    "Or": "({} || {})",
}
_OTHERS = {
    "Identity": "{}",
    "Not": "!{}",
    "Abs": "std::abs({})",
    "ToFloat": "double({})",
    "Where": "({} ? {} : {})",
    "ModularIndexing": "modulo(floor_divide({}, {}), {})",
    "TruncToFloat": "std::trunc({})",
    "TruncToInt": "to_integer(std::trunc({}))",
    "RoundToInt": "to_integer(std::nearbyint({}))",
    **dict.fromkeys(("FloorToInt", "floor"), "to_integer(std::floor({}))"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "to_integer(std::ceil({}))"),
    **{
        f"OpaqueUnaryFn_{name}": f"std::{name}({{}})"
        for name in "sqrt exp log log2 sin cos tan sinh cosh tanh asin acos atan".split()
    },
}


class UnspelledError(Exception):
    """An expression has a function or a symbol that a bundle cannot compute."""


def string(text: str) -> str:
    """A literal. Only letters, digits and harmless marks stand for themselves."""
    plain = set(range(32, 127)) - set(b'"\\?')
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in encoded) + '"'


def comment(text: str) -> str:
    """What cannot end a comment, or begin another."""
    return re.sub(r"[^\w ,?()+*/-]|\*/|/\*|\?\?", "_", text, flags=re.ASCII)


def integer(value: int) -> str:
    return "INT64_MIN" if value == -(2**63) else str(value)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def expression(expr: Any, variables: Mapping[Any, str]) -> str:
    """Of a sympy expression, with the meaning that it has in Python."""
    if expr in variables:
        return variables[expr]
    if not expr.args:
        return _constant(expr)
    name = type(expr).__name__
    if name == "Piecewise":  # each operand is a value and its condition, and the last always holds
        *cases, (text, _) = [[expression(x, variables) for x in case.args] for case in expr.args]
        return "(" + "".join(f"{holds} ? {value} : " for value, holds in cases) + f"{text})"
    operands = [expression(arg, variables) for arg in expr.args]
    if expr.is_Relational:
        return f"({operands[0]} {expr.rel_op} {operands[1]})"
    if name in _OTHERS:
        return _OTHERS[name].format(*operands)
    is_on_integers = all(getattr(arg, "is_integer", False) for arg in expr.args)
    if is_on_integers and name in _ON_INTEGERS and not (name == "Pow" and expr.exp.is_negative):
        spelling = _ON_INTEGERS[name]
    elif name in _ON_FLOATS:
        spelling = _ON_FLOATS[name]
    else:
        raise UnspelledError(name)
    text = operands[0]
    for operand in operands[1:]:
        text = spelling.format(text, operand)
    return text


def _constant(expr: Any) -> str:
    if expr.is_Symbol:
        raise UnspelledError("a size that nothing gives")
    if expr.is_Boolean:
        return "true" if expr else "false"
    if expr.is_Integer:
        return f"int64_t({integer(int(expr))})"
    value = float(expr)
    if math.isfinite(value):
        return repr(value)
    return "NAN" if math.isnan(value) else f"{'-' if value < 0 else ''}HUGE_VAL"
