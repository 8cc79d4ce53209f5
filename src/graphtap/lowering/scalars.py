"""Finds where the numbers that a pointwise call is given end up among the arguments of its ops.

An op in `inner` holds only the value that a number had, and not even that if it was the argument's
default. So the call is made once more, on tensors of one element, with numbers that cannot be
mistaken.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graphtap.graph import Node, Value
from graphtap.graph.op_facts import facts_of
from graphtap.graph.trees import leaves, map_tree

Call = tuple[object, tuple[object, ...], dict[str, object]]

_MOST_REMEMBERED = 4096
_BUILTINS = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)
_OPERATORS = {
    getattr(torch.Tensor, f"__{name}__")
    for name in "rsub rdiv pow ipow rpow floordiv rfloordiv rmod".split()
}
_probes: dict[Hashable, list[Call] | None] = {}


class Log(TorchDispatchMode):
    """Keeps the ops that are run under it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import Dynamo

    def __torch_dispatch__(
        self, func: Callable[..., object], kinds: object, args: Any = (), kwargs: Any = None
    ) -> object:
        self.calls.append((func, args, kwargs or {}))
        return func(*args, **kwargs or {})


def numbers_of(node: Node) -> list[Value]:
    return [
        value
        for value in node.inputs
        if not value.is_tensor and not isinstance(value.sample, torch.Generator)
    ]


def is_pointwise(node: Node) -> bool:
    return all(facts_of(op.target).is_pointwise for op in node.inner or [node])


def with_numbers(node: Node) -> list[Call] | None:
    """The ops of `node.inner`, with its number Values in their places.

    None if they do not arrive unchanged.
    """
    numbers = numbers_of(node)
    # Python code could branch on them. Tensor's operators, such as `__rsub__`, do not.
    is_direct = isinstance(node.target, _BUILTINS) or node.target in _OPERATORS
    if not node.inner and isinstance(node.target, torch._ops.OpOverload):
        return [(node.target, node.args, node.kwargs)]
    if (
        not is_direct
        or not node.inner
        or any(type(number.sample) not in (int, float) for number in numbers)
    ):
        return None
    signs = {number: _sign(i, number.sample) for i, number in enumerate(dict.fromkeys(numbers))}
    probed = _probe(node, signs)
    if probed is None or [op.target for op in node.inner] != [call[0] for call in probed]:
        return None
    places = {(type(sign), sign): number for number, sign in signs.items()}
    try:
        calls = [
            (op.target, *_merge((op.args, op.kwargs), call[1:], places))
            for op, call in zip(node.inner, probed)
        ]
    except ValueError:
        return None
    return calls if set(numbers) <= set(leaves(calls, Value)) else None


def _sign(index: int, sample: float) -> float:
    sign = 67 + index if type(sample) is int else 0.5772156649 + index / 4096
    return sign + 4099 if sign == sample else sign


def _probe(node: Node, signs: dict[Value, float]) -> list[Call] | None:
    def describe(leaf: object) -> object:
        if type(leaf) is not Value:
            return leaf
        return (len(leaf.shape), leaf.dtype) if leaf.is_tensor else signs.get(leaf)

    def stand_in(leaf: object) -> object:
        if type(leaf) is not Value:
            return leaf
        return (
            torch.ones((1,) * len(leaf.shape), dtype=leaf.dtype, device="cpu")
            if leaf.is_tensor
            else signs.get(leaf)
        )

    key = node.target, repr(map_tree(describe, (node.args, node.kwargs)))
    if key not in _probes:
        if len(_probes) >= _MOST_REMEMBERED:
            _probes.clear()
        _probes[key] = None
        if "random" not in node.marks:
            with torch.inference_mode(False), torch.no_grad():
                _probes[key] = _run(node.target, *map_tree(stand_in, (node.args, node.kwargs)))
    return _probes[key]


def _run(
    target: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> list[Call] | None:
    try:
        with (log := Log()):
            target(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        # It wants other sizes, or other numbers.
        return None
    return log.calls


def _merge(recorded: Any, probed: Any, places: dict[Any, Value]) -> Any:
    """`recorded`, with a number's Value wherever `probed` has its sign.

    They must agree in everything else.
    """
    if isinstance(probed, dict):
        merged = {key: _merge(recorded.get(key), item, places) for key, item in probed.items()}
        if recorded.keys() <= merged.keys():
            return merged
    elif isinstance(probed, (tuple, list)):
        if isinstance(recorded, (tuple, list)) and len(recorded) <= len(probed):
            padded = [*recorded, *[None] * len(probed)]
            return type(recorded)(_merge(old, new, places) for old, new in zip(padded, probed))
    elif isinstance(probed, torch.Tensor):
        if type(recorded) is Value and recorded.is_tensor:
            return recorded
    elif type(probed) in (int, float) and (type(probed), probed) in places:
        number = places[type(probed), probed]
        if recorded is None or recorded is number or repr(recorded) == repr(number.sample):
            return number
    elif repr(recorded) == repr(probed):
        return recorded
    raise ValueError("the call did something else with other numbers")
