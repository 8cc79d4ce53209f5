"""torch looks a function up by name to hand it to a mode. If it is patched, the mode gets the
patch.

The patch has already run and called the original, so calling it again would apply it twice.
"""

from __future__ import annotations

import types

import torch
from torch import Tensor

from graphtap import _C
from graphtap.frames import watch

_COMPILED = (types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType)
_OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_NAMESPACES = [
    getattr(torch._C, name) for name in ("_nn", "_linalg", "_fft", "_special", "_sparse", "_nested")
]


def is_torchs(function: object) -> bool:
    if type(function) is types.FunctionType:
        return watch.origin(function.__code__.co_filename) is watch.Origin.TORCH
    return isinstance(function, (_COMPILED, _OPERATORS))


def original_of(function: object, caller: types.FrameType) -> object:
    """What was really called, if `function` is a patch.

    `caller` is the frame from which the mode was entered.
    """
    if caller.f_code is torch.overrides.handle_torch_function.__code__ and caller.f_back:
        dispatching = _C.function_of(caller.f_back)
        members = (*dispatching.__globals__.values(), *vars(Tensor).values())
        is_patch = is_torchs(dispatching) and any(member is function for member in members)
        return dispatching if is_patch else function
    for name, member in vars(Tensor).items():
        if member is function and hasattr(torch._C.TensorBase, name):
            return getattr(torch._C.TensorBase, name)
    for module in _NAMESPACES:
        for name, member in vars(module).items():
            if member is function:
                return _C.builtin_of(module, name) or function
    return function
