"""Divides a function into the runs of statements that lie between the lines that stay in Python."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from graphtap.replay.resume.variables import Scope, assigned, in_scope, live_in, read

# A function that calls one of these may look at its own frame.
_INTROSPECTION = {"locals", "exec", "breakpoint", "set_trace", "_getframe", "currentframe"}
_LOOPS = (ast.For, ast.While)
_COMPOUND = (ast.If, *_LOOPS, ast.With, ast.Try, ast.Match)
# Any other statement binds or unbinds names in ways that a piece does not hand back.
_MOVABLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Raise, ast.Pass)
_MOVABLE_BLOCKS = (ast.If, *_LOOPS, ast.With, ast.Try, ast.Delete)
_WORK = (ast.Call, ast.BinOp, ast.UnaryOp, ast.AugAssign, ast.Subscript)


@dataclass(frozen=True)
class Cuts:
    lines: set[int] = field(default_factory=set)  # that stay in Python
    seams: set[ast.stmt] = field(default_factory=set)  # that begin a new run
    only_loops: bool = False  # what is outside the loops around those lines stays in Python too


@dataclass(frozen=True)
class Surroundings:
    """What the rest of the function does, as seen from some of its statements."""

    assigned_before: set[str]
    read_after: set[str] = field(default_factory=set)
    sees_errors: bool = False  # a `try` or `with` block is open
    repeats: bool = False  # they are inside a loop


@dataclass(frozen=True)
class Run:
    statements: tuple[ast.stmt, ...]
    surroundings: Surroundings


Rewrite = Callable[[Run], list[ast.stmt]]


def can_split(function: ast.FunctionDef, scope: Scope) -> bool:
    nodes = list(ast.walk(function))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    sees_own_frame = any(isinstance(node, ast.Call) and _is_about_frame(node) for node in nodes)
    # super() reads the first argument, and a piece does not take a shared variable as one.
    hides_self = "super" in names and not scope.shared.isdisjoint(scope.parameters[:1])
    has_mangled_variable = any(name.startswith("__") and not name.endswith("__") for name in names)
    return not (sees_own_frame or hides_self or has_mangled_variable)


def _is_about_frame(call: ast.Call) -> bool:
    """`model.eval()` and `vars(config)` are not."""
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    return name in _INTROSPECTION or name in (("eval",) if call.args else ("vars", "dir"))


def split(function: ast.FunctionDef, scope: Scope, cuts: Cuts, rewrite: Rewrite) -> list[ast.stmt]:
    """The function's body, with what `rewrite` gives in place of each run."""
    return _Splitter(cuts, rewrite).block(function.body, Surroundings(set(scope.parameters)))


@dataclass(frozen=True)
class _Splitter:
    cuts: Cuts
    rewrite: Rewrite

    def block(self, block: Sequence[ast.stmt], outer: Surroundings) -> list[ast.stmt]:
        body: list[ast.stmt] = []
        start = 0
        for is_movable, group in self._groups(block):
            end = start + len(group)
            around = replace(
                outer,
                assigned_before=outer.assigned_before | assigned(*block[:start]),
                read_after=outer.read_after | live_in(block[end:]),
            )
            if not is_movable:
                body.append(self._opened(group[0], around))
            elif self._is_worth_a_piece(group, around):
                body += self.rewrite(Run(tuple(group), around))
            else:
                body += group
            start = end
        return body

    def _is_worth_a_piece(self, run: list[ast.stmt], around: Surroundings) -> bool:
        if self.cuts.only_loops and not around.repeats:
            return False
        return any(isinstance(node, _WORK) for part in run for node in ast.walk(part))

    def _groups(self, block: Sequence[ast.stmt]) -> Iterator[tuple[bool, list[ast.stmt]]]:
        """Each run, and each statement that stays."""
        for is_movable, statements in groupby(block, self._is_movable):
            group: list[ast.stmt] = []
            for statement in statements:
                has_ended = group and (not is_movable or isinstance(group[-1], ast.Return))
                if has_ended or (group and statement in self.cuts.seams):
                    yield is_movable, group
                    group = []
                group.append(statement)
            yield is_movable, group

    def _is_movable(self, statement: ast.stmt) -> bool:
        lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
        if not self.cuts.lines.isdisjoint(lines) or _leaves_block(statement):
            return False
        parts = in_scope(statement)
        if isinstance(statement, ast.Return):  # the last of its run
            next(parts)
        return not any(map(_needs_own_frame, parts))

    def _opened(self, statement: ast.stmt, around: Surroundings) -> ast.stmt:
        """The statement, with its blocks split.

        Those that handle an error are left whole.
        """
        if not isinstance(statement, _COMPOUND):
            return statement
        twin = copy.copy(statement)
        if isinstance(twin, ast.Match):
            twin.cases = [copy.copy(case) for case in twin.cases]
        for holder in twin.cases if isinstance(twin, ast.Match) else [twin]:
            for name in ("body", "orelse"):
                if block := getattr(holder, name, None):
                    setattr(holder, name, self.block(block, _inside(statement, block, around)))
        return twin


def _inside(statement: ast.stmt, block: list[ast.stmt], around: Surroundings) -> Surroundings:
    """The surroundings of one of the statement's blocks."""
    others = [part for part in ast.iter_child_nodes(statement) if part not in block]
    repeats = isinstance(statement, _LOOPS)
    return replace(
        around,
        assigned_before=around.assigned_before | assigned(*([statement] if repeats else others)),
        read_after=around.read_after | read(*others) | (live_in(block) if repeats else set()),
        sees_errors=around.sees_errors or isinstance(statement, ast.With | ast.Try),
        repeats=around.repeats or repeats,
    )


def _needs_own_frame(node: ast.AST) -> bool:
    if isinstance(node, ast.stmt):
        return not isinstance(node, (*_MOVABLE, *_MOVABLE_BLOCKS, ast.Break, ast.Continue))
    if isinstance(node, ast.Name):
        return isinstance(node.ctx, ast.Del)
    if isinstance(node, ast.ExceptHandler):
        return node.name is not None
    return isinstance(node, ast.keyword) and node.arg == "stacklevel"


def _leaves_block(node: ast.AST) -> bool:
    """Whether it holds a `break` or `continue` of a loop around it."""
    if isinstance(node, ast.Break | ast.Continue):
        return True
    parts = node.orelse if isinstance(node, _LOOPS) else ast.iter_child_nodes(node)
    return any(map(_leaves_block, parts))
