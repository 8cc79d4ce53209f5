"""Switches a recorder on and off around a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graphtap import torch_details
from graphtap.errors import GraphtapError
from graphtap.frames import watch
from graphtap.graph import Node
from graphtap.graph.modes import current_mode
from graphtap.graph.signatures import name_arguments
from graphtap.graph.trees import map_tree, named_leaves, take_apart
from graphtap.recorder import extensions
from graphtap.recorder.calls import Calls
from graphtap.recorder.dispatch import Ops
from graphtap.recorder.listener import FrameListener
from graphtap.recorder.process import can_set_dynamo_aside, collecting_less, dynamo_aside
from graphtap.recorder.recorder import Recorder
from graphtap.runtime.interrupts import RestoreOnInterrupt
from graphtap.runtime.stacks import DISPATCH_MODES, FUNCTION_MODES


@contextmanager
def modes_on(calls: Calls) -> Iterator[None]:
    with ExitStack() as stack:
        if statistics := calls.recorder.tracker.statistics:
            stack.callback(statistics.fetch)
        # A torch.compile'd function that is first called under a mode would stay uncompiled for
        # good.
        if can_set_dynamo_aside():
            stack.enter_context(dynamo_aside())
        stack.enter_context(torch_details.framed_functions())
        for modes, mode in ((DISPATCH_MODES, Ops(calls)), (FUNCTION_MODES, calls)):
            stack.callback(modes.remove, mode)
            modes.push(mode)
        yield


def modes_off(calls: Calls) -> None:
    """Before `modes_on` ends, once its recorder has stopped."""
    FUNCTION_MODES.remove(calls)
    for mode in DISPATCH_MODES.modes():
        if isinstance(mode, Ops) and mode.calls is calls:
            DISPATCH_MODES.remove(mode)


class recording:
    """While entered, what this thread does to tensors goes into the recorder's graph.

    It is no generator, so that entering and leaving run no frame but ours.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._calls = Calls(recorder)
        self._stack, self._restore = ExitStack(), RestoreOnInterrupt()

    def __enter__(self) -> None:
        self._calls.recorder.graph.mode = current_mode()
        with self._restore, ExitStack() as stack:
            stack.push(self._restore)
            stack.enter_context(extensions.tapped(self._calls))
            stack.enter_context(collecting_less())
            stack.enter_context(modes_on(self._calls))
            self._stack = stack.pop_all()
        with self._restore:
            watch.start(FrameListener(self._calls), {})

    def __exit__(self, *raised: Any) -> None:
        with self._restore:
            watch.stop()
            self._stack.__exit__(*raised)


def record_call(
    recorder: Recorder,
    program: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> None:
    """Run a program once, and give the recorder's graph its inputs, calls and output."""
    declare_program(recorder, program)
    declare_arguments(recorder, name_arguments(program, args, kwargs))
    with recording(recorder):
        result = program(*args, **kwargs)
    declare_result(recorder, result)


def declare_program(recorder: Recorder, program: Callable[..., object]) -> None:
    graph = recorder.graph
    graph.program, graph.mode = program, current_mode()
    graph.name = getattr(program, "__name__", type(program).__name__)
    owner = getattr(program, "__self__", program)
    if isinstance(owner, nn.Module):
        recorder.scopes.add_root(owner)


def declare_arguments(recorder: Recorder, arguments: dict[str, object]) -> None:
    """Each tensor in the arguments is an input, named by its path.

    The graph keeps a copy as an example.
    """
    tree = {name: take_apart(argument) for name, argument in arguments.items()}
    with torch._C.DisableTorchFunction():
        for path, tensor in named_leaves(tree, Tensor):
            if recorder.tracker.entry(tensor) is None:
                value = recorder.declare(tensor, "input", path)
                with torch._C._DisableTorchDispatch() if type(tensor) is Tensor else ExitStack():
                    recorder.graph.tensors[value] = tensor.detach().clone()
        recorder.graph.arguments = _with_values(recorder, tree)


def declare_result(recorder: Recorder, result: object) -> None:
    recorder.graph.result = result
    if recorder.error:
        raise GraphtapError(
            f"the program ran, but recording it failed with {recorder.error!r}",
            remedy="Please report this.",
        ) from recorder.error
    if not recorder.stopped:
        with torch._C.DisableTorchFunction():
            opened = recorder.begin("output", None, (take_apart(result),), {}, "output")
        recorder.open.pop()
        node: Node = opened.node
        node.name, node.source, node.mode = (
            recorder.scopes.unique("output"),
            None,
            recorder.graph.mode,
        )
        recorder.graph.nodes.append(node)


def _with_values(recorder: Recorder, tree: object) -> Any:
    def value(leaf: object) -> object:
        return recorder.entry(leaf).value if isinstance(leaf, Tensor) else leaf

    return map_tree(value, tree)
