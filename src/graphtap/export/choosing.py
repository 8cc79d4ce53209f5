"""The graphs that an export tries: one with every path first, and the example's own path last."""

from __future__ import annotations

from collections.abc import Iterator

from graphtap.export import dataflow, reference
from graphtap.export.flow import whole
from graphtap.export.flow.exploring import Lessons
from graphtap.export.format import Format
from graphtap.export.interface import Interface
from graphtap.export.planning import Planner
from graphtap.export.reference import Case
from graphtap.export.report import reason_of
from graphtap.graph.ir import Node, all_nodes


def whole_programs(interface: Interface, given: list[Case]) -> Iterator[Interface]:
    """Graphs with both arms of each branch, the best first. Raises if none can be made."""
    can_explore = reference.can_run_program(interface) and not interface.graph.has_regions
    has_loops = any(map(dataflow.splits_into_rows, interface.graph.nodes))
    if not (can_explore and (has_loops or any(dataflow.count_checks(interface)))):
        return
    found = whole.explored(interface, given, _checks_of, lessons := Lessons())
    if found is not interface:
        yield found
    # What a loop does with its index may be more than a format can do with an unknown number.
    if any(name[0] is range for name in lessons.widened - lessons.kept):
        yield whole.explored(interface, given, _checks_of, Lessons(unrolls_ranges=True))


def _checks_of(interface: Interface) -> dict[Node, bool]:
    return Planner(interface, Format()).checks()


def note_failure(interface: Interface, error: Exception) -> None:
    """Has each of the graph's checks say why it is no branch."""
    interface.unexplored = dict.fromkeys(all_nodes(interface.graph.nodes), reason_of(error))
