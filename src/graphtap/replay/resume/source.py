"""A function's syntax tree, where its source provably is that of the code that runs."""

from __future__ import annotations
import __future__

import ast
import copy
import linecache
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import cast

_FILE = "<graphtap>"
_IGNORE_OURS = ("ignore", None, Warning, re.compile(_FILE), 0)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Definition:
    code: CodeType
    tree: ast.FunctionDef
    module: ast.Module

    def compile(self, tree: ast.FunctionDef) -> CodeType | None:
        """The code of `tree` in the function's place, so with its scopes and its name."""
        module = cast(ast.Module, _substituted(self.module, self.tree, tree))
        flags = self.code.co_flags & __future__.annotations.compiler_flag
        with _without_warnings(), suppress(SyntaxError, RecursionError):
            found = _nested(compile(module, _FILE, "exec", flags, dont_inherit=True))
            wanted = self.code.co_qualname, self.code.co_firstlineno
            return next((c for c in found if (c.co_qualname, c.co_firstlineno) == wanted), None)
        return None


def find_definition(code: CodeType) -> Definition | None:
    """None if there is no source, or if it does not compile to this very code."""
    module = _parse("".join(linecache.getlines(code.co_filename)))
    for statement in module.body:
        for node in ast.walk(statement) if code.co_firstlineno <= _last_line(statement) else ():
            if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
                # Imports change how calls compile, and a notebook compiles each statement alone.
                candidates = [
                    Definition(code, node, around)
                    for around in (module, ast.Module([statement], []))
                ]
                return next((found for found in candidates if found.compile(node) == code), None)
    return None


@lru_cache(maxsize=2)
def _parse(text: str) -> ast.Module:
    with _without_warnings(), suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(text, _FILE)
    return ast.Module([], [])


@contextmanager
def _without_warnings() -> Iterator[None]:
    """`catch_warnings` would reach other threads, and have old warnings shown again."""
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _IGNORE_OURS)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(_IGNORE_OURS)


def _substituted(node: ast.AST, old: ast.FunctionDef, new: ast.FunctionDef) -> ast.AST:
    """A copy with `new` in place of `old`, and without the definitions that have no bearing."""
    if node is old:
        return new
    if not _first_line(node) <= old.lineno <= _last_line(node):
        return node
    twin = copy.copy(node)
    for field, children in ast.iter_fields(node):
        if field == "body" and isinstance(node, ast.Module | ast.ClassDef):
            children = [child for child in children if not _is_other_definition(child, old)]
        if isinstance(children, list) and all(isinstance(child, ast.AST) for child in children):
            setattr(twin, field, [_substituted(child, old, new) for child in children])
    return twin


def _is_other_definition(node: ast.AST, function: ast.FunctionDef) -> bool:
    is_around = _first_line(node) <= function.lineno <= _last_line(node)
    return isinstance(node, _DEFINITIONS) and not is_around


def _first_line(node: ast.AST) -> int:
    return getattr((getattr(node, "decorator_list", None) or [node])[0], "lineno", 0)


def _last_line(node: ast.AST) -> float:
    return getattr(node, "end_lineno", None) or float("inf")


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
