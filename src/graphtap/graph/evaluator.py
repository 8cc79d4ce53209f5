"""What a graph means: make its calls again, in order."""

import warnings
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
import torch

from graphtap.errors import CheckFailedError, GraphtapError, GraphtapWarning
from graphtap.graph.interpreter import Interpreter, mode_to_call_in, successful_calls
from graphtap.graph.ir import Graph, Node, Region, Value, all_nodes
from graphtap.graph.modes import Mode, switched
from graphtap.graph.targets import Unbound, expect
from graphtap.graph.trees import leaves, map_tree, put_together

Environment = dict[Value, object]


def evaluate(graph: Graph, *inputs: object) -> object:
    """Run a graph on one tensor for each of `graph.inputs`."""
    if len(inputs) != len(graph.inputs):
        names = ", ".join(value.name for value in graph.inputs)
        raise GraphtapError(
            f"the graph takes {len(graph.inputs)} inputs ({names}), but got {len(inputs)}"
        )
    require_runnable(graph)
    warn_of_escapes(graph)
    env = graph.tensors | dict(zip(graph.inputs, inputs))
    run(graph.nodes, env, graph.mode, keep=graph.nodes[-1].inputs if graph.nodes else ())
    return put_together(substitute(graph.output, env))


def require_runnable(graph: Graph) -> None:
    if not graph.complete:
        raise GraphtapError("recording stopped early, so the graph is not the whole program")
    # A loaded graph has none.
    for node in successful_calls(all_nodes(graph.nodes)) if graph.program is None else ():
        for unbound in leaves((node.target, node.args, node.kwargs), Unbound):
            remedy = f"Supply it with graphtap.load(path, bind={{{unbound.key!r}: ...}})."
            raise GraphtapError(
                f"the file only describes {unbound.key!r}", place=node.source, remedy=remedy
            )


def warn_of_escapes(graph: Graph) -> None:
    escapes = (node for node in all_nodes(graph.nodes) if "escape" in node.marks)
    if places := dict.fromkeys(str(node.source) for node in escapes):
        cause = f"memory left graphtap's sight at {', '.join(list(places)[:5])}"
        warnings.warn(
            f"{cause}: what was done to it there is not in the graph", GraphtapWarning, stacklevel=3
        )


def run(
    nodes: Sequence[Node],
    env: Environment,
    mode: Mode,
    keep: Iterable[Value] | None = None,
    most_passes: int | None = None,
) -> None:
    """Add the nodes' values to `env`.

    Given `keep`, every other value is dropped after its last use. A loop that goes round more than
    `most_passes` times fails as a check does.
    """
    calls = list(successful_calls(nodes))
    dead = last_uses(calls, keep) if keep is not None else {}
    evaluator = Evaluator(env)
    evaluator.most_passes = most_passes
    for node in calls:
        if (wanted := mode_to_call_in(node)) == mode:
            evaluator.call(node)
        else:
            with switched(mode, wanted):
                evaluator.call(node)
        for value in dead.get(node, ()):
            env.pop(value, None)


class Evaluator(Interpreter[Any]):
    """Makes the calls on real objects, in whatever mode is in force."""

    most_passes: int | None = None

    def call(self, node: Node) -> None:
        if node.regions:
            self.bind(node.result, self._cond(node) if node.kind == "cond" else self._loop(node))
            return
        args, kwargs = substitute((node.args, node.kwargs), self.env)
        shares_memory = node.target in (torch.as_tensor, torch.asarray)
        if shares_memory and node.args and type(node.args[0]) is np.ndarray:
            args = (args[0].copy("K"), *args[1:])  # the result may be written
        try:
            result = callable_of(node)(*args, **kwargs)
        except CheckFailedError as error:
            place = error.place or node.source
            raise CheckFailedError(error.cause, place=place, remedy=error.remedy) from None
        self.bind(node.result, result)

    def _cond(self, node: Node) -> Any:
        then, otherwise = node.regions
        return self._region(node, then if substitute(node.args[0], self.env) else otherwise, ())

    def _loop(self, node: Node) -> Any:
        goes_on, carried = substitute(node.args[:2], self.env)
        passes = 0
        while goes_on:
            if passes == self.most_passes:
                raise CheckFailedError(f"the loop went round {passes} times", place=node.source)
            passes += 1
            goes_on, *carried = self._region(node, node.regions[0], carried)
        return carried

    def _region(self, owner: Node, region: Region, arguments: Sequence[object]) -> Any:
        env = self.env | dict(zip(region.parameters, arguments))
        run(region.nodes, env, owner.mode, leaves(region.results, Value), self.most_passes)
        return substitute(region.results, env)

    def item(self, result: Any, key: object) -> object:
        return result[key]

    def require_length(self, result: Sized, template: Sized) -> None:
        expect(len(result), len(template))


def callable_of(node: Node) -> Any:
    return node.target.apply if node.kind == "function" else node.target


def substitute(tree: object, env: Environment) -> Any:
    return map_tree(lambda leaf: _look_up(leaf, env) if type(leaf) is Value else leaf, tree)


def _look_up(value: Value, env: Environment) -> object:
    if value in env:
        return env[value]
    if value.same in env:
        return env[value.same]
    cause = f"there is no tensor for {value!r}"
    raise GraphtapError(
        cause, place=value.node.source, remedy="A saved graph runs only if saved with weights=True."
    )


def last_uses(nodes: Sequence[Node], keep: Iterable[Value]) -> dict[Node, list[Value]]:
    """For each node, the values that nothing after it needs."""
    needed = {alias for value in keep for alias in (value, value.same)}
    dead: dict[Node, list[Value]] = {}
    for node in reversed(nodes):
        used = [
            *node.outputs,
            *(alias for value in node.inputs for alias in (value, value.same) if alias),
        ]
        dead[node] = [value for value in dict.fromkeys(used) if value not in needed]
        needed.update(used)
    return dead
