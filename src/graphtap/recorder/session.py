"""Switches a recorder on and off around a program."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graphtap import torch_details
from graphtap.errors import GraphtapError
from graphtap.frames import watch
from graphtap.graph import Node, Value
from graphtap.graph.modes import current_mode
from graphtap.graph.trees import map_tree, named_leaves, take_apart
from graphtap.recorder import extensions
from graphtap.recorder.calls import Calls
from graphtap.recorder.dispatch import Ops
from graphtap.recorder.listener import FrameListener
from graphtap.recorder.recorder import Recorder


@contextmanager
def modes_on(calls: Calls) -> Iterator[None]:
    with ExitStack() as stack:
        # A torch.compile'd function that is first called under a mode would stay uncompiled for good.
        if "torch._dynamo.eval_frame" in sys.modules and torch._C._dynamo.eval_frame.get_eval_frame_callback() is None:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch_details.framed_functions())
        # Pushed directly: entering a mode sets flags that the program could see.
        ops = Ops(calls)
        torch._C._push_on_torch_dispatch_stack(ops)
        stack.callback(_remove, ops, *_DISPATCH_STACK)
        torch._C._push_on_torch_function_stack(calls)
        stack.callback(_remove, calls, *_FUNCTION_STACK)
        yield


_FUNCTION_STACK = (
    torch._C._len_torch_function_stack,
    torch._C._pop_torch_function_stack,
    torch._C._push_on_torch_function_stack,
)
_DISPATCH_STACK = (
    torch._C._len_torch_dispatch_stack,
    lambda: torch._C._pop_torch_dispatch_stack(None),
    torch._C._push_on_torch_dispatch_stack,
)


def _remove(ours: object, length: Callable[[], int], pop: Callable[[], Any], push: Callable[[Any], None]) -> None:
    """The program may have left modes of its own above or below ours."""
    for mode in reversed([pop() for _ in range(length())]):
        if mode is not ours:  # after Ctrl-C, ours may be there twice
            push(mode)


class recording:
    """While entered, what this thread does to tensors goes into the recorder's graph.

    It is no generator, so that entering and leaving run no frame but ours.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._calls = Calls(recorder)
        self._stack = ExitStack()

    def __enter__(self) -> None:
        self._calls.recorder.graph.mode = current_mode()
        with ExitStack() as stack:
            stack.enter_context(extensions.tapped(self._calls))
            stack.enter_context(modes_on(self._calls))
            self._stack = stack.pop_all()
        watch.start(FrameListener(self._calls), {})

    def __exit__(self, *_: object) -> None:
        watch.stop()
        self._stack.close()


def record_call(recorder: Recorder, program: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Run a program once, and give the recorder's graph its inputs, calls and output."""
    declare_program(recorder, program)
    declare_arguments(recorder, name_arguments(program, args, kwargs))
    with recording(recorder):
        result = program(*args, **kwargs)
    declare_result(recorder, result)


def declare_program(recorder: Recorder, program: Callable[..., Any]) -> None:
    graph = recorder.graph
    graph.program, graph.mode = program, current_mode()
    graph.name = getattr(program, "__name__", type(program).__name__)
    owner = getattr(program, "__self__", program)
    if isinstance(owner, nn.Module):
        recorder.scopes.add_root(owner)


def name_arguments(program: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(program.forward if isinstance(program, nn.Module) else program).parameters
    except (ValueError, TypeError):
        return {f"arg{i}": arg for i, arg in enumerate(args)} | kwargs
    names = [p.name for p in parameters.values() if p.kind < p.VAR_POSITIONAL]
    rest = next((p.name for p in parameters.values() if p.kind == p.VAR_POSITIONAL), "arg")
    return dict(zip([*names, *(f"{rest}{i}" for i in range(len(args)))], args)) | kwargs


def declare_arguments(recorder: Recorder, arguments: dict[str, Any]) -> None:
    """Each tensor in the arguments is an input, named by its path. The graph keeps a copy as an example."""
    tree = {name: take_apart(argument) for name, argument in arguments.items()}
    with torch._C.DisableTorchFunction():
        for path, tensor in named_leaves(tree, Tensor):
            if recorder.tracker.entry(tensor) is None:
                value = recorder.declare(tensor, "input", path)
                with torch._C._DisableTorchDispatch() if type(tensor) is Tensor else ExitStack():
                    recorder.graph.tensors[value] = tensor.detach().clone()
        recorder.graph.arguments = _with_values(recorder, tree)


def declare_result(recorder: Recorder, result: Any) -> None:
    recorder.graph.result = result
    if recorder.error:
        raise GraphtapError(
            f"the program ran, but recording it failed with {recorder.error!r}", remedy="Please report this."
        ) from recorder.error
    if not recorder.stopped:
        with torch._C.DisableTorchFunction():
            opened = recorder.begin("output", None, (take_apart(result),), {}, "output")
        recorder.open.pop()
        node: Node = opened.node
        node.name, node.source, node.mode = recorder.scopes.unique("output"), None, recorder.graph.mode
        recorder.graph.nodes.append(node)


def _with_values(recorder: Recorder, tree: Any) -> Any:
    def value(leaf: Any) -> Value | Any:
        return recorder.entry(leaf).value if isinstance(leaf, Tensor) else leaf

    return map_tree(value, tree)
