"""Makes a plan callable: loads its kernels, finds its functions, and hands it to the executor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch._ops import OpOverload

from graphtap import _C
from graphtap.compiler import names
from graphtap.compiler.constants import Folder
from graphtap.compiler.plan import (
    Blob,
    Builtin,
    FunctionName,
    KernelAddress,
    LiveObject,
    OpName,
    Partial,
    Plan,
    Reference,
    table_and_index,
)
from graphtap.compiler.target import Target
from graphtap.errors import warn_of_fallback
from graphtap.graph.modes import is_any_autocast_enabled
from graphtap.graph.trees import leaves, map_tree
from graphtap.runtime import spares


def link(
    plan: Plan, target: Target, fallback: Callable[..., object] | None = None
) -> _C.LinkedPlan:
    """A plan that gives up calls `fallback` with its inputs and its records: see restarts.py."""
    connect_executor()
    addresses = target.load(plan.kernels) if plan.kernels else {}
    resolve = functools.partial(_resolve, target, plan.blobs)
    statics = [
        Folder(plan.constants, target, resolve) if static is Builtin.FOLD else resolve(static)
        for static in plan.statics
    ]
    for instruction in plan.instructions:
        if instruction.op in ("call", "view"):
            _, callee = table_and_index(instruction.operands[1])
            if isinstance(op := statics[callee], OpOverload):
                statics[callee] = op._op  # spares a Python frame
    return _C.LinkedPlan(
        instructions=list(plan.instructions),
        words=[
            addresses[word.key] if isinstance(word, KernelAddress) else word for word in plan.words
        ],
        statics=tuple(statics),
        inputs=plan.inputs,
        temporaries=plan.temporaries,
        calls_aten=plan.calls_aten,
        fallback=fallback,
    )


def constants_of(plan: Plan, target: Target, inputs: Sequence[object]) -> Sequence[torch.Tensor]:
    """Only the frozen inputs are read."""
    resolve = functools.partial(_resolve, target, plan.blobs)
    return Folder(plan.constants, target, resolve)(*inputs)


def _resolve(target: Target, blobs: Sequence[torch.Tensor], static: object) -> object:
    """The tree with what each reference in it stands for."""
    match static:
        case OpName() | FunctionName():
            return names.find(static)
        case Builtin.ALLOCATE:
            return target.allocator
        case Builtin.ALLOCATE_LARGE:
            return functools.partial(spares.take_or, target.allocator)
        case Builtin.REINTERPRET:
            return torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
        case Blob(index):
            return blobs[index]
        case LiveObject(value):
            return value
        case Partial(reference, args):
            function = _resolve(target, blobs, reference)
            assert callable(function)
            return functools.partial(function, *(_resolve(target, blobs, arg) for arg in args))
    if not leaves(static, Reference):
        return static
    return map_tree(functools.partial(_resolve, target, blobs), static)


def _without_autocast(plan: _C.LinkedPlan, *inputs: object) -> object:
    """The graph already holds whatever casts autocast made."""
    with torch._C._DisableAutocast():
        return plan(*inputs)


_is_cpu_autocast_on = torch._C._is_any_autocast_enabled  # which is quicker


@functools.cache
def connect_executor() -> bool:
    """Hands the executor what it needs of torch, and says whether it can read tensors' memory."""
    sample = torch.empty(1, device="cpu")
    connected = _C.connect_executor(
        torch._C.__file__,
        torch._C.TensorBase,
        is_any_autocast_enabled if torch.accelerator.current_accelerator() else _is_cpu_autocast_on,
        _without_autocast,
        torch._C._WeakTensorRef,  # type: ignore[attr-defined]
        sample,
        sample._cdata,
    )
    if not connected:
        cause = f"The native backend cannot read the tensors of torch {torch.__version__}"
        message = f"{cause}, so graphs run on ATen"
        warn_of_fallback(message)
    return connected
