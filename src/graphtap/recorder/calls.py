"""The two modes through which torch hands us its calls and ops, and what each kind of call becomes."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import TorchDispatchMode

from graphtap import _C
from graphtap.frames.watch import mutes
from graphtap.graph import Node, Value, Varies
from graphtap.graph.ir import Kind, Mark
from graphtap.graph.targets import set_data
from graphtap.graph.trees import leaves
from graphtap.recorder import meta, ops
from graphtap.recorder.recorder import Open, Recorder

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]
_unobserved = torch._C.DisableTorchFunction  # neither modes nor subclasses hear of what we ask of tensors
_LONGEST_FOLLOWED_LIST = 64
_VISIBLE = (Tensor, dict, int, float, complex, str, type(None))  # any other object from an extension may hide a tensor


class Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.busy = False  # inside a call, whose own calls are not the user's
        self._thread = get_ident()
        self._sizes: dict[Value, torch.Size] = {}

    def is_listening(self) -> bool:
        """Torch carries modes over to its worker threads. Only autograd's run in step with ours."""
        return not self.recorder.stopped and (get_ident() == self._thread or torch._C._current_graph_task_id() >= 0)

    @mutes
    def __torch_function__(self, func: Any, kinds: Any, args: _Arguments = (), kwargs: _Keywords | None = None) -> Any:
        kwargs = kwargs or {}
        if self.busy or not self.is_listening():
            return _C.call_muted(func, args, kwargs)
        if func in ops.BACKWARDS:
            return self._backward(func, kinds, args, kwargs)
        if func in ops.QUERIES or func in ops.UNRECORDED:
            result = _C.call_muted(func, args, kwargs)
            return self.safely(self._query, func, args, kwargs, result, otherwise=result)
        return self.call("op", func, func, args, kwargs)

    def safely(self, step: Callable[..., Any], *args: Any, otherwise: Any = None) -> Any:
        """A failure of ours ends the recording, and leaves the program alone."""
        if not self.recorder.stopped:
            try:
                with _unobserved():
                    return step(*args)
            except Exception as error:
                self.recorder.stop(error)
        return otherwise

    def call(self, kind: Kind, target: Any, run: Callable[..., Any], args: _Arguments, kwargs: _Keywords) -> Any:
        """Record `run(*args, **kwargs)` as a call of `target`."""
        opened = self.safely(self._begin, kind, target, args, kwargs)
        self.busy = True
        try:
            result = _C.call_muted(meta.stand_in(self.recorder, run, args), args, kwargs)
        except BaseException:
            self.safely(self.recorder.abort, opened)
            raise
        finally:
            self.busy = False
        return self.safely(self._finish, opened, target, args, result, otherwise=result)

    def call_sealed(self, function: Callable[..., Any], args: _Arguments, kwargs: _Keywords) -> Any:
        """Record a call of the user's function as one node, to be made again whatever is inside."""
        opened = self.safely(self.recorder.begin, "op", function, args, kwargs)
        if opened:
            opened.reads_data, opened.node.marks = True, frozenset(["opaque"])
            self.safely(self.recorder.observer.arguments, args, kwargs)
        with _unobserved(), torch._C._DisableTorchDispatch():
            result = function(*args, **kwargs)
        return self.safely(self._finish, opened, function, args, result, otherwise=result)

    def _begin(self, kind: Kind, target: Any, args: _Arguments, kwargs: _Keywords) -> Open:
        self.recorder.observer.arguments(args, kwargs)
        if type(target) is types.MethodWrapperType:  # a property's __get__ or __set__
            name = getattr(target.__self__, "__name__", None) or target.__self__.fget.__name__  # type: ignore[attr-defined]
            if name == "data" and len(args) == 2:
                return self.recorder.begin(kind, set_data, args, kwargs)
            access = getattr if target.__name__ == "__get__" else setattr
            return self.recorder.begin(kind, access, (args[0], name, *args[1:]), kwargs, name)
        if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and ops.is_extension(target):
            kind = "extension"
        return self.recorder.begin(kind, target, args, kwargs)

    def _finish(self, opened: Open, target: Any, args: _Arguments, result: Any) -> Any:
        recorder, node = self.recorder, opened.node
        if intruder := _C.take_intruder():
            recorder.observer.unexplained(f"torch called back into {intruder.co_qualname}")
        if not (opened.inner or leaves(result, Tensor) or any(value.is_tensor for value in node.inputs)):
            recorder.open.pop()  # nothing to do with tensors, like torch.device("cpu")
            return result
        marks = self._marks(opened, target, result)
        recorder.finish(args[0] if node.target is set_data else result, marks)
        recorder.observer.answered(target)
        if node.outputs and not node.outputs[0].is_tensor:
            return self._plain_result(node, target, result)
        if any(type(leaf) not in (Value, type(None)) for leaf in _flat(node.result)):
            recorder.observer.unexplained(f"{node.name} returned a {type(result).__name__}")
            node.result = node.result if node.outputs else None  # it may hold the tensor's memory
        if node.outputs and node.outputs[0].varies:
            self._check_structure(node, args, result)
        return result

    def _marks(self, opened: Open, target: Any, result: Any) -> set[Mark]:
        node, marks = opened.node, set[Mark]()
        if node.kind == "extension":
            keeps = getattr(target, "__name__", None) == "__init__" or not all(
                isinstance(leaf, _VISIBLE) for leaf in _flat(result)
            )
            return {"opaque", "irreversible", "escape"} if keeps else {"opaque", "irreversible"}
        if target in ops.ESCAPES:
            self.recorder.has_escaped = True
            marks.add("escape")
        if not opened.inner:  # it asks, or changes, something that ATen has no op for
            changes = result is None or node.name.endswith("_")
            is_outside = changes and (node.args[0].base or node.args[0]).node.target is None
            if (
                changes
                or not leaves(result, Tensor)
                or any(self.recorder.tracker.entry(t) is None for t in leaves(result, Tensor))
            ):
                marks |= {"opaque", "irreversible"} if is_outside else {"opaque"}
                opened.reads_data = not changes
        elif opened.reads_data or self._reads_behind_our_back(opened, result):
            opened.reads_data = True
            marks.add("opaque")
        return marks

    def _reads_behind_our_back(self, opened: Open, result: Any) -> bool:
        """A tensor that no op used and that is not returned was read through its pointer, as lengths are."""
        if ops.reads_metadata_only(opened.node.name):
            return False
        used = {value.same or value for op in opened.inner for value in op.inputs}
        copies = [op.outputs[0] for op in opened.inner if op.target is ops.aten._to_copy.default]
        unused = [v for v in (*opened.node.inputs, *copies) if v.is_tensor and (v.same or v) not in used]
        if not unused:
            return False
        returned = [entry.value for entry in map(self.recorder.tracker.entry, leaves(result, Tensor)) if entry]
        return any(value not in returned for value in unused)

    def _plain_result(self, node: Node, target: Any, result: Any) -> Any:
        value = node.outputs[0]
        value.varies = max(value.varies, Varies.WITH_DATA)
        if type(result) is list and len(result) <= _LONGEST_FOLLOWED_LIST:
            if (items := self._follow_items(value, target)) is not None:
                return items
        elif (followed := self.recorder.observer.follow(value, target)) is not None:
            return followed
        if target not in ops.TEXTS or self.recorder.observer.follows:
            self.recorder.check(value)
        return result

    def _follow_items(self, whole: Value, target: Any) -> list[Any] | None:
        recorder, items = self.recorder, whole.sample
        if not (recorder.observer.follows and all(type(item) in (int, float) for item in items)):
            return None
        recorder.check(recorder.compute(len, (whole,), len(items)))
        return [
            recorder.observer.follow(recorder.compute(operator.getitem, (whole, i), n), target)
            for i, n in enumerate(items)
        ]

    def _check_structure(self, node: Node, args: _Arguments, result: Any) -> None:
        """At other sizes, a call may return another rank, or a copy where it handed its input back."""
        recorder = self.recorder
        if node.name.rpartition(".")[2].startswith("squeeze"):
            recorder.check(recorder.compute(Tensor.dim, (result,), result.dim()))
        if not node.writes and node.kind == "op" and getattr(node.target, "__name__", "") not in ops.ALWAYS_SAME:
            for value in node.outputs:
                for given in node.inputs:
                    if value.same and value.same is (given.same or given):
                        recorder.check(recorder.compute(operator.is_, (value, given), True))

    def _query(self, func: Any, args: _Arguments, kwargs: _Keywords, result: Any) -> Any:
        """A question about metadata needs a node only where another run could get another answer."""
        recorder = self.recorder
        recorder.observer.answered(func)
        if intruder := _C.take_intruder():
            recorder.observer.unexplained(f"torch called back into {intruder.co_qualname}")
        if func in ops.UNRECORDED:
            return result
        if len(args) > 1 or kwargs:
            recorder.observer.arguments(args, kwargs)
            for value in leaves(recorder.operands([a for a in (*args, *kwargs.values()) if type(a) is int], {}), Value):
                recorder.check(value)
        varies = Varies.NEVER
        for tensor in args:
            if isinstance(tensor, Tensor):
                if recorder.tracker.entry(tensor) is None:
                    recorder.observer.outside(tensor)
                if entry := recorder.tracker.entry(tensor):
                    varies = max(varies, entry.value.varies)
        if varies < (Varies.FREELY if func in ops.TYPE_QUERIES else Varies.WITH_INPUTS):
            return result
        if func in ops.SIZE_QUERIES and recorder.observer.follows and not args[0].is_nested:
            sizes = self._followed_sizes(args[0])
            if func is Tensor.__len__:
                value = recorder.followed.get(id(sizes[0]))
                return self._plain_number(value, func) if value else result
            return sizes if type(result) is torch.Size else sizes[args[1] if len(args) > 1 else kwargs["dim"]]
        opened = self._begin("op", func, args, kwargs)
        value = recorder.finish(result).result
        return self._plain_number(value, func) if opened.node.outputs else result

    def _plain_number(self, value: Value, target: Any) -> Any:
        followed = self.recorder.observer.follow(value, target)
        if followed is None:
            self.recorder.check(value)
        return value.sample if followed is None else followed

    def _followed_sizes(self, tensor: Tensor) -> torch.Size:
        recorder = self.recorder
        value = recorder.entry(tensor).value
        if value not in self._sizes or recorder.open:  # what a Function computes is not seen outside it
            sizes = recorder.compute(Tensor.size, (tensor,), tensor.shape)
            is_fixed = [name is None for name in value.dims] or [False] * len(sizes)
            found = [
                size.sample if fixed else recorder.observer.follow(size, None) for size, fixed in zip(sizes, is_fixed)
            ]
            if recorder.open:
                return torch.Size(found)
            self._sizes[value] = torch.Size(found)
        return self._sizes[value]

    def _backward(self, func: Any, kinds: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        """Backward is not one node: the engine's ops, and the user's code that it calls, are recorded as they run."""
        scopes = self.recorder.scopes
        self.safely(self.recorder.observer.differentiating, func, args, kwargs)
        before, scopes.phase = scopes.phase, "backward"
        torch._C._push_on_torch_function_stack(self)
        try:
            return _C.call_watched(redispatch_function, (func, kinds, args, kwargs), {})
        finally:
            torch._C._pop_torch_function_stack()
            scopes.phase = before
            self.safely(self._label_gradients)
            self.safely(self.recorder.observer.differentiated)

    def _label_gradients(self) -> None:
        for value, tensor in self.recorder.graph.tensors.items():
            is_leaf = value.node.kind == "parameter" and tensor.is_leaf
            if is_leaf and tensor.grad is not None and (entry := self.recorder.tracker.entry(tensor.grad)):
                entry.value.label = f"{value.name}.grad"


class Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self._calls, self._recorder = calls, calls.recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import Dynamo

    @mutes
    def __torch_dispatch__(self, func: Any, kinds: Any, args: _Arguments = (), kwargs: _Keywords | None = None) -> Any:
        calls, kwargs = self._calls, kwargs or {}
        if not calls.is_listening():
            return _C.call_muted(func, args, kwargs)
        op = ops.describe(func)
        if op.is_composite and not kinds and not any(t.is_nested for t in leaves(args, Tensor)):
            return self._decompose(func, args, kwargs)
        opened = None if op.is_silent else calls.safely(self._begin, func, op, args, kwargs)
        was_busy, calls.busy = calls.busy, True
        try:
            result = _C.call_muted(meta.stand_in(self._recorder, func, args), args, kwargs)
        except BaseException:
            if opened:
                calls.safely(self._recorder.abort, opened)
            raise
        finally:
            calls.busy = was_busy
        if opened:
            calls.safely(self._finish, opened, op, args, kwargs, result)
        return result

    def _decompose(self, func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        """Inference mode hands over composite ops whole. Their parts are what every other mode shows."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _begin(self, func: Any, op: ops.Op, args: _Arguments, kwargs: _Keywords) -> Open:
        recorder = self._recorder
        if func is ops.aten.lift_fresh.default and recorder.tracker.entry(args[0]) is None:
            func, args = ops.aten.lift_fresh_copy.default, (recorder.literal(args[0]),)
        opened = recorder.begin("op", func, args, kwargs, op.name)
        recorder.wrote(leaves(ops.written(func, args, kwargs), Tensor))
        opened.reads_data = op.reads_data and ops.reads_data(func, args)
        return opened

    def _finish(self, opened: Open, op: ops.Op, args: _Arguments, kwargs: _Keywords, result: Any) -> None:
        node, marks = opened.node, list[Mark]()
        if op.is_foreign:
            marks += "opaque", "irreversible"
        elif opened.reads_data or (op.name.startswith("as_strided") and len(args) > 3):
            marks.append("opaque")
        if op.is_random and ops.draws(node.target, args, kwargs):
            marks.append("random")
        self._recorder.finish(result, marks)
        if not self._calls.busy and node.outputs and not node.outputs[0].is_tensor:  # C++ may have branched on it
            self._recorder.check(node.outputs[0])


def _flat(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in _flat(item)] if isinstance(tree, (tuple, list)) else [tree]
