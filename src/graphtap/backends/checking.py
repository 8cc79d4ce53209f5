"""Compares a backend with eager PyTorch, and finds the call that it gets wrong."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphtap.backends.segments import Backend, compile_segment, resolve
from graphtap.errors import GraphtapError
from graphtap.graph import Graph, Node, Value, evaluator
from graphtap.graph.restoring import restoring
from graphtap.graph.signatures import as_arguments, full_name
from graphtap.graph.trees import leaves, map_tree
from graphtap.lowering import Segment, can_lower
from graphtap.recorder import Recorder, record_call


def check(
    backend: Backend,
    program: Callable[..., object] | None = None,
    args: object = (),
    *,
    level: str = "aten",
    rtol: float | None = 1e-4,
    atol: float | None = 1e-5,
) -> None:
    """Raise an error that names the first node on which `backend` differs from eager, if there is
    one.

    With no program, it tries a set of small ones that cover common ops. Gradients are not compared.
    """
    backend = resolve(backend, level)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        given = [(program, as_arguments(program, args), None)] if program else _samples()
        for function, arguments, fresh in given:
            graph = Graph()
            record_call(Recorder(graph), function, arguments, {})
            with restoring(graph):
                Trial(graph, fresh, backend, level, {"rtol": rtol, "atol": atol}).run()


def _samples() -> Iterator[tuple[Callable[..., object], tuple[Tensor, ...], tuple[Tensor, ...]]]:
    """Each program with inputs to compile it for, and others to run it on."""
    torch.default_generator.manual_seed(0)
    convolutional = (
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
    )
    programs: list[tuple[Callable[..., object], list[tuple[int, ...]]]] = [
        (_pointwise, [(3, 5), (5,)]),
        (_reductions, [(4, 6)]),
        (_views, [(4, 6)]),
        (_attention, [(2, 3, 8)]),
        (nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)), [(3, 6)]),
        (nn.Sequential(*convolutional).eval(), [(1, 2, 6, 6)]),
    ]
    for program, shapes in programs:
        yield program, tuple(map(torch.randn, shapes)), tuple(map(torch.randn, shapes))


def _pointwise(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x > y, (x * y).sin() + y.exp(), (x - y).relu().tanh() / 2).sigmoid()


def _reductions(x: Tensor) -> tuple[Tensor, ...]:
    return x.sum(0), x.mean(1, keepdim=True), x.softmax(-1), x.argmax(1)


def _views(x: Tensor) -> Tensor:
    joined = torch.cat([x.t().reshape(4, 6), x[:, ::2]], 1)
    joined[:, 1:3] = 0
    return joined


def _attention(x: Tensor) -> Tensor:
    return functional.softmax(x @ x.transpose(1, 2), -1) @ x


class Trial:
    def __init__(
        self, graph: Graph, fresh: Any, backend: Backend, level: str, tolerance: dict[str, Any]
    ) -> None:
        self._graph, self._backend, self._level, self._tolerance = graph, backend, level, tolerance
        self._inputs = graph.tensors | dict(zip(graph.inputs, fresh or ()))
        self._nodes = [
            node for node in graph.nodes if node.target is not None and "failed" not in node.marks
        ]

    def run(self) -> None:
        """Backends get the stretches between checks and calls that cannot be lowered, as they do
        from `compile`.
        """
        examples, inputs = _copied(self._graph.tensors), _copied(self._inputs)
        start = 0
        for end, node in enumerate([*self._nodes, None]):
            if node is None or not _is_lowerable(node):
                if start < end:
                    self._compare(start, end, examples, inputs)
                for env in (examples, inputs) if node else ():
                    evaluator.run(self._nodes[start : end + 1], env, self._graph.mode)
                start = end + 1

    def _compare(
        self, start: int, end: int, examples: dict[Value, object], inputs: dict[Value, object]
    ) -> None:
        def fault(stop: int) -> str | None:
            return self._fault(start, stop, examples, inputs)

        if fault(end):
            stop = (
                start
                + 1
                + bisect_left(range(start + 1, end), True, key=lambda stop: bool(fault(stop)))
            )
            node = self._nodes[stop - 1]
            cause = (
                f"the backend differs from eager at {node.name!r} "
                f"({full_name(node.target)}) in {self._graph.name}"
            )
            raise GraphtapError(f"{cause}: {fault(stop)}", place=node.source)

    def _fault(
        self, start: int, stop: int, examples: dict[Value, object], inputs: dict[Value, object]
    ) -> str | None:
        """What is wrong with the values that these nodes leave for those after them."""
        needed = {value for node in self._nodes[stop:] for value in node.inputs}
        needed.update(leaves(self._graph.output, Value))
        segment = Segment.of(self._nodes[start:stop], needed, self._graph.mode, self._graph.tensors)

        def outputs(backend: Backend) -> Any:
            shown, given = (
                evaluator.substitute(segment.inputs, _copied(env)) for env in (examples, inputs)
            )
            with restoring(self._graph):
                plan = compile_segment(segment, shown, backend, level=self._level)
            with restoring(self._graph):
                return map_tree(_copy, (plan(*given), given))

        expected = outputs("reference")
        try:
            torch.testing.assert_close(
                outputs(self._backend), expected, equal_nan=True, **self._tolerance
            )
        except AssertionError as error:
            return " ".join(str(error).partition("The failure occurred")[0].split())
        except Exception as error:
            return f"it raised {error!r}"
        return None


def _is_lowerable(node: Node) -> bool:
    return can_lower(node) and any(value.is_tensor for value in (*node.outputs, *node.writes))


def _copy(item: object) -> object:
    return item.clone() if isinstance(item, Tensor) else item


def _is_state(value: Value) -> bool:
    return value.first.node.kind in ("parameter", "constant")


def _copied(env: dict[Value, object]) -> dict[Value, object]:
    """The program may write any of these.

    Its state stays its own, since a module that is called whole uses that.
    """
    return {value: item if _is_state(value) else _copy(item) for value, item in env.items()}
