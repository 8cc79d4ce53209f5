"""Keeps the user's names in an exported program.

They name module paths, lines, Functions with their scalars, and dimensions.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from graphtap.export.interface import Interface
from graphtap.files.paths import portable_path
from graphtap.graph import Node, outward
from graphtap.graph.ir import all_nodes
from graphtap.graph.signatures import full_name, short_name

KEY = "graphtap"
BLOCK = "graphtap.block"  # the number of the block that an op is in
_SCALARS = (bool, int, float, str)


def attribute(exported: ExportedProgram, calls: Sequence[tuple[Node, ...]]) -> None:
    """Replaces the call's number, which tracing left in each op's meta, with its names."""
    graphs = [
        part.graph for part in exported.graph_module.modules() if isinstance(part, fx.GraphModule)
    ]
    # A block under autocast has a graph of its own.
    for op in (op for graph in graphs for op in graph.nodes):
        op.meta.pop("stack_trace", None)  # of our own frames
        index = op.meta.get("custom", {}).get(KEY)
        if op.op != "call_function" or not isinstance(index, int):
            continue
        chain = calls[index]
        top, call = chain[0], chain[-1]
        about = {"call": top.name, "module": call.module, "source": place_of(call)}
        modules = [
            (scope.name, scope.type)
            for scope in outward(call.scope)
            if scope.kind == "module" and scope.name
        ]
        stack = [("", "torch.nn.Module"), *reversed(modules)]
        if owner := next(
            (node for node in chain if node.kind != "op" and node.kind != "check"), None
        ):
            parameters = scalars(owner.arguments)
            about |= {"function": full_name(owner.target), "parameters": json.dumps(parameters)}
            listed = ", ".join(f"{name}={scalar!r}" for name, scalar in parameters.items())
            stack.append((f"{owner.name}({listed})", short_name(owner.target)))
        op.meta["custom"] = op.meta["custom"] | {KEY: about}
        op.meta["nn_module_stack"] = {f"L__self__{path}": (path, cls) for path, cls in stack}
        if call.source:
            file = portable_path(call.source.file)
            op.meta["stack_trace"] = f'  File "{file}", line {call.source.line}, in {top.name}\n'


def place_of(node: Node) -> str:
    """Its line, as a file may hold it."""
    return f"{portable_path(node.source.file)}:{node.source.line}" if node.source else ""


def about(op: fx.Node) -> dict[str, str]:
    found = op.meta.get("custom", {}).get(KEY)
    return found if isinstance(found, dict) else {}


def _is_scalar(argument: object) -> bool:
    if isinstance(argument, (tuple, list)):
        return bool(argument) and all(type(item) in (int, float) for item in argument)
    return type(argument) in _SCALARS


def scalars(arguments: dict[str, object]) -> dict[str, Any]:
    return {name: argument for name, argument in arguments.items() if _is_scalar(argument)}


def metadata(interface: Interface, assumptions: list[str]) -> dict[str, str]:
    """What every format keeps about the whole file."""
    owners = [n for n in all_nodes(interface.graph.nodes) if n.kind in ("function", "extension")]
    entries = {
        "functions": [
            {"call": n.name, "class": full_name(n.target), "parameters": scalars(n.arguments)}
            for n in owners
        ],
        "dimensions": {
            name: value.dims for name, value in interface.inputs.items() if any(value.dims)
        },
        "assumptions": assumptions,
    }
    return {f"{KEY}.{name}": json.dumps(entry) for name, entry in entries.items() if entry}
