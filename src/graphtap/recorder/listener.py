"""What the recorder learns from Python frames: modules, functions, autograd.Functions
and phases.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from graphtap import _C
from graphtap.frames import watch
from graphtap.frames.watch import Origin
from graphtap.graph import Node, Scope, Value, outward
from graphtap.graph.ir import Mark
from graphtap.graph.modes import current_mode
from graphtap.graph.subclasses import is_subclass
from graphtap.graph.targets import unseen
from graphtap.graph.trees import all_leaves, leaves, map_tree
from graphtap.recorder import extensions
from graphtap.recorder.calls import Calls
from graphtap.recorder.recorder import Open
from graphtap.recorder.scopes import is_scope
from graphtap.runtime.stacks import FUNCTION_MODES

Leave = Callable[[object], None] | None

# These skip their fused kernels when a function mode is on, so they are not told of ours.
_FAST_PATHS = {
    cls.forward.__code__
    for cls in (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
}
_QUESTIONS = {
    getattr(torch._C, f"_has_torch_function{form}") for form in ("", "_unary", "_variadic")
}
_DEVICE_MODULES = ("torch.cuda", "torch.cpu", "torch.xpu", "torch.mps", "torch.accelerator")
_DEVICE_EVENTS = (
    "synchronize set_stream Stream.synchronize Stream.wait_stream "
    "Stream.wait_event Event.record Event.wait "
    "Event.synchronize"
).split()
# By where the function is and what it is called, the method of FrameListener that hears of its
# calls.
_LANDMARKS = {
    (Origin.TORCH, "Module._call_impl"): "_module",
    (Origin.TORCH, "Function.apply"): "_function",
    (Origin.GRAPHTAP, "apply_function"): "_function",
    (Origin.TORCH, "Optimizer.profile_hook_step.<locals>.wrapper"): "_optimizer",
    (Origin.TORCH, "Optimizer.zero_grad"): "_optimizer",
    **{(Origin.TORCH, name): "_device_event" for name in _DEVICE_EVENTS},
    (Origin.PYTHON, "Thread.start"): "_other_thread",
    (Origin.PYTHON, "ThreadPoolExecutor.submit"): "_other_thread",
    (Origin.PYTHON, "Queue.put"): "_hand_over",
    (Origin.PYTHON, "ExtensionFileLoader.exec_module"): "_import",
}


class FrameListener:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._recorder, self._scopes = calls, calls.recorder, calls.recorder.scopes
        self._handlers: dict[int, Callable[[FunctionType, tuple[object, ...]], Leave]] = {}

    def classify(self, code: CodeType) -> int:
        where = watch.origin(code.co_filename)
        handler = _LANDMARKS.get((where, code.co_qualname))
        if where is Origin.GRAPHTAP and not handler:
            return watch.MUTES if watch.is_muting(code) else 0
        if where is Origin.USER and is_scope(code):
            handler = "_python_function"
        if handler:
            self._handlers[id(code)] = getattr(self, handler)
        is_fast_path = where is Origin.TORCH and code.co_name == "forward" and code in _FAST_PATHS
        interest = watch.FRAMES if handler else 0
        if where is Origin.USER:
            interest |= watch.USERS
        if is_fast_path:
            interest |= watch.INSTRUCTIONS | watch.ALWAYS
        return interest

    def enter(self, function: FunctionType, arguments: tuple[object, ...] | None) -> Leave:
        handler = self._handlers.get(id(function.__code__))
        if handler is None or arguments is None or self._recorder.stopped:
            return None
        return handler(function, arguments)

    def raised(self, error: BaseException) -> None:
        pass

    def fail(self, error: Exception) -> None:
        self._recorder.fail(error)

    def on_call(self, function: object, *_: object) -> None:
        if type(function) is BuiltinFunctionType and function in _QUESTIONS:
            code = watch.running_frame().f_code
            if code in _FAST_PATHS or watch.origin(code.co_filename) is Origin.USER:
                _C.replace_callee(partial(self._without_us, function))

    @watch.mutes
    def _without_us(self, question: Callable[..., bool], *things: object) -> bool:
        modes = FUNCTION_MODES.modes()
        try:
            FUNCTION_MODES.become([])
            is_any_shown = any(not isinstance(mode, Calls) or mode.is_shown() for mode in modes)
            return is_any_shown or question(*things)
        finally:
            FUNCTION_MODES.become(modes)

    def _python_function(self, function: FunctionType, arguments: tuple[object, ...]) -> Leave:
        scopes = self._scopes
        if (
            scopes.current is None
            and arguments
            and isinstance(arguments[0], nn.Module)
            and scopes.is_whole(arguments[0])
        ):
            # A method such as generate(): its model names the modules inside.
            scopes.path_of(arguments[0])
        scopes.current = Scope(
            "function", function.__qualname__, scopes.current, source=scopes.source()
        )
        return partial(self._leave_scope, scopes.current.parent)

    def _leave_scope(self, parent: Scope | None, result: object) -> None:
        self._scopes.current = parent

    def _module(self, function: FunctionType, arguments: tuple[Any, ...]) -> Leave:
        scopes, (module, args, kwargs) = self._scopes, arguments
        path = scopes.path_of(module)
        scope = Scope("module", path, scopes.current, type(module).__name__, scopes.source())
        if not module._modules:
            scope.call = Node(
                path,
                "op",
                module,
                *self._calls.safely(self._known, (args, kwargs), otherwise=((), {})),
            )
            scope.call.phase, scope.call.mode = scopes.phase, current_mode()
        leave = partial(
            self._leave_module,
            scope,
            scopes.prefix,
            len(self._recorder.graph.nodes),
            (args, kwargs),
        )
        scopes.current, scopes.prefix = scope, f"{path}." if path else ""
        return leave

    def _known(self, tree: object) -> object:
        """The tree with Values in place of tensors, and MISSING in place of those that nothing has
        used yet.
        """

        def known(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                return self._recorder.followed.get(id(leaf)) or (
                    leaf if isinstance(leaf, _PLAIN) else _C.MISSING
                )
            entry = self._recorder.tracker.entry(leaf)
            return entry.value if entry else _C.MISSING

        return map_tree(known, tree)

    def _leave_module(
        self, scope: Scope, prefix: str, first: int, given: object, result: object
    ) -> None:
        self._scopes.current, self._scopes.prefix = scope.parent, prefix
        if scope.call and result is not _C.MISSING:
            scope.call.inner = tuple(
                node for node in self._recorder.graph.nodes[first:] if node.target is not None
            )
            self._calls.safely(self._complete_arguments, scope.call, given)
        if result is not _C.MISSING:
            self._calls.safely(self._finish_module, scope, result)

    def _complete_arguments(self, call: Node, given: object) -> None:
        """A tensor that the module was the first to use has a Value only now."""
        late = iter(all_leaves(self._known(given)))

        def complete(early: object) -> object:
            now = next(late, _C.MISSING)
            is_outside = (
                early is _C.MISSING and type(now) is Value and now.first.node.target is None
            )
            return now.first if is_outside else early

        call.args, call.kwargs = map_tree(complete, (call.args, call.kwargs))

    def _finish_module(self, scope: Scope, result: object) -> None:
        if call := scope.call:
            call.result = self._known(result)
            call.outputs = tuple(leaves(call.result, Value))
            last = call.outputs[0].node if call.outputs else None
            is_own = last and last.target is not None and scope in outward(last.scope)
            if last and is_own and scope.name and not self._recorder.open:
                last.name = self._scopes.unique(scope.name)
        self._recorder.observer.returned(scope.name, result)

    def _function(self, function: FunctionType, arguments: tuple[object, ...]) -> Leave:
        cls, args, kwargs = arguments
        if not self._calls.busy and self._calls.unwrapping.takes((args, kwargs)):
            args, kwargs = self._calls.safely(
                self._unwrapped, cls, (args, kwargs), otherwise=((), {})
            )
        opened = (
            None
            if self._calls.busy
            else self._calls.safely(self._recorder.begin, "function", cls, args, kwargs)
        )
        return partial(self._calls.safely, self._leave_function, opened) if opened else None

    def _leave_function(self, opened: Open, result: object) -> None:
        if result is _C.MISSING:
            self._recorder.abort(opened)
            return
        if self._calls.unwrapping.takes(result):
            result = self._unwrapped(opened.node.target, result, opened.inputs)
        self._recorder.finish(result)

    def _unwrapped(self, cls: Any, tree: object, inputs: Iterable[Value] = ()) -> object:
        """A Function's arguments or results. If autograd has no use for it, only its forward's
        calls count, and those are on the inner tensors.
        """
        parts: list[Tensor | Value] = [*leaves(tree, Tensor), *inputs]
        needs_gradient = any(part.requires_grad for part in parts)
        if needs_gradient and torch.is_grad_enabled():
            cause = f"autograd records {cls.__name__}, which takes or gives a tensor subclass"
            self._recorder.observer.unexplained(cause)
            return tree
        return map_tree(lambda leaf: None if is_subclass(leaf) else leaf, tree)

    def _optimizer(self, function: FunctionType, arguments: tuple[object, ...]) -> Leave:
        optimizer = arguments[0][0] if type(arguments[0]) is tuple else arguments[0]
        before, self._scopes.phase = self._scopes.phase, "optimizer"
        # zero_grad may run before the model has named its parameters.
        if function.__name__ != "zero_grad":
            self._calls.safely(self._name_state, optimizer)

        def leave(result: object) -> None:
            self._scopes.phase = before
            self._calls.safely(self._label_state, optimizer)

        return leave

    def _state_of(self, optimizer: Any) -> list[tuple[Tensor, str]]:
        return [
            (tensor, f"{self._scopes.state_name(parameter) or 'parameter'}.{key}")
            for parameter, state in optimizer.state.items()
            if isinstance(state, dict)
            for key, tensor in state.items()
            if isinstance(tensor, Tensor)
        ]

    def _name_state(self, optimizer: object) -> None:
        for tensor, name in self._state_of(optimizer):
            self._scopes.add_state(tensor, name)

    def _label_state(self, optimizer: object) -> None:
        for tensor, name in self._state_of(optimizer):
            if (
                entry := self._recorder.tracker.entry(tensor)
            ) and entry.value.node.target is not None:
                entry.value.label = name

    def _device_event(self, function: FunctionType, arguments: tuple[object, ...]) -> Leave:
        """The monitor makes a node of its own, which a replay can call."""
        if function.__module__.startswith(_DEVICE_MODULES) and not self._recorder.observer.replays:
            self._calls.safely(self._note, function, "irreversible")
        return None

    def _other_thread(self, function: FunctionType, arguments: tuple[object, ...]) -> Leave:
        self._recorder.has_escaped = True
        self._calls.safely(self._note, function, "escape")
        return None

    def _hand_over(self, function: FunctionType, arguments: tuple[object, ...]) -> Leave:
        return self._other_thread(function, arguments) if leaves(arguments, Tensor) else None

    def _import(self, function: FunctionType, arguments: tuple[Any, ...]) -> Leave:
        return lambda _: extensions.imported(arguments[0].path)

    def _note(self, function: FunctionType, mark: Mark) -> None:
        self._recorder.begin(
            "op", unseen, (f"{function.__module__}.{function.__qualname__}",), {}, function.__name__
        )
        self._recorder.finish(None, ["opaque", mark])


_PLAIN = (type(None), int, float, str, torch.dtype, torch.device)
