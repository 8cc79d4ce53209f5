"""Tries a program on inputs that nobody chose, and stops it before it does anything that lasts."""

from __future__ import annotations

from graphtap.export import cases
from graphtap.export.flow.exploring import Explorer, Lessons
from graphtap.export.flow.forcing import Halt, Line, Run
from graphtap.export.flow.snapshots import Name
from graphtap.export.interface import Interface
from graphtap.export.reference import Case
from graphtap.graph.restoring import restoring


class _Bystander(Explorer):
    """A guide that lets each branch go its own way."""

    def opens(self, line: Line | None, origins: frozenset[object]) -> bool:
        return False

    def is_widened(self, name: Name) -> bool:
        return False

    def watch(self, case: Case, is_example: bool) -> None:
        self._is_example = is_example
        Run(self._interface, self).start(case)


def is_harmless(interface: Interface, case: Case) -> bool:
    """Whether the program gives a result, with no lasting effect that the example lacks."""
    guide = _Bystander(interface, Lessons(), [])
    try:
        with restoring(interface.graph):
            guide.watch(cases.example_case(interface), is_example=True)
            guide.watch(case, is_example=False)
    except (Halt, Exception, SystemExit):
        return False
    return True
