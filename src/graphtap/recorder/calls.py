"""The function mode, through which torch hands us its calls, and what each kind of call becomes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from graphtap import _C, torch_details
from graphtap.errors import NotReplayableError
from graphtap.frames.watch import mutes
from graphtap.graph import Node, Value
from graphtap.graph.ir import Kind, Mark
from graphtap.graph.modes import is_any_autocast_enabled
from graphtap.graph.signatures import short_name
from graphtap.graph.targets import set_data
from graphtap.graph.trees import leaves
from graphtap.recorder import meta, ops, transforms
from graphtap.recorder.answers import Answers
from graphtap.recorder.marks import marks_of, parts_of
from graphtap.recorder.patched import is_torchs, original_of
from graphtap.recorder.recorder import Open, Recorder
from graphtap.recorder.unwrapping import Unwrapping
from graphtap.runtime.stacks import FUNCTION_MODES, without_modes

_Arguments = tuple[object, ...]
_Keywords = dict[str, object]
# Neither modes nor subclasses hear of what we ask of tensors.
_unobserved = torch._C.DisableTorchFunction
_RECEIPTS = (torch.Generator, RemovableHandle)  # what manual_seed() and register_hook() give


class Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.busy = False  # inside a call, whose own calls are not the user's
        self._thread = get_ident()
        self.answers = Answers(recorder)
        self.unwrapping = Unwrapping(self)

    def is_listening(self) -> bool:
        """Torch carries modes over to its worker threads. Only autograd's run in step with ours."""
        return not self.recorder.stopped and (
            get_ident() == self._thread or torch._C._current_graph_task_id() >= 0
        )

    def is_shown(self) -> bool:
        """Whether `has_torch_function` tells of this mode, so that fused kernels are skipped."""
        return False

    @mutes
    def __torch_function__(
        self, func: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: _Keywords | None = None
    ) -> object:
        as_given, kwargs = kwargs, kwargs or {}
        if not is_torchs(func):
            func = original_of(func, sys._getframe(1))
        if self.busy or not self.is_listening():
            return _C.call_muted(func, args, kwargs)
        # The tensors are wrappers; the ops are real.
        if transforms.is_transformed() and not self.recorder.observer.follows:
            return _C.call_muted(func, args, kwargs)
        if func in ops.BACKWARDS:
            # An accelerator's part would run on a thread of its own, where no frame is watched.
            with torch.autograd.set_multithreading_enabled(False):
                return self._backward(func, kinds, args, kwargs)
        if self.recorder.has_transformed and self._is_for_transform(func, (args, kwargs)):
            return self.call_transformed(func, args, kwargs)
        if self.unwrapping.takes((args, kwargs)):
            return self.unwrapping.call(func, kinds, args, as_given)
        if func in ops.QUERIES or func in ops.UNRECORDED:
            result = _C.call_muted(func, args, kwargs)
            return self.safely(self._query, func, args, kwargs, result, otherwise=result)
        if func in ops.SETS_REQUIRES_GRAD and not kwargs and self.safely(self._is_already, *args):
            # Any question has the tensor guarded.
            self.safely(self._query, Tensor.dim, args[:1], {}, args[0].dim())
            return func(*args)
        if len(args) == 2 and func == ops.SET_DATA and self.safely(self._changes_nothing, *args):
            self.recorder.observer.answered(func)
            return func(*args)
        if func in ops.AUTOCAST_INSIDE and is_any_autocast_enabled():
            return self.call_sealed(func, args, kwargs)
        if not isinstance(func, ops.OPERATORS):
            return self.call("op", func, func, args, kwargs)
        if ops.is_silent(func):
            self.recorder.observer.answered(func)
            return func(*args, **kwargs)
        if composite := self.unwrapping.composite_behind(func):
            return self.unwrapping.call_composite(composite, args, kwargs)
        return self.call("extension" if ops.is_extension(func) else "op", func, func, args, kwargs)

    def _is_for_transform(self, func: object, arguments: object) -> bool:
        is_question = func in ops.QUERIES or func in ops.UNRECORDED
        is_active = transforms.is_transformed() and not is_question
        return is_active or transforms.has_wrappers(arguments)  # vjp's outlive their transform

    def _is_already(self, tensor: Tensor, requires_grad: bool = True) -> bool:
        entry = self.recorder.tracker.entry(tensor)
        is_outside = entry is None or entry.value.first.node.target is None
        return is_outside and tensor.requires_grad is requires_grad and tensor.is_leaf

    def _changes_nothing(self, tensor: Tensor, data: Any) -> bool:
        """As after `weight.data *= mask`, or in a Module.to() that has nothing to convert."""
        ours, theirs = self.recorder.tracker.entry(tensor), self.recorder.tracker.entry(data)
        if tensor is data or not (ours and theirs):
            return tensor is data
        maker = theirs.value.first.node
        is_own = maker.target is getattr and maker.args[0].first is ours.value.first
        return is_own and maker.args[1] == "data" and _layout(tensor) == _layout(data)

    def safely(self, step: Callable[..., object], *args: object, otherwise: object = None) -> Any:
        """A failure of ours ends the recording, and leaves the program alone."""
        if not self.recorder.stopped:
            try:
                with _unobserved():
                    return step(*args)
            except Exception as error:
                self.recorder.fail(error)
        return otherwise

    def call(
        self,
        kind: Kind,
        target: object,
        run: Callable[..., object],
        args: _Arguments,
        kwargs: _Keywords,
    ) -> object:
        """Record `run(*args, **kwargs)` as a call of `target`."""
        opened = self.safely(self.recorder.begin_call, kind, target, args, kwargs)
        self.busy = True
        try:
            result = _C.call_muted(meta.stand_in(self.recorder, run, args), args, kwargs)
        except BaseException:
            self.safely(self.recorder.abort, opened)
            raise
        finally:
            self.busy = False
        return self.safely(self._finish, opened, target, args, result, otherwise=result)

    def call_sealed(
        self,
        function: Callable[..., object],
        args: _Arguments,
        kwargs: _Keywords,
        *marks: Mark,
        trusted: bool = True,
        is_sized_by_data: bool = True,
    ) -> object:
        """Record a call as one node, to be made again whatever is inside."""
        if self._is_beneath_intervention() and leaves((args, kwargs), Tensor):
            # It would miss the calls inside, and give their names to later ones.
            cause = f"{short_name(function)}() gets a tensor, and an op is patched or extracted"
            self.safely(self.recorder.observer.unexplained, cause)
            return _C.call_muted(function, args, kwargs)
        opened = self.safely(self.recorder.begin_call, "op", function, args, kwargs)
        try:
            with without_modes():
                result = (
                    function(*args, **kwargs) if trusted else _C.call_muted(function, args, kwargs)
                )
        except BaseException:
            self.safely(self.recorder.abort, opened)
            raise
        if opened:
            opened.reads_data, opened.node.marks = is_sized_by_data, frozenset(["opaque", *marks])
        return self.safely(self._finish, opened, function, args, result, otherwise=result)

    def _is_beneath_intervention(self) -> bool:
        """Whether `patch` or `extract` is naming calls, and has not heard of this one."""
        return self.recorder.interventions > 0 and any(
            isinstance(mode, Calls) and mode is not self and mode.is_listening()
            for mode in FUNCTION_MODES.modes()
        )

    def call_transformed(
        self, func: Callable[..., object], args: _Arguments, kwargs: _Keywords
    ) -> object:
        recorder = self.recorder
        self.safely(recorder.observer.transforming, args, kwargs)
        if func in ops.QUERIES or func in ops.UNRECORDED:  # the sizes of a wrapper never vary
            self.safely(self.account_for, func)
            return _C.call_muted(func, args, kwargs)
        opened = self.safely(recorder.begin_call, "op", func, *transforms.unwrapped((args, kwargs)))
        self.busy = True
        try:
            result = _C.call_muted(func, args, kwargs)
        except BaseException:
            self.safely(recorder.abort, opened)
            self.safely(recorder.observer.unexplained, "a call raises under a torch.func transform")
            raise
        finally:
            self.busy = False
        if not opened or recorder.stopped:
            return result
        is_plain = not transforms.has_wrappers((args, kwargs, result))
        if (is_plain and not opened.inner) or transforms.reads_values(opened, result):
            return self.safely(self._finish, opened, func, args, result, otherwise=result)
        self.safely(self.account_for, func)
        self.safely(transforms.finish_as_ops, recorder, opened, result)
        return result

    def _finish(self, opened: Open, target: object, args: _Arguments, result: object) -> object:
        recorder, node = self.recorder, opened.node
        if not (opened.inner or node.marks or _has_tensors(opened, result)):
            recorder.open.pop()  # nothing to do with tensors, like torch.device("cpu")
            return result
        self.account_for(target)
        marks = marks_of(recorder, opened, target, result)
        if (
            type(result) is np.ndarray
            and target in ops.ESCAPES
            and recorder.observer.follows_arrays
        ):
            return self.answers.to_array(opened, result)
        if recorder.followed and (
            arrays := [value for value in opened.inputs if type(value.sample) is np.ndarray]
        ):
            marks.add("opaque")  # its ops hold the array as a constant
            opened.reads_data = opened.inputs != arrays or any(array.varies for array in arrays)
        recorder.finish(args[0] if node.target is set_data else result, marks)
        if node.outputs and not node.outputs[0].is_tensor:
            return self.answers.to_call(node.outputs[0], target, result)
        if type(node.result) is not Value:
            self._vet_objects(node, result)
        if recorder.followed and node.outputs and node.outputs[0].same and not node.writes:
            # It may hand its input back only for these numbers, as dropout does at 0.
            for value in opened.inputs:
                if not value.is_tensor and value.sample is not None:
                    recorder.check(value)
        if node.outputs and node.outputs[0].varies:
            self.answers.check_structure(node, result)
        return result

    def _vet_objects(self, node: Node, result: object) -> None:
        """What a call gives besides tensors is not in the graph, so the observer hears of it."""
        is_grad_fn = node.target is getattr and node.args[1] == "grad_fn"
        if is_grad_fn and self.recorder.observer.follows_node(node, result):
            return
        if not node.outputs and isinstance(result, _RECEIPTS):
            node.result = None
        elif any(type(part) not in (Value, type(None)) for part in parts_of(node.result)):
            cause = f"{node.name}() gives a {type(result).__name__}, which graphtap cannot follow"
            self.recorder.observer.unexplained(cause)
            node.result = node.result if node.outputs else None  # it may hold the tensor's memory

    def _query(self, func: object, args: _Arguments, kwargs: _Keywords, result: object) -> object:
        self.account_for(func)
        return (
            result if func in ops.UNRECORDED else self.answers.to_query(func, args, kwargs, result)
        )

    def account_for(self, target: object) -> None:
        self.recorder.observer.answered(target)
        if (intruders := _C.take_intruders()) and target not in ops.TEXTS:
            for function in intruders:
                self.recorder.observer.called_back(
                    function, self.recorder.open[-1].node if self.recorder.open else None
                )

    def _backward(
        self, func: Callable[..., object], kinds: object, args: _Arguments, kwargs: _Keywords
    ) -> object:
        """Backward is not one node: the engine's ops, and the user's code that it calls, are
        recorded as they run.
        """
        scopes = self.recorder.scopes
        answer = self.safely(
            self.recorder.observer.differentiating, func, args, kwargs, otherwise=True
        )
        if answer is False:
            return self.call_sealed(func, args, kwargs, trusted=False)
        if answer is not True:
            self._unseen_backward(partial(func, *args, **kwargs), finish=answer)
            return None
        body = torch_details.undispatched(func, kinds, args, kwargs)
        self.safely(self.recorder.observer.trusts, body[0])
        before, scopes.phase = scopes.phase, "backward"
        depth = torch._C._len_torch_function_stack()
        try:
            torch._C._push_on_torch_function_stack(self)
            return _C.call_watched(*body)
        finally:
            # Ctrl-C may have come between a pop and its push.
            if torch._C._len_torch_function_stack() > depth:
                torch._C._pop_torch_function_stack()
            scopes.phase = before
            self.safely(self._label_gradients)
            self.safely(self.recorder.observer.differentiated)

    def _unseen_backward(self, backward: Callable[[], object], finish: Callable[[], None]) -> None:
        try:
            with _unobserved(), torch._C._DisableTorchDispatch():
                _C.call_muted(backward, (), {})
        except BaseException:
            self.recorder.stop(NotReplayableError("backward raises an error"))
            raise
        self.safely(finish)

    def _label_gradients(self) -> None:
        outside = [
            (t, value.name)
            for value, t in self.recorder.graph.tensors.items()
            if value.node.kind == "parameter"
        ]
        # Some were made during the recording.
        for tensor, name in (*self.recorder.scopes.named_state(), *outside):
            if (
                tensor.is_leaf
                and tensor.grad is not None
                and (entry := self.recorder.tracker.entry(tensor.grad))
            ):
                entry.value.label = f"{name}.grad"


def _has_tensors(opened: Open, result: object) -> bool:
    return any(value.is_tensor for value in opened.inputs) or bool(leaves(result, Tensor))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.data_ptr()
