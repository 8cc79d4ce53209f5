"""Captures a program again for export, to see where its numbers go and what state it keeps."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from graphtap import _C
from graphtap.analysis.accuracy import error_of
from graphtap.errors import CheckFailedError, ExportError
from graphtap.export import cases, dataflow, python_state, reference
from graphtap.export.interface import Interface
from graphtap.export.reference import Case
from graphtap.frames import watch
from graphtap.graph import Graph
from graphtap.monitor import Hints
from graphtap.monitor.instructions import Monitor
from graphtap.monitor.session import capture_under, monitor_for
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.numbers import Pending
from graphtap.recorder import Recorder
from graphtap.runtime.interrupts import RestoreOnInterrupt

_QUESTIONS = (torch.compiler.is_exporting, torch.compiler.is_compiling)


class Following(Monitor):
    """Does not fix the sizes that are put in a text, which is mostly a message for an error."""

    def on_format(self, flags: int, thing: object, *spec: str) -> Pending:
        if type(thing) is torch.Size and not any(spec) and self.numbers.among(thing):
            return self.numbers.compute(_show_size, tuple(thing))
        return super().on_format(flags, thing, *spec)


def _show_size(*sizes: int) -> str:
    return str(torch.Size(sizes))


class Exporting(Following):
    """Tells a program that asks that it is being exported.

    Libraries then leave out the shortcuts that test data.

    torch's own modules are not told, since their other path gives other results: no zeros for
    padding, for one.
    """

    is_exporting = True

    def on_call(
        self, function: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Pending:
        is_question = any(function is question for question in _QUESTIONS)
        if (
            is_question
            and self.is_exporting
            and watch.origin(watch.running_frame().f_code.co_filename) is watch.Origin.USER
        ):
            _C.replace_callee(lambda: True)
            return None
        return super().on_call(function, args, kwargs)


@dataclass
class _Capture:
    interface: Interface
    builder: RecordingBuilder


def for_export(interface: Interface, tolerance: float) -> Interface:
    """Of the graphs that do what the program does, the one that assumes least.

    Raises if it has state in Python.
    """
    if not reference.can_run_program(interface) or interface.graph.has_regions:
        return interface
    example = cases.example_case(interface)
    followed = _capture_stateless(interface, example)
    _require_same_as_captured(interface, example, tolerance)
    has_numbers = any(
        not v.is_tensor for node in dataflow.calls_of(interface.graph.nodes) for v in node.outputs
    )
    best = interface
    if followed and has_numbers and _agrees(followed, interface, [example], tolerance):
        best = followed
    if any(checks := dataflow.count_checks(best)):
        with reference.undisturbed(interface):
            told = _capture(interface, example, Exporting)
        varied = cases.varied_cases(interface)
        assumes_less = told is not None and dataflow.count_checks(told.interface) < checks
        if (
            told
            and assumes_less
            and _agrees(told.interface, interface, [example, *varied], tolerance)
        ):
            best = told.interface
            best.is_told_of_export = True
    return best


def on_case(interface: Interface, case: Case) -> Interface | None:
    """None unless the program has the same outputs there."""
    with reference.undisturbed(interface):
        found = _capture(interface, case, Following)
    is_alike = found and list(found.interface.outputs) == list(interface.outputs)
    return found.interface if found and is_alike else None


def _capture(
    interface: Interface, case: Case, kind: type[Monitor], varying: frozenset[str] = frozenset()
) -> _Capture | None:
    """None if the monitor cannot follow the program.

    What is said to be `varying` becomes an input.
    """
    graph, program = Graph(), interface.graph.program
    assert program is not None
    dims = {name: value.dims for name, value in interface.inputs.items() if any(value.dims)}
    args, kwargs, _ = reference.arguments_for(interface, case)
    try:
        with RestoreOnInterrupt(), reference.in_mode_of(interface):
            monitor = monitor_for(Recorder(graph), program, Hints(dims, set(varying)), cls=kind)
            track_roots(monitor.builder, interface)
            capture_under(monitor, program, args, kwargs)
        return _Capture(Interface(graph), monitor.builder)
    except Exception:
        return None


def track_roots(builder: RecordingBuilder, interface: Interface) -> None:
    """The program, and those of its arguments that every run shares."""
    graph = interface.graph
    name = "self" if isinstance(graph.program, torch.nn.Module) else graph.name
    builder.track_by_identity(graph.program, name)
    for name, argument in graph.arguments.items():
        for leaf in reference.fixed_objects(argument):
            builder.track_by_identity(leaf, name)


def _capture_stateless(interface: Interface, example: Case) -> Interface | None:
    """Follows state that one call changes through the next, to see if results depend on it."""
    with reference.undisturbed(interface):
        found = _capture(interface, example, Following)
        if found and (changed := python_state.changed(found.builder)):
            found = _capture(
                interface, example, Following, frozenset(change.step.path for change in changed)
            )
        if found:
            python_state.refuse_what_matters(found.interface, found.builder)
    return found.interface if found else None


def _require_same_as_captured(interface: Interface, example: Case, tolerance: float) -> None:
    # Verification has more to say of those.
    if any("escape" in node.marks for node in interface.graph.nodes):
        return
    if not _agrees(interface, interface, [example], tolerance):
        cause = (
            "the program no longer does what it did when captured, so it has "
            "state in Python that has changed since"
        )
        remedy = (
            "If it only sets itself up on its first call, capture it "
            "again. Otherwise pass that state in."
        )
        raise ExportError(cause, place=interface.graph.name, remedy=remedy)


def _agrees(candidate: Interface, original: Interface, given: list[Case], tolerance: float) -> bool:
    """Whether the candidate's graph gives what the program does.

    They are compared on the first case, and on any other that both accept.
    """
    if (list(candidate.inputs), list(candidate.outputs)) != (
        list(original.inputs),
        list(original.outputs),
    ):
        return False
    for case in given:
        if case is not given[0] and not reference.stays_on_known_paths(candidate, case):
            continue
        try:
            expected = reference.run_program(original, case)
        except Exception:
            if case is given[0]:
                raise
            continue
        try:
            actual = reference.run_graph(candidate, case)
        except CheckFailedError:
            if case is given[0]:
                return False
            continue
        except Exception:
            return False
        if any(error_of(a, e) > tolerance for a, e in zip(actual, expected)):
            return False
    return True
