"""Keeps the user's names in an exported program: module paths, lines, Functions with their scalars, dimensions."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from graphtap.formats.export.interface import Interface
from graphtap.graph import Node, Scope
from graphtap.graph.signatures import full_name, short_name

KEY = "graphtap"
_SCALARS = (bool, int, float, str)


def attribute(exported: ExportedProgram, calls: Sequence[tuple[Node, ...]]) -> None:
    """Replace the number of each op's call, which tracing left in its meta, with what the user knows it by."""
    for op in exported.graph.nodes:
        index = op.meta.get("custom", {}).get(KEY)
        if op.op != "call_function" or index is None:
            continue
        chain = calls[index]
        top, call = chain[0], chain[-1]
        about = {"call": top.name, "module": call.module, "source": str(call.source or "")}
        stack = [("", "torch.nn.Module"), *_modules(call.scope)]
        if owner := next((node for node in chain if node.kind != "op" and node.kind != "check"), None):
            about |= {"function": full_name(owner.target), "parameters": json.dumps(scalars_of(owner))}
            stack.append((f"{owner.name}({_listed(scalars_of(owner))})", short_name(owner.target)))
        op.meta["custom"] = {KEY: about}
        op.meta["nn_module_stack"] = {f"L__self__{path}": (path, cls) for path, cls in stack}
        if call.source:
            op.meta["stack_trace"] = f'  File "{call.source.file}", line {call.source.line}, in {top.name}\n'


def _modules(scope: Scope | None) -> Iterator[tuple[str, str]]:
    if scope:
        yield from _modules(scope.parent)
        if scope.kind == "module" and scope.name:
            yield scope.name, scope.type


def _listed(scalars: dict[str, Any]) -> str:
    return ", ".join(f"{name}={scalar!r}" for name, scalar in scalars.items())


def about(op: fx.Node) -> dict[str, str]:
    found = op.meta.get("custom", {}).get(KEY)
    return found if isinstance(found, dict) else {}


def is_scalar(argument: Any) -> bool:
    if isinstance(argument, (tuple, list)):
        return bool(argument) and all(type(item) in (int, float) for item in argument)
    return type(argument) in _SCALARS


def scalars_of(node: Node) -> dict[str, Any]:
    return {name: argument for name, argument in node.arguments.items() if is_scalar(argument)}


def metadata(interface: Interface, assumptions: list[str]) -> dict[str, str]:
    """What every format keeps about the whole file."""
    owners = [node for node in interface.graph.nodes if node.kind in ("function", "extension")]
    entries = {
        "functions": [{"call": n.name, "class": full_name(n.target), "parameters": scalars_of(n)} for n in owners],
        "dimensions": {name: value.dims for name, value in interface.inputs.items() if any(value.dims)},
        "assumptions": assumptions,
    }
    return {f"{KEY}.{name}": json.dumps(entry) for name, entry in entries.items() if entry}


def input_sizes(exported: ExportedProgram) -> list[Sequence[Any]]:
    """The shape of each input, as ints and sympy expressions."""
    vals = {op.name: op.meta["val"] for op in exported.graph.find_nodes(op="placeholder")}
    shapes = [vals[str(name)].shape for name in exported.graph_signature.user_inputs]
    return [[_plain(size.node.expr) if isinstance(size, torch.SymInt) else size for size in shape] for shape in shapes]


def _plain(expr: Any) -> Any:
    return int(expr) if expr.is_number else expr


def dimension_names(interface: Interface, exported: ExportedProgram) -> dict[Any, str]:
    """For each size that is free to vary, the first name that the user gave it."""
    names: dict[Any, str] = {}
    for value, sizes in zip(interface.inputs.values(), input_sizes(exported)):
        for name, size in zip(value.dims, sizes):
            if name and type(size) is not int:
                names.setdefault(size, name if name not in names.values() else f"{name}_{len(names)}")
    return names


def bounds(exported: ExportedProgram, size: Any) -> tuple[int, int | None]:
    from torch.utils._sympy.value_ranges import bound_sympy

    known = exported.range_constraints
    span = known[size] if size in known else bound_sympy(size, known)
    return max(int(span.lower), 1), int(span.upper) if span.upper.is_Integer and span.upper < 2**31 else None
