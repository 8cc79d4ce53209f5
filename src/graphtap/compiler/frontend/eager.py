"""A node as eager sees it: the function to call, and the layouts of its arguments and results."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.fx import Node

from graphtap.compiler.frontend import schemas
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.ir.operations import HostCall
from graphtap.compiler.ir.values import Object, View
from graphtap.graph.trees import map_tree

_NUMBER_KINDS: dict[type, type] = {
    **{bool: bool, torch.SymBool: bool},
    **{int: int, torch.SymInt: int},
    **{float: float, torch.SymFloat: float},
}


def kind_of(example: object) -> type:
    """bool, int or float for a number, and object for anything else."""
    return _NUMBER_KINDS.get(type(example), object)


def function_of(node: Node) -> Callable[..., object]:
    if not callable(node.target):
        raise TypeError(f"{node.op} node {node.name} has no place in a graph of ATen ops")
    if schemas.needs_grad_mode(node):
        return functools.partial(in_grad_mode, node.target)
    return node.target


def in_grad_mode(op: Callable[..., object], *args: object) -> object:
    with torch.enable_grad():
        return op(*(x.detach() if isinstance(x, torch.Tensor) else x for x in args))


def effect_of(node: Node) -> str | None:
    return node.name if schemas.has_effect(node) else None


def new_results(b: Builder, node: Node) -> object:
    """A new view or object for each of the node's results, in eager's layout."""

    def new(example: object) -> View | Object | None:
        if example is None:
            return None
        buffer = b.symbols.buffer(node.name, example)
        return buffer.view if buffer else Object(node.name, kind_of(example))

    example = node.meta.get("val")
    return Object(node.name) if example is None else map_tree(new, example)


def with_eager_strides(b: Builder, node: Node) -> object:
    """The node's value. ATen's choice of kernel, layout and random numbers depends on strides."""

    def laid_out(value: object, example: object) -> object:
        if isinstance(value, list | tuple):
            assert isinstance(example, list | tuple)
            return [laid_out(*pair) for pair in zip(value, example)]
        if isinstance(value, View) and (eager := b.symbols.buffer(node.name, example)):
            return b.with_strides(value, eager.strides)
        return value

    return laid_out(b.value(node), node.meta.get("val"))


def eager_arguments(b: Builder, node: Node) -> tuple[tuple[object, ...], dict[str, object]]:
    return schemas.arguments(node, functools.partial(with_eager_strides, b))


def cloned(b: Builder, value: object, name: str) -> View | Object:
    """A copy that ATen makes."""
    if isinstance(value, View):
        copy = b.empty(value.shape, value.dtype)
        b.add(
            HostCall(torch.clone, (value,), {"memory_format": torch.contiguous_format}, copy.buffer)
        )
        return copy
    result = Object(name)
    b.add(HostCall(torch.clone, (value,), result=result))
    return result
