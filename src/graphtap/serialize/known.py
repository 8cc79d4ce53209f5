"""Everything that a file may name.

Nothing here runs other code or touches a file, and loading looks nowhere else.
"""

import builtins
import math
import operator
import types
from functools import cache
from typing import Any

import torch
from torch import Tensor

from graphtap.graph import targets

_OPS = "torch.ops.aten."
_UNSAFE = frozenset(
    "from_file _print apply_ map_ map2_ as_subclass _make_subclass "
    "_make_wrapper_subclass _dtensor__new__ "
    "register_hook register_post_accumulate_grad_hook "
    "__reduce_ex__ _reduce_ex_internal __setstate__ "
    "__torch_function__ __torch_dispatch__ __new__ __dlpack__ _view_func "
    "_view_func_unsafe _rev_view_func_unsafe "
    "storage_type".split()
)
_OPERATORS = (
    "abs add and_ contains eq floordiv ge getitem gt index invert is_ "
    "is_not le lshift lt mod mul ne neg not_ or_ pos "
    "pow rshift sub truediv truth xor"
)
_BUILTINS = "abs bool complex divmod float format int len max min pow round str sum type"
_ATTRIBUTES = frozenset(
    name
    for name, member in vars(torch._C.TensorBase).items()
    if isinstance(member, types.GetSetDescriptorType)
) - {"__dict__"}
_MODULES = (torch.nn.functional, torch.nn.init, torch.linalg, torch.fft, torch.special)
_TENSOR_TYPES = [
    f"{name}Tensor" for name in "Bool Byte Char Short Int Long Half BFloat16 Float Double".split()
]
# A type can be an argument, as in x.to(float).
_TYPES = (bool, int, float, complex, str, *(getattr(torch, name) for name in _TENSOR_TYPES))
_ACCESSORS = {"builtins.getattr": getattr, "builtins.setattr": setattr}


def resolve(path: str) -> object:
    """What `path` names, or None."""
    if not path.startswith(_OPS):
        return _functions().get(path)
    name, _, overload = path.removeprefix(_OPS).partition(".")
    packet = (
        getattr(torch.ops.aten, name, None) if name.isidentifier() and name not in _UNSAFE else None
    )
    if not isinstance(packet, torch._ops.OpOverloadPacket) or (
        overload and overload not in packet.overloads()
    ):
        return None
    # The others are TorchScript's builtins, such as aten::save.
    overloads = [getattr(packet, one) for one in ([overload] if overload else packet.overloads())]
    if not any(torch._C._dispatch_has_kernel(op.name()) for op in overloads):
        return None
    return overloads[0] if overload else packet


def path_of(thing: object) -> str | None:
    if isinstance(thing, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        path = f"torch.ops.{thing}"
        return path if resolve(path) is thing else None
    return _paths().get(id(thing))


def allows(target: object, args: tuple[object, ...]) -> bool:
    """Only a tensor's own properties stay within torch.

    Any other attribute would lead out of it, and so would a class made on the spot.
    """
    if target is getattr or target is setattr:
        return len(args) > 1 and type(args[1]) is str and args[1] in _ATTRIBUTES
    return target is not type or len(args) == 1


def is_literal(thing: object) -> bool:
    """Whether it may be an argument. A function there could be called with anything."""
    return isinstance(thing, type) and (issubclass(thing, tuple) or thing in _TYPES)


@cache
def _paths() -> dict[int, str]:
    return {id(function): path for path, function in reversed(_functions().items())}


@cache
def _functions() -> dict[str, object]:
    """By path. Where a function has several, the first is written."""
    compiled = torch._C._VariableFunctions
    spaces: list[tuple[str, object, Any]] = [
        (
            "torch",
            torch,
            [*torch.functional.__all__, "lobpcg", *_TENSOR_TYPES, *_compiled_in(compiled)],
        ),
        *((module.__name__, module, _defined_in(module)) for module in _MODULES),
        ("torch.Tensor", Tensor, sorted({*vars(Tensor), *vars(torch._C.TensorBase)})),
        ("torch._VF", compiled, _compiled_in(compiled)),
        *((f"torch._C.{name}", space, _compiled_in(space)) for name, space in _compiled_spaces()),
        (
            "torch.return_types",
            torch.return_types,
            [cls.__name__ for cls in torch.return_types.all_return_types],
        ),
        ("operator", operator, _OPERATORS.split()),
        ("math", math, _compiled_in(math)),
        ("builtins", builtins, _BUILTINS.split()),
        ("graphtap", targets, ["cond", "expect", "loop", "set_data", "unseen"]),
    ]
    found = [
        (prefix, name, getattr(space, name, None))
        for prefix, space, names in spaces
        for name in names
    ]
    found.sort(key=lambda row: getattr(row[2], "__name__", None) != row[1])  # aliases last
    table = {
        f"{prefix}.{name}": member
        for prefix, name, member in found
        if callable(member) and name not in _UNSAFE
    }
    return table | _ACCESSORS


def _compiled_spaces() -> list[tuple[str, object]]:
    return [
        (name, getattr(torch._C, name))
        for name in ("_nn", "_linalg", "_fft", "_special", "_sparse", "_nested")
    ]


def _compiled_in(space: object) -> list[str]:
    names = [name for name in dir(space) if not name.startswith("__")]
    return [name for name in names if isinstance(getattr(space, name), types.BuiltinFunctionType)]


def _defined_in(module: types.ModuleType) -> list[str]:
    functions = {
        name: f
        for name, f in vars(module).items()
        if type(f) is types.FunctionType and name[0] != "_"
    }
    return _compiled_in(module) + [
        name for name, f in functions.items() if f.__module__ == module.__name__
    ]
