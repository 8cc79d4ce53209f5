"""Capturing, and the graph that users get: the IR's, with the ways to show, save and
question it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from graphtap import graph as ir
from graphtap import saving
from graphtap.analysis import nans
from graphtap.analysis.diff import Diff
from graphtap.analysis.profile import Profile, measure
from graphtap.errors import warn_of_fallback
from graphtap.graph.evaluator import evaluate
from graphtap.graph.signatures import as_arguments
from graphtap.monitor import Hints
from graphtap.monitor.session import capture_dynamic
from graphtap.recorder import Recorder, record_call, recording
from graphtap.runtime.interrupts import RestoreOnInterrupt
from graphtap.signals import is_interrupt


class Graph(ir.Graph):
    """What a program did to tensors, in order."""

    def __call__(self, *inputs: object) -> Any:
        """Make the recorded calls again, on one tensor for each of `inputs`."""
        return evaluate(self, *inputs)

    def save(self, path: str | os.PathLike[str], **options: object) -> Any:
        """Write the graph in the format that the suffix names.

        An existing file is replaced only on success.
        """
        return saving.save(self, path, **options)

    def explore(self, *, check_inputs: list[object] | None = None) -> Graph:
        """A graph with both arms of each branch, and with loops in place of their passes.

        It runs the program again. What cannot be explored stays a check.
        """
        from graphtap.export.pipeline import explore

        return Graph(**vars(explore(self, check_inputs)))

    def to_fx(self, level: str = "call") -> GraphModule:
        """A module that makes the recorded calls.

        Level "module" keeps leaf modules whole; "aten" lowers to ops.
        """
        from graphtap.fx.module import to_fx

        return to_fx(self, level)

    def to_exported_program(self) -> ExportedProgram:
        """What `save` puts in a .pt2 file."""
        from graphtap.export.pipeline import to_exported_program

        return to_exported_program(self)

    def show(
        self, *, depth: int | None = None, profile: Profile | None = None, diff: Diff | None = None
    ) -> None:
        """Open the page in a browser, or inline in a notebook.

        The options are those of `save("g.html")`.
        """
        from graphtap.viewer import page

        page.show(page.render(self, depth=depth, profile=profile, diff=diff), repr(self))

    def _repr_html_(self) -> str:
        from graphtap.viewer import page

        return page.embed(page.render(self))

    def first_nan(self) -> ir.Node | None:
        """The node where a NaN or an infinity is first born, masks aside.

        It needs `values=True`.
        """
        return nans.first_nan(self)


def capture(
    program: Callable[..., object],
    args: object = (),
    kwargs: dict[str, object] | None = None,
    *,
    dynamic: object = None,
    values: bool = False,
) -> Graph:
    """Run `program(*args, **kwargs)` once, and return its graph.

    `values=True` keeps statistics of each tensor.
    """
    graph = Graph(keywords=tuple(_as_keywords(kwargs)))
    call = (
        Recorder(graph, values=values),
        program,
        as_arguments(program, args),
        _as_keywords(kwargs),
    )
    with RestoreOnInterrupt():
        if dynamic is None or dynamic is False:
            record_call(*call)
        else:
            capture_dynamic(*call, Hints(dynamic))
    return graph


def load(path: str | os.PathLike[str], *, bind: Mapping[str, object] | None = None) -> Graph:
    """Read a graph that was saved as .json.

    `bind` supplies, by name, what is not torch's: extensions, Functions.
    """
    from graphtap.serialize.reader import read

    graph = Graph()
    read(graph, Path(path).expanduser(), bind or {})
    return graph


def profile(
    program: Callable[..., object],
    args: object = (),
    kwargs: dict[str, object] | None = None,
    *,
    runs: int = 10,
) -> Profile:
    """Run the program once, then time each of its calls `runs` times.

    Print the result, or show its graph with it.
    """
    return measure(Graph(), program, as_arguments(program, args), _as_keywords(kwargs), runs)


def _as_keywords(kwargs: object) -> dict[str, object]:
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"kwargs is a {type(kwargs).__name__}, not a dict. Pass "
            "several arguments as a tuple: (x, y)."
        )
    return dict(kwargs or {})


class record:
    """`with record() as graph:` puts all that the block does to tensors in `graph`."""

    def __init__(self, *, values: bool = False) -> None:
        self._values = values

    def __enter__(self) -> Graph:
        graph = Graph()
        self._recorder = Recorder(graph, values=self._values)
        self._recording = recording(self._recorder)
        self._recording.__enter__()
        return graph

    def __exit__(self, *raised: object) -> None:
        self._recording.__exit__(*raised)
        if (error := self._recorder.error) and not is_interrupt(error):
            warn_of_fallback(f"graphtap stopped recording after an error of its own: {error!r}")
