"""Tests whether the ATen ops that an extension function ran are all that it does."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from graphtap.errors import ExportError
from graphtap.export import reference
from graphtap.export.format import Format
from graphtap.export.interface import Interface
from graphtap.export.naming import place_of
from graphtap.graph import Node, evaluator
from graphtap.graph.signatures import full_name
from graphtap.graph.trees import map_tree
from graphtap.lowering.scalars import Log


def probe(interface: Interface, calls: list[Node], format: Format) -> Iterator[str]:
    """An assumption for each of these calls. Raises for one that cannot be inlined."""
    calls = [node for node in calls if not _is_converted(node, format)]
    if not calls:
        return
    arguments = reference.arguments_of(interface, calls)
    for node in calls:
        name = full_name(node.target)
        if foreign_ops(node):
            fault = "is an op that only its own library can run" if format.is_pure else None
            assumption = "stays an op of its own, so import its library before loading the file"
        else:
            with reference.undisturbed(interface):
                fault = _fault(node, *arguments[node])
            assumption = "is inlined, and assumed stateless"
        if fault:
            remedy = f"Give it a lowering with graphtap.register_export({name}, torch=...)."
            raise ExportError(f"{name} {fault}", place=node.source, remedy=remedy)
        yield f"{place_of(node)}: {name} {assumption}"


def foreign_ops(node: Node) -> list[Node]:
    return [op for op in node.inner if getattr(op.target, "namespace", "aten") != "aten"]


def _is_converted(node: Node, format: Format) -> bool:
    ops = foreign_ops(node)
    return bool(ops) and all(format.converts(op.target.name()) for op in ops)


def _fault(node: Node, args: object, kwargs: object) -> str | None:
    if any(
        "opaque" in op.marks and not all(value.is_tensor for value in op.outputs)
        for op in node.inner
    ):
        return "reads a number from a tensor in C++, so it may branch on it"

    def run() -> None:
        copies = map_tree(
            lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, (args, kwargs)
        )
        evaluator.callable_of(node)(*copies[0], **copies[1])

    def without_storage(anchor: Tensor) -> Tensor:
        run()  # every tensor made in here is a wrapper that has no memory of its own
        return anchor

    runs = []
    for _ in range(2):
        with Log() as log:
            run()
        runs.append(
            repr(map_tree(lambda leaf: leaf.shape if isinstance(leaf, Tensor) else leaf, log.calls))
        )
    if runs[0] != runs[1]:
        return "ran other ops when it was called again, so it has state"
    try:
        torch.func.grad(without_storage)(torch.zeros(()))
    except RuntimeError:
        return "reads or writes a tensor's memory directly"
    return None
