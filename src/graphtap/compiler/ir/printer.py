"""Prints the IR. A view is shown as its buffer's name, and in a call with its shape too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import assert_never

from graphtap.compiler.ir.expressions import Expr
from graphtap.compiler.ir.operations import (
    Chain,
    Commit,
    Concatenation,
    HostCall,
    LibraryCall,
    Loop,
    Operation,
    Procedure,
    Statement,
)


def format_procedure(procedure: Procedure) -> str:
    body = [line for operation in procedure.operations for line in _operation(operation)]
    body.append(f"return {_listed(procedure.outputs)}".rstrip())
    return "\n".join([f"procedure({_listed(procedure.inputs)}):", *_indented(body)])


def _operation(operation: Operation) -> Iterator[str]:
    match operation:
        case Loop(shape, reduced, statements):
            sizes = (f"reduced {n}" if flag else str(n) for n, flag in zip(shape, reduced))
            yield f"loop over [{', '.join(sizes)}]:"
            yield from _indented(line for statement in statements for line in _statement(statement))
        case LibraryCall():
            yield from _library_call(operation)
        case Chain(calls):
            yield "chain:"
            yield from _indented(line for call in calls for line in _library_call(call))
        case HostCall(function, args, kwargs):
            name = getattr(function, "__name__", "function")
            yield f"{_listed(operation.writes) or '_'} = call {name}({_listed(args, kwargs)})"
        case Concatenation(output, dim, pieces):
            yield f"{output.buffer} = concatenate({_listed(pieces, {'dim': dim})})"
        case Commit():
            yield "commit"
        case _:
            assert_never(operation)


def _library_call(call: LibraryCall) -> Iterator[str]:
    given = {
        name: value
        for name, value in {**call.arguments, **call.attributes}.items()
        if value is not None and name not in call.outputs
    }
    line = f"{_listed(call.own_writes)} = library {call.op}({_listed((), given)})"
    if call.epilogue is None:
        yield line
        return
    yield f"{line}, and for each element:"
    for statement in call.epilogue.statements[1:]:
        yield from _indented(_statement(statement))


def _statement(statement: Statement) -> Iterator[str]:
    """A computed value that is used more than once gets a line of its own."""
    nodes = list(statement.expr.walk())
    operands = [arg for node in nodes for arg in node.args]
    texts: dict[Expr, str] = {}
    for index, node in enumerate(nodes):
        texts[node] = _expression(node, texts)
        if node.args and operands.count(node) > 1:
            yield f"%{index} = {texts[node]}"
            texts[node] = f"%{index}"
    value = texts[statement.expr]
    if statement.reduction:
        value = f"reduce({statement.reduction}, {value})"
    yield f"{statement.output.buffer} = {value}"


def _expression(node: Expr, texts: Mapping[Expr, str]) -> str:
    if node.op == "number":
        return str(node.number)
    operands = [*(view.buffer.name for view in node.views), *(texts[arg] for arg in node.args)]
    if node.op == "load":
        return operands[0]
    name = str(node.dtype).removeprefix("torch.") if node.op == "cast" else node.op
    return f"{name}({', '.join(operands)})"


def _listed(values: Iterable[object], named: Mapping[str, object] = {}) -> str:
    return ", ".join([*map(repr, values), *(f"{name}={x!r}" for name, x in named.items())])


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
