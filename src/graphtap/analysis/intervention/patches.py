"""The functions that were given to `patch`, and whether their names have been found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from graphtap.analysis.intervention.names import KnownNames
from graphtap.graph import Graph

Function = Callable[[Any], object]


class Patches:
    """A name has to be reached once. Later calls may take a branch that passes it by."""

    def __init__(self, functions: dict[str, tuple[Function, ...]]) -> None:
        self.functions = functions
        self._unreached = set(functions)
        self._known = KnownNames()

    def followed_by(self, later: Mapping[str, Function]) -> Patches:
        added = {name: (*self.functions.get(name, ()), later[name]) for name in later}
        return Patches(self.functions | added)

    def note_run(
        self, reached: Iterable[str], graph: Graph, modules: Mapping[str, nn.Module]
    ) -> None:
        self._unreached = self._unreached.difference(reached)
        if self._unreached:
            self._known.add(graph, modules)

    def require_reached(self) -> None:
        for name in self.functions:
            if name in self._unreached:
                raise self._known.error_for(name)
