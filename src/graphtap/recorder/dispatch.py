"""The dispatch mode: the ATen ops inside each call, and those that C++ runs with no call around
them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from graphtap import _C
from graphtap.frames.watch import mutes
from graphtap.graph import op_facts
from graphtap.graph.ir import Mark
from graphtap.graph.op_facts import Op
from graphtap.graph.trees import leaves
from graphtap.recorder import meta, ops
from graphtap.recorder.calls import Calls
from graphtap.recorder.recorder import Open

_Arguments = tuple[object, ...]
_Keywords = dict[str, object]


class Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, calls: Calls) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls, self._recorder = calls, calls.recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import Dynamo

    @mutes
    def __torch_dispatch__(
        self, func: Op, kinds: Any, args: _Arguments = (), kwargs: _Keywords | None = None
    ) -> object:
        calls, kwargs = self.calls, kwargs or {}
        op = ops.describe(func)
        if not calls.is_listening():
            return _run(func, func, op, args, kwargs)
        if op.is_simple and calls.busy and self._recorder.open:
            result = _C.call_muted(func._op, args, kwargs)
            calls.safely(self._recorder.note_op, func, op.name, args, kwargs, result)
            return result
        if op.is_composite and not kinds and not any(t.is_nested for t in leaves(args, Tensor)):
            return self._decompose(func, args, kwargs)
        if not calls.busy and calls.unwrapping.hears(func, args, kwargs):
            return calls.unwrapping.dispatch(self, func, kinds, args, kwargs)
        opened = None if op.is_silent else calls.safely(self._begin, func, op, args, kwargs)
        was_busy, calls.busy = calls.busy, True
        try:
            result = _run(meta.stand_in(self._recorder, func, args), func, op, args, kwargs)
        except BaseException:
            if opened:
                calls.safely(self._recorder.abort, opened)
            raise
        finally:
            calls.busy = was_busy
        if opened:
            calls.safely(self._finish, opened, op, args, kwargs, result)
        return result

    def _decompose(self, func: Op, args: _Arguments, kwargs: _Keywords) -> object:
        """Inference mode hands over composite ops whole.

        Their parts are what every other mode shows.
        """
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _begin(self, func: Op, op: ops.Op, args: tuple[Any, ...], kwargs: _Keywords) -> Open:
        recorder = self._recorder
        if func is ops.aten.lift_fresh.default and recorder.tracker.entry(args[0]) is None:
            func, args = ops.aten.lift_fresh_copy.default, (recorder.literal(args[0]),)
        opened = recorder.begin("op", func, args, kwargs, op.name)
        if op.may_write:
            recorder.wrote(leaves(op_facts.written(func, args, kwargs), Tensor))
        opened.reads_data = op.reads_data and ops.reads_data(func, args)
        return opened

    def _finish(
        self, opened: Open, op: ops.Op, args: _Arguments, kwargs: _Keywords, result: object
    ) -> None:
        node = opened.node
        marks: list[Mark] = []
        has_storage_offset = op.name.startswith("as_strided") and len(args) > 3
        if op.is_foreign:
            marks += "opaque", "irreversible"
        elif op.takes_packed_weights or opened.reads_data or has_storage_offset:
            marks.append("opaque")
        if op.is_random and op_facts.draws(node.target, args, kwargs):
            marks.append("random")
        self._recorder.finish(result, marks)
        # C++ may have branched on it.
        if not self.calls.busy and node.outputs and not node.outputs[0].is_tensor:
            self._recorder.check(node.outputs[0])


def _run(
    function: Callable[..., object], func: Op, op: ops.Op, args: _Arguments, kwargs: _Keywords
) -> object:
    if op.passes_on_zeros:  # beneath a mode, the kernels for those are off
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ZeroTensor, False):
            return _C.call_muted(function, args, kwargs)
    result = _C.call_muted(function, args, kwargs)
    # In eager the ops inside do this; under a mode they cannot.
    if op.may_write and op.name.startswith("_foreach_"):
        with torch._C.DisableTorchFunction():
            torch.autograd.graph.increment_version(
                leaves(op_facts.written(func, args, kwargs), Tensor)
            )
    return result
