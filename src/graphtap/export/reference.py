"""Runs the captured program, or its graph, again, and leaves the user's state as it was."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphtap.errors import ExportError
from graphtap.export.interface import Interface, as_tensor
from graphtap.graph import Node, Value, evaluator
from graphtap.graph.interpreter import successful_calls
from graphtap.graph.modes import current_mode, switched
from graphtap.graph.restoring import restoring
from graphtap.graph.signatures import name_arguments
from graphtap.graph.trees import (
    all_leaves,
    leaves,
    map_tree,
    named_leaves,
    put_together,
    take_apart,
)

SEED = 0
MOST_PASSES = 2000  # of a loop, on inputs that nobody chose


@dataclass
class Case:
    """One set of inputs: the file's, and the program's arguments taken apart."""

    name: str
    tensors: list[Tensor]
    arguments: dict[str, object]


@contextmanager
def undisturbed(interface: Interface, seed: int = SEED) -> Iterator[None]:
    """Restores the RNG, the tensors that the graph writes, and the attributes of modules."""
    graph = interface.graph
    contents: dict[int, tuple[Any, Any]] = {}

    def remember(module: nn.Module, args: object = ()) -> None:
        if id(vars(module)) not in contents:
            for attributes in map(vars, module.modules()):
                containers = [
                    attributes,
                    *(item for item in attributes.values() if isinstance(item, list | dict | set)),
                ]
                for container in containers:
                    contents.setdefault(id(container), (container, copy.copy(container)))

    if isinstance(owner := getattr(graph.program, "__self__", graph.program), nn.Module):
        remember(owner)
    in_arms = [(write, read()) for read, write in interface.python_state]
    try:
        with (
            restoring(graph),
            torch.random.fork_rng(),
            nn.modules.module.register_module_forward_pre_hook(remember),
        ):
            torch.manual_seed(seed)
            yield
    finally:
        for write, before in in_arms:
            write(before)
        for container, before in contents.values():
            if type(container).__module__ in ("builtins", "collections"):
                container.clear()
                container.extend(before) if isinstance(container, list) else container.update(
                    before
                )


def can_run_program(interface: Interface) -> bool:
    """Some programs cannot be called again.

    A training step would step the user's optimizer, and a cache that was passed in empty has been
    filled since.
    """
    graph = interface.graph
    trains = any(node.phase != "forward" for node in graph.nodes)
    has_filled = any(leaves(take_apart(thing), Tensor) for thing in fixed_objects(graph.arguments))
    return graph.program is not None and not trains and not has_filled


def fixed_objects(arguments: object) -> list[object]:
    """The arguments, or the parts of them, that are not inputs of the graph."""
    return [leaf for leaf in all_leaves(arguments) if type(leaf) is not Value]


def arguments_for(
    interface: Interface, case: Case
) -> tuple[tuple[object, ...], dict[str, object], dict[str, Tensor]]:
    """The program's args and kwargs on copies of the case's tensors, and the copies by path."""
    program, copies = interface.graph.program, dict[int, Tensor]()
    assert program is not None

    def copied(leaf: object) -> Any:
        return (
            copies.setdefault(id(leaf), leaf.detach().clone()) if isinstance(leaf, Tensor) else leaf
        )

    arguments = map_tree(copied, case.arguments)
    kwargs, args = put_together(arguments), []
    for name in name_arguments(program, (None,) * len(kwargs), {}):
        if name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return tuple(args), kwargs, dict(named_leaves(arguments, Tensor))


def in_mode_of(interface: Interface) -> AbstractContextManager[None]:
    return switched(current_mode(), interface.graph.mode)


def run_program(interface: Interface, case: Case, seed: int = SEED) -> list[Tensor]:
    """What the program gives for each of the interface's outputs."""
    graph = interface.graph
    assert graph.program is not None
    args, kwargs, given = arguments_for(interface, case)
    with undisturbed(interface, seed), in_mode_of(interface):
        result = take_apart(graph.program(*args, **kwargs))
        found = {
            path: leaf for kind in (Tensor, int, float) for path, leaf in named_leaves(result, kind)
        }
        if missing := [path for path in interface.paths if path not in found]:
            raise ExportError(
                f"on {case.name} the program's result has no {missing[0] or 'tensor'}"
            )
        written = [
            given[v.name] if v.node.kind == "input" else graph.tensors[v] for v in interface.written
        ]
        return [
            as_tensor(t).detach().clone()
            for t in (*(found[path] for path in interface.paths), *written)
        ]


def run_graph(
    interface: Interface,
    case: Case,
    seed: int = SEED,
    wanted: Sequence[Value] = (),
    most_passes: int | None = None,
) -> list[Tensor]:
    """What the recorded calls give for the outputs, or for `wanted` as each of them is made."""
    kept = dict.fromkeys(wanted)
    for node, env in _steps(interface, case.tensors, seed, most_passes=most_passes):
        kept |= {
            value: env[value].detach().clone()
            for value in (node.outputs if node else ())
            if value in kept
        }
    outputs = (
        kept.values() if wanted else evaluator.substitute(list(interface.outputs.values()), env)
    )
    return [as_tensor(output).detach() for output in outputs]


def stays_on_known_paths(interface: Interface, case: Case) -> bool:
    """Whether the program is safe to run on inputs that nobody chose.

    On another path it might do anything, and a loop might never end.
    """
    if not any(node.kind == "check" or node.regions for node in interface.graph.nodes):
        return True
    try:
        run_graph(interface, case, most_passes=MOST_PASSES)
    except Exception:
        return False
    return True


def arguments_of(interface: Interface, calls: Sequence[Node]) -> dict[Node, Any]:
    """What each of these calls is given for the example inputs, as far as sizes and types go."""
    found: dict[Value, Any] = {}
    for _, env in _steps(interface, interface.examples(), SEED, inside=calls):
        found = env
    for value in (value for call in calls for value in call.inputs):
        if value not in found and value.same not in found:  # it is made in a region
            found[value] = _zeros_like(value) if value.is_tensor else value.sample
    return {
        call: map_tree(_detached, evaluator.substitute((call.args, call.kwargs), found))
        for call in calls
    }


def _zeros_like(value: Value) -> Tensor:
    return torch.zeros(value.shape, dtype=value.dtype, device=value.device)


def _detached(leaf: object) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _steps(
    interface: Interface,
    inputs: list[Tensor],
    seed: int,
    inside: Sequence[Node] = (),
    most_passes: int | None = None,
) -> Iterator[tuple[Node | None, dict[Value, Any]]]:
    """Make the calls one by one, and enter the Functions that hold one of `inside`."""
    graph = interface.graph
    env = {
        node.outputs[0]: node.outputs[0].sample for node in graph.nodes[:-1] if node.target is None
    }
    env |= (
        graph.tensors
        | interface.fresh_state()
        | {v: t.clone() for v, t in zip(interface.inputs.values(), inputs)}
    )

    def calls(nodes: Sequence[Node]) -> Iterator[Node]:
        for node in successful_calls(nodes):
            yield from calls(node.inner) if set(inside) & set(node.walk()) else [node]

    with undisturbed(interface, seed), warnings.catch_warnings(action="ignore"):
        yield None, env
        for node in calls(graph.nodes):
            evaluator.run([node], env, current_mode(), most_passes=most_passes)
            yield node, env
