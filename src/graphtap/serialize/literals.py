"""Arguments and results as JSON.

What JSON has no form for becomes an object with one key, which says what it is.
"""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphtap.graph import Value
from graphtap.graph.trees import Record, make_tuple
from graphtap.serialize import MAX_DEPTH, MalformedError
from graphtap.serialize.rows import checked

_EXACT = 1 << 53  # beyond it, tools that hold numbers as doubles would change an integer
_TORCH_CONSTANTS = {
    torch.dtype: "dtype",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}
_ARRAY_TYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)")


def torch_constant(kind: type, name: object) -> Any:
    constant = vars(torch).get(checked(name, str, f"a {kind.__name__}"))
    if type(constant) is not kind:
        raise MalformedError(f"torch {torch.__version__} has no {kind.__name__} {name!r:.40}")
    return constant


def constant_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


class Encoder:
    def __init__(self, value: Callable[[Value], int], symbol: Callable[[object], str]) -> None:
        self._value, self._symbol = value, symbol

    def __call__(self, tree: Any, depth: int = 0) -> object:
        kind = type(tree)
        if kind is Value:
            return {"value": self._value(tree)}
        if tree is None or kind is bool or kind is str or (kind is int and abs(tree) < _EXACT):
            return tree
        # Some tools would turn 2.0 into 2.
        if kind is float and math.isfinite(tree) and not tree.is_integer():
            return tree
        if depth >= MAX_DEPTH:
            raise MalformedError(f"an argument or result nests more than {MAX_DEPTH} deep")
        if isinstance(tree, list):
            return [self(item, depth + 1) for item in tree]
        tag, content = self._tagged(tree, lambda parts: [self(part, depth + 1) for part in parts])
        return {tag: content}

    def _tagged(self, tree: Any, each: Callable[[Any], list[object]]) -> tuple[str, object]:
        kind = type(tree)
        if kind is tuple or kind is torch.Size:
            return kind.__name__.lower(), each(tree)
        if kind is int or kind is float:
            return kind.__name__, repr(tree)
        if kind is slice or kind is range:
            return kind.__name__, each((tree.start, tree.stop, tree.step))
        if kind is dict:
            return "dict", [each(pair) for pair in tree.items()]
        if kind is Record:
            return "record", [self._symbol(tree.cls), *each((tree.attributes, tree.entries))]
        if isinstance(tree, tuple):
            return "namedtuple", [self._symbol(kind), *each(tree)]
        if kind in _TORCH_CONSTANTS:
            return _TORCH_CONSTANTS[kind], constant_name(tree)
        if (kind is np.ndarray or isinstance(tree, np.generic)) and _ARRAY_TYPE.fullmatch(
            tree.dtype.str
        ):
            shape = list(tree.shape) if kind is np.ndarray else None
            return "array", [tree.dtype.str, shape, base64.b64encode(tree.tobytes()).decode()]
        if kind is complex:
            return "complex", each((tree.real, tree.imag))
        if kind is torch.device:
            return "device", str(tree)
        return ("ellipsis", None) if tree is ... else ("symbol", self._symbol(tree))


def _array(content: list[Any]) -> object:
    dtype, shape, data = content
    if not _ARRAY_TYPE.fullmatch(dtype):
        raise MalformedError(f"an array cannot hold {dtype!r:.40}")
    flat = np.frombuffer(base64.b64decode(data, validate=True), dtype)
    return flat.reshape(())[()] if shape is None else flat.reshape(shape).copy()


# For each tag, the JSON type of its content, and what makes the object of it.
_ATOMS: dict[str, tuple[type, Callable[[Any], object]]] = {
    "int": (str, int),
    "float": (str, float),
    "device": (str, torch.device),
    "ellipsis": (type(None), lambda _: ...),
    "array": (list, _array),
}
_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "size": torch.Size,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "complex": lambda parts: complex(*parts),
}
_CONSTANT_TAGS = {tag: kind for kind, tag in _TORCH_CONSTANTS.items()}


class Decoder:
    """`symbol` is given a key, and what it is wanted as: "object", "record" or "namedtuple"."""

    def __init__(
        self, value: Callable[[object], Value], symbol: Callable[[object, str], object]
    ) -> None:
        self._value, self._symbol = value, symbol

    def __call__(self, item: object, depth: int = 0) -> Any:
        if type(item) is not list and type(item) is not dict:
            return item
        if depth > MAX_DEPTH:
            raise MalformedError(f"a literal nests more than {MAX_DEPTH} deep")
        if type(item) is list:
            return [self(part, depth + 1) for part in item]
        if len(item) != 1:
            raise MalformedError(f"a literal object has one key, but this has {len(item)}")
        ((tag, content),) = dict(item).items()
        return self._value(content) if tag == "value" else self._tagged(tag, content, depth)

    def _tagged(self, tag: str, content: Any, depth: int) -> object:
        if tag == "symbol":
            return self._symbol(content, "object")
        if tag in _CONSTANT_TAGS:
            return torch_constant(_CONSTANT_TAGS[tag], content)
        if tag in _ATOMS:
            kind, make = _ATOMS[tag]
            return make(checked(content, kind, f"the content of {tag!r}"))
        if tag not in (*_SEQUENCES, "dict", "record", "namedtuple"):
            raise MalformedError(f"there is no kind of literal {tag!r:.40}")
        checked(content, list, f"the content of {tag!r}")
        if tag == "dict":
            return dict(self(checked(pair, list, "a dict's entry"), depth) for pair in content)
        parts = self(content, depth)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](parts)
        cls = self._symbol(parts[0], tag)
        if tag == "namedtuple":
            return make_tuple(cls, *parts[1:])
        attributes, entries = (checked(part, dict, "a record's part") for part in parts[1:])
        return Record(
            cls,
            {checked(name, str, "an attribute's name"): x for name, x in attributes.items()},
            entries,
        )
