"""GRAPHTAP_VERIFY=1: each run of a backend's plan is compared with the reference evaluator."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphtap.backends.checking import Trial
from graphtap.backends.segments import compile_segment
from graphtap.errors import GraphtapError, GraphtapWarning
from graphtap.graph import Graph, Node
from graphtap.lowering import Segment

_RELATIVE, _OF_SCALE = 1e-3, 1e-4


def verified(
    plan: Callable[..., Any], segment: Segment, written: list[int], backend: object, level: str
) -> Any:
    """`plan`, but warning of any difference. The program gets the evaluator's results."""
    reference = compile_segment(segment, (), "reference")

    def run(*inputs: object) -> Any:
        before, copies = _copied(inputs, written), _copied(inputs, written)
        generators = [
            (item, item.get_state()) for item in inputs if isinstance(item, torch.Generator)
        ]
        with torch.random.fork_rng(devices=[]):
            actual = plan(*copies)
        for generator, state in generators:
            generator.set_state(state)
        if actual is None:
            return None
        expected = reference(*inputs)
        assert expected is not None
        pairs = [*zip(actual, expected), *((copies[i], inputs[i]) for i in written)]
        if fault := next(filter(None, (_difference(*pair) for pair in pairs)), None):
            warnings.warn(
                f"GRAPHTAP_VERIFY: {_blame(segment, before, backend, level) or fault}",
                GraphtapWarning,
                2,
            )
        return expected

    return run


def _copied(inputs: Sequence[Any], written: list[int]) -> list[object]:
    return [item.clone() if position in written else item for position, item in enumerate(inputs)]


def _difference(actual: object, expected: Any) -> str | None:
    is_inexact = (
        isinstance(expected, Tensor) and expected.is_floating_point() and expected.numel() > 0
    )
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if is_inexact else 0
    try:
        torch.testing.assert_close(
            actual,
            expected,
            rtol=(_RELATIVE if is_inexact else 0.0),
            atol=_OF_SCALE * scale,
            equal_nan=True,
        )
    except AssertionError as error:
        return f"a result differs from eager's: {' '.join(str(error).split())}"
    return None


def _blame(segment: Segment, inputs: list[object], backend: Any, level: str) -> str | None:
    nodes = [*segment.nodes, Node("output", "output", args=(segment.outputs,))]
    graph = Graph(
        nodes, "this stage", segment.mode, {**segment.literals, **dict(zip(segment.inputs, inputs))}
    )
    try:
        with torch.random.fork_rng(devices=[]):
            Trial(graph, None, backend, level, {"rtol": _RELATIVE, "atol": _OF_SCALE}).run()
    except GraphtapError as error:
        return str(error)
    return None
