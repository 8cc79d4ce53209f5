"""Where a program's time, FLOPs and memory go."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from graphtap.analysis import costs, units
from graphtap.errors import GraphtapError
from graphtap.graph import Graph, Node, evaluator, outward
from graphtap.graph.interpreter import successful_calls
from graphtap.graph.modes import switched
from graphtap.graph.printer import printable
from graphtap.graph.restoring import accelerators_of, restoring
from graphtap.graph.trees import leaves
from graphtap.recorder import Observer, Recorder, record_call

COLUMNS = ("time", "spread", "share", "FLOPs", "memory")


class Cost(NamedTuple):
    seconds: float  # the median over the runs
    spread: float  # half the distance between the quartiles
    flops: int
    memory: int  # bytes of the new tensors that the calls returned


@dataclass(frozen=True, repr=False)
class Profile:
    graph: Graph
    runs: int  # none on the meta device
    total: Cost
    nodes: dict[str, Cost]  # by name, in order
    # By path; each includes the modules that it calls, and its part of backward.
    modules: dict[str, Cost]
    peak_memory: int  # the most bytes that tensors made by the program held at once

    def summary(self) -> str:
        parts = [
            units.flops(self.total.flops),
            f"{units.size(self.peak_memory)} of new tensors at the peak",
        ]
        if self.runs:
            spread = units.duration(self.total.spread)
            parts.insert(
                0,
                (
                    f"{units.duration(self.total.seconds)} ± {spread} over "
                    f"{units.plural(self.runs, 'run')}"
                ),
            )
        return f"{printable(self.graph.name)}: {', '.join(parts)}"

    def rows(self, table: dict[str, Cost], top: int) -> list[tuple[str, ...]]:
        """The costliest entries of `nodes` or `modules` as text: a name, then `COLUMNS`."""
        whole = self.total.seconds or self.total.flops or 1
        return [
            (
                printable(name),
                units.duration(cost.seconds) if self.runs else "-",
                f"± {units.duration(cost.spread)}" if self.runs else "-",
                f"{(cost.seconds if self.runs else cost.flops) / whole:.1%}",
                units.flops(cost.flops) if cost.flops else "-",
                units.size(cost.memory) if cost.memory else "-",
            )
            for name, cost in sorted(table.items(), key=lambda entry: entry[1], reverse=True)[:top]
        ]

    def __repr__(self) -> str:
        tables = [
            [(title, *COLUMNS), *self.rows(table, 10)] for title, table in self.tables().items()
        ]
        return "\n\n".join([self.summary(), *("\n".join(units.aligned(table)) for table in tables)])

    def tables(self) -> dict[str, dict[str, Cost]]:
        return {
            title: table
            for title, table in (("module", self.modules), ("node", self.nodes))
            if table
        }


def measure(
    graph: Graph,
    program: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    runs: int,
) -> Profile:
    """Capture the program into `graph`, warm up once, and time each call `runs` times."""
    if type(runs) is not int or runs < 1:
        raise GraphtapError(f"runs is {runs!r}", remedy="Give a whole number, 1 or more.")
    memory = _PeakMemory()
    record_call(Recorder(graph, observer=memory), program, args, kwargs)
    calls = [node for node in graph.nodes if node.target is not None and node.kind != "check"]
    devices = {value.device for node in graph.nodes for value in node.outputs if value.device}
    runs *= torch.device("meta") not in devices
    times = np.array(
        [_time(graph, calls) for _ in range(runs + 1)][1:] if runs else [[0.0] * len(calls)]
    )
    flops, sizes = [costs.flops(node) for node in calls], [costs.memory(node) for node in calls]

    def cost(members: Sequence[int]) -> Cost:
        low, middle, high = map(float, np.percentile(times[:, members].sum(axis=1), (25, 50, 75)))
        return Cost(
            middle, (high - low) / 2, sum(flops[i] for i in members), sum(sizes[i] for i in members)
        )

    modules: dict[str, list[int]] = {}
    for index, node in enumerate(calls):
        for path in _modules_around(node):
            modules.setdefault(path, []).append(index)
    nodes = {node.name: cost([index]) for index, node in enumerate(calls)}
    by_module = {path: cost(members) for path, members in modules.items()}
    return Profile(graph, runs, cost(range(len(calls))), nodes, by_module, memory.peak)


def _modules_around(node: Node) -> list[str]:
    paths = [scope.name for scope in outward(node.scope) if scope.kind == "module" and scope.name]
    return list(dict.fromkeys(reversed(paths)))


class _PeakMemory(Observer):
    """Follows each new storage until it is freed, to count all that keeps it alive."""

    def __init__(self) -> None:
        self.peak = self._held = 0
        self._live: dict[int, weakref.ref[object]] = {}

    def recorded(self, node: Node, result: object) -> None:
        for value, tensor in zip(
            (v for v in node.outputs if v.is_tensor), leaves(result, torch.Tensor)
        ):
            if value.base is None and value.same is None and torch._C._has_storage(tensor):
                self._follow(torch._C.TensorBase.untyped_storage(tensor))

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def freed(_: object) -> None:
            self._held -= size
            self._live.pop(key, None)

        if key not in self._live:
            self._live[key] = weakref.ref(storage, freed)
            self._held += size
            self.peak = max(self.peak, self._held)


def _time(graph: Graph, calls: list[Node]) -> list[float]:
    accelerators = accelerators_of(graph)
    dead = evaluator.last_uses(list(successful_calls(calls)), keep=())
    times = [0.0] * len(calls)
    with restoring(graph):
        env = graph.tensors | {value: _example(graph, value) for value in graph.inputs}
        for index, node in enumerate(calls):
            for call in successful_calls([node]):
                with switched(graph.mode, call.mode) if call.mode != graph.mode else nullcontext():
                    times[index] += _time_call(call, env, accelerators)
                for value in dead[call]:
                    env.pop(value, None)
    return times


def _example(graph: Graph, value: Any) -> object:
    example = graph.tensors[value]
    return example.detach().requires_grad_().clone() if value.requires_grad else example.clone()


def _time_call(call: Node, env: evaluator.Environment, accelerators: list[torch.device]) -> float:
    try:
        function, (args, kwargs) = (
            evaluator.callable_of(call),
            evaluator.substitute((call.args, call.kwargs), env),
        )
        _wait_for(accelerators)
        start = perf_counter()
        result = function(*args, **kwargs)
        _wait_for(accelerators)
        seconds = perf_counter() - start
        evaluator.Evaluator(env).bind(call.result, result)
    except Exception as error:
        cause = f"{printable(call.name)} could not be run again ({type(error).__name__}: {error})"
        raise GraphtapError(
            cause, place=call.source, remedy="Profile a part that repeats as it is."
        ) from error
    return seconds


def _wait_for(accelerators: list[torch.device]) -> None:
    for device in accelerators:
        torch.accelerator.synchronize(device)
