"""Which variables a run of statements reads and assigns."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_NAMED = (*_SCOPES[:3], ast.ExceptHandler, ast.MatchAs, ast.MatchStar)


@dataclass(frozen=True)
class Scope:
    """The variables of one function, by how a piece of it reaches them."""

    parameters: list[str]
    passed: list[str]  # as arguments and results, in the order of the frame's slots
    shared: set[str]  # in cells, since a closure may see them change
    globals: set[str]  # declared so

    @classmethod
    def of(cls, function: ast.FunctionDef, code: CodeType) -> Scope:
        parameters = [
            node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)
        ]
        own = list(in_scope(*function.body))
        closures = [node for node in ast.walk(function) if _may_outlive_statement(node, function)]
        declared = {name for node in own if isinstance(node, ast.Global) for name in node.names}
        rebound = {name for node in ast.walk(function) if (name := _name_bound_by(node))}
        captured = (_mentioned(*closures) & rebound).intersection(code.co_cellvars)
        shared = captured.union(code.co_freevars)
        local = assigned(*function.body).union(parameters) - shared - declared
        slots = dict.fromkeys(code.co_varnames + code.co_cellvars)
        return cls(parameters, [name for name in slots if name in local], shared, declared)


def in_scope(*nodes: ast.AST) -> Iterator[ast.AST]:
    """The nodes and their descendants, less the insides of nested scopes."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from in_scope(node.iter, *node.ifs)
        elif isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from in_scope(*node.args.defaults, *filter(None, node.args.kw_defaults))
        elif not isinstance(node, _SCOPES):
            yield from in_scope(*ast.iter_child_nodes(node))


def assigned(*nodes: ast.AST) -> set[str]:
    return {name for node in in_scope(*nodes) if (name := _name_bound_by(node))}


def read(*nodes: ast.AST) -> set[str]:
    found = set()
    for node in (node for root in nodes for node in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return found


def live_in(block: Sequence[ast.stmt]) -> set[str]:
    """The variables that the block may read before it has assigned them."""
    return _live_in(block, set())


def _live_in(block: Sequence[ast.stmt], defined: set[str]) -> set[str]:
    """`defined` gains the variables that the block is sure to assign."""
    found: set[str] = set()
    for statement in block:
        match statement:
            case ast.If(test, body, orelse):
                taken, skipped = set(defined), set(defined)
                found |= read(test) - defined | _live_in(body, taken) | _live_in(orelse, skipped)
                defined |= taken & skipped
            case ast.For(target, items, body, orelse):
                found |= read(target, items) - defined | _live_in(orelse, set(defined))
                found |= _live_in(body, defined | _targets(target))
            case ast.While(test, body, orelse):
                found |= read(test) - defined
                found |= _live_in(body, set(defined)) | _live_in(orelse, set(defined))
            case ast.With(managers, body):  # which may swallow an error halfway
                found |= read(*managers) - defined | _live_in(body, set(defined))
            case ast.Assign(targets):
                found |= read(statement) - defined
                defined |= _targets(*targets)
            case _:
                found |= read(statement) - defined
    return found


def _targets(*targets: ast.expr) -> set[str]:
    found = set()
    for target in targets:
        if isinstance(target, ast.Name):
            found.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            found |= _targets(*target.elts)
    return found


def _name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.MatchMapping):
        return node.rest
    return node.name if isinstance(node, _NAMED) else None


def _may_outlive_statement(node: ast.AST, function: ast.FunctionDef) -> bool:
    return node is not function and isinstance(node, (*_SCOPES, ast.GeneratorExp))


def _mentioned(*nodes: ast.AST) -> set[str]:
    return read(*nodes) | {
        name for root in nodes for node in ast.walk(root) if (name := _name_bound_by(node))
    }
