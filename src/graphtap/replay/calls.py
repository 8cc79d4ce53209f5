"""Steps that make a graph's calls again, one by one, through autograd.

They do what the evaluator does, from C.
"""

from __future__ import annotations

import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
import torch

from graphtap import _C
from graphtap.errors import CheckFailedError
from graphtap.graph import Mode, Node, Value
from graphtap.graph.interpreter import Interpreter, mode_to_call_in, successful_calls
from graphtap.graph.trees import leaves, make_tuple
from graphtap.lowering import Segment
from graphtap.monitor import Recording, Step
from graphtap.monitor.state.steps import values_in
from graphtap.replay.journal import Journal
from graphtap.replay.routine import assemble
from graphtap.runtime import spares
from graphtap.runtime.memory import LARGE_TENSOR, make_room, new_bytes
from graphtap.signals import reraise_interrupt

# Calls that have got no plan by then never will, and trimming the heap would slow them for good.
_WARM_UP_SECONDS = 120


class PartlyDoneError(Exception):
    """`error` came after writes that cannot be undone, so the program must not run again."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def placeholder(name: str = "") -> Step:
    return Step(placeholder, path=name)


def mode_at_replay(recording: Recording, node: Node) -> Mode:
    """With backward among the calls, none of them needs autograd."""
    mode = mode_to_call_in(node)
    return mode._replace(grad=False) if recording.differentiates else mode


def _make_room_until(deadline: float, size: int) -> None:
    if time.monotonic() < deadline:
        make_room(size)


class Emitter(Interpreter[object]):
    """Collects the steps of one routine, whose first input is a Journal."""

    def __init__(self, recording: Recording, ambient: Mode) -> None:
        super().__init__(dict(recording.graph.tensors))
        self.recording, self.ambient = recording, ambient
        self.journal = placeholder("journal")
        self.steps: list[Step] = []
        self.nodes: dict[Step, Node] = {}  # whose failure each step's is
        self.trims: set[Step] = set()  # of the heap, which is worth its cost only while warming up
        self._mode = ambient

    def add(self, function: Callable[..., object], *args: object, **options: Any) -> Step:
        self.steps.append(step := Step(function, args, **options))
        return step

    def store(self, value: Value, result: object) -> None:
        self.env[value] = result
        self.env.setdefault(value.first, result)

    def item(self, result: object, key: object) -> Step:
        return self.add(operator.getitem, result, key)

    def require_length(self, result: object, template: Sized) -> None:
        self.add(len, result, expected=len(template))

    def switch(self, mode: Mode) -> None:
        if mode != self._mode:
            self._mode = mode
            self.add(Journal.switch, self.journal, self.ambient, mode)

    def make_room_for(self, results: Iterable[Value]) -> bool:
        """If they are large results in a training step. Says whether they are."""
        if not self.recording.differentiates or (size := new_bytes(results)) < LARGE_TENSOR:
            return False
        self.trims.add(self.add(_make_room_until, time.monotonic() + _WARM_UP_SECONDS, size))
        return True

    def calls(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """A call whose error the program caught has to raise it again."""
        for node in nodes:
            yield from [node] if "failed" in node.marks else successful_calls([node])

    def call(self, node: Node) -> None:
        first = len(self.steps)
        if self.make_room_for(node.outputs):
            self.add(spares.drop)
        self._add_steps_of(node)
        self.nodes.update(dict.fromkeys(self.steps[first:], node))

    def _add_steps_of(self, node: Node) -> None:
        if node.kind == "check":
            value, expected = node.args
            if type(expected) is list:  # which the routine would compare by identity
                value, expected = Step(repr, (value,)), repr(expected)
            self.add(operator.getitem, Step(_C.make_tuple, (value,)), 0, expected=expected)
            return
        if any(value.is_tensor for value in (*node.inputs, *node.outputs)):
            self.switch(mode_at_replay(self.recording, node))
        args = [*map(self.operand, node.args), *map(self.operand, node.kwargs.values())]
        if "failed" in node.marks:
            function = node.target.apply if node.kind == "function" else node.target
            error = self.recording.failures.get(node, (None,))
            self.add(
                _raised_by, len(error), function, *args, keywords=tuple(node.kwargs), expected=error
            )
        elif node.kind == "function":
            self.bind(node.result, self._function(node))
        else:
            self.bind(node.result, self.add(node.target, *args, keywords=tuple(node.kwargs)))

    def operand(self, tree: Any) -> object:
        kind = type(tree)
        if kind is np.ndarray:
            return Step(np.copy, (tree,))
        if kind is Value or not leaves(tree, Value):
            return tree
        if kind is slice:
            return Step(slice, tuple(map(self.operand, (tree.start, tree.stop, tree.step))))
        if kind is dict:
            return Step(dict, (self.operand(tuple(tree.items())),))
        items = tuple(map(self.operand, tree))
        if kind is list:
            return Step(list, (Step(_C.make_tuple, items),))
        return Step(_C.make_tuple, items) if kind is tuple else Step(make_tuple, (kind, *items))

    def _function(self, node: Node) -> Step:
        """Applies a subclass that has the Function's own backward, and a forward made of its
        recorded calls.
        """
        context = self.recording.contexts[node]
        inner = [call for call in node.inner if call.target is not None]
        made = {value for call in node.walk() for value in call.outputs}
        used = [*Segment.of(inner, (), node.mode, {}).inputs, *values_in([context]), *node.outputs]
        given = list(
            dict.fromkeys(
                value.same if value in node.outputs and value not in made else value
                for value in used
                if value not in made
            )
        )
        inside = inner[0].mode if inner else node.mode
        results = Step(_C.make_tuple, (self.operand(node.result), context))
        forward = routine_of(self.recording, inner, given, results, inside._replace(grad=False))
        takes_context = node.target.setup_context is torch.autograd.Function.setup_context
        arguments = (
            node.args if takes_context and not node.kwargs else tuple(node.arguments.values())
        )
        return self.add(
            partial(_apply, _replayed(node.target), forward),
            Step(_C.make_tuple, tuple(given)),
            *map(self.operand, arguments),
        )


def routine_of(
    recording: Recording,
    nodes: Sequence[Node],
    inputs: Sequence[object],
    result: object,
    mode: Mode,
    commit: int | None = None,
) -> Callable[..., object]:
    """A function from `inputs` to the tree `result`.

    It raises CheckFailedError when a check fails. From node number `commit` on, interrupts wait for
    the replay to end, and an error becomes a PartlyDoneError.
    """
    emitter = Emitter(recording, mode)
    parameters = [placeholder() for _ in inputs]
    for value, parameter in zip(inputs, parameters):
        emitter.bind(value, parameter)
    emitter.run(nodes[:commit])
    committed: set[Step] = set()
    if commit is not None:
        emitter.add(_C.hold_interrupts, True)
        first = len(emitter.steps)
        emitter.run(nodes[commit:])
        committed.update(emitter.steps[first:])
    emitter.switch(mode)

    def fail(step: Step, error: BaseException | None, read: object) -> object:
        node = emitter.nodes.get(step)
        if error and step in committed:
            raise PartlyDoneError(error)
        raise error or CheckFailedError("a value is not what it was", place=node and node.source)

    routine = assemble(
        [emitter.journal, *parameters],
        emitter.steps,
        emitter.operand(result),
        fail,
        emitter.env,
    )

    def run(*args: object) -> object:
        journal = Journal()
        try:
            return routine(journal, *args)
        finally:
            journal.leave_mode()

    return run


def _raised_by(
    detail: int, function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    try:
        function(*args, **kwargs)
    except Exception as error:
        reraise_interrupt(error)
        return (type(error), str(error))[:detail]
    return _C.MISSING


# Carries the work to forward, whose arguments must be just those of the original.
_thread = threading.local()


def _apply(
    cls: Any, forward: Callable[..., object], given: tuple[object, ...], *arguments: Any
) -> object:
    _thread.forward = partial(forward, *given)
    return super(torch.autograd.Function, cls).apply(*arguments)


def _forward(ctx: object, *_: object) -> object:
    result, context = vars(_thread).pop("forward")()
    for name, item in context.items():
        setattr(ctx, name, item)
    return result


def _replayed(cls: Any) -> object:
    members = {
        "forward": staticmethod(_forward),
        "setup_context": staticmethod(torch.autograd.Function.setup_context),
    }
    return type(cls)(cls.__name__, (cls,), members | {"__module__": cls.__module__})
