"""The functions that were given to `patch`, and whether their names have been found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphtap.errors import GraphtapError, UnknownNameError
from graphtap.graph import Graph, Node
from graphtap.graph.ir import unknown_name

Function = Callable[[Any], object]


class Patches:
    """A name has to be reached once. Later calls may take a branch that passes it by."""

    def __init__(self, functions: dict[str, tuple[Function, ...]]) -> None:
        self.functions = functions
        self._unreached = set(functions)
        self._known: dict[str, str] = {}  # the names that were seen instead, and what each is

    def followed_by(self, later: Mapping[str, Function]) -> Patches:
        added = {name: (*self.functions.get(name, ()), later[name]) for name in later}
        return Patches(self.functions | added)

    def note_run(self, reached: Iterable[str], graph: Graph, paths: Iterable[str]) -> None:
        self._unreached = self._unreached.difference(reached)
        if self._unreached:
            self._known |= dict.fromkeys(paths, _MODULE)
            self._known |= {node.name: _describe(node) for node in graph.nodes}
        else:
            self._known = {}

    def require_reached(self) -> None:
        known = self._known
        for name in self.functions:
            if name not in self._unreached:
                continue
            if name not in known:
                raise unknown_name(name, known)
            if known[name] == _MODULE:
                raise not_called(name)
            raise GraphtapError(
                f"{name!r} cannot be patched, since it is {known[name]}",
                remedy="Patch a call or a module that uses it.",
            )


def not_called(path: str) -> UnknownNameError:
    return UnknownNameError(
        f"the submodule {path!r} was not called", remedy="Print the graph to see what runs."
    )


_MODULE = "a module"


def _describe(node: Node) -> str:
    if node.kind in ("parameter", "constant"):
        return f"a {node.kind}"
    if node.kind == "input":
        return "inside an argument"
    if not any(value.is_tensor for value in node.outputs):
        return "a call that gives no tensor"
    return "an op that C++ code runs, as in backward"
