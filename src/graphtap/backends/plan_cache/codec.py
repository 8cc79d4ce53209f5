"""Arguments and plans as JSON, for another process of the same graphtap and the same torch.

What JSON has no form for is a list whose first item says what it is.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import math
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import torch
from torch._ops import OpOverloadPacket

from graphtap.compiler import names, plan
from graphtap.compiler.target import KernelSource
from graphtap.frames import watch
from graphtap.graph import Value

Json: TypeAlias = "bool | int | float | str | list[Json] | None"

LARGEST_TENSOR = 1 << 20  # bytes
NAMESPACES = ("aten", "prims", "prim")  # of the ops that every process has

_PLAIN = frozenset([type(None), bool, int, float, str])
_PACKAGES = frozenset(["torch", "graphtap", "builtins", "_operator", "math"])
_MODULES = {"math": math, "torch": torch}
_RECORDS: dict[str, type] = {
    cls.__name__: cls
    for cls in (*vars(plan).values(), KernelSource)
    if isinstance(cls, type) and dataclasses.is_dataclass(cls) and cls is not plan.LiveObject
}


class NotPortableError(Exception):
    """It exists only in this process, as a custom op or a generator does."""


def _no_values(_: object) -> Any:
    raise NotPortableError("a value of a graph")


def encode(thing: Any, number_of: Callable[[Value], int] = _no_values) -> Json:
    kind = type(thing)
    if kind in _PLAIN:
        plain: Json = thing
        return plain
    if kind is Value:
        return ["value", number_of(thing)]
    tag, parts = _take_apart(thing)
    return [tag, *[part if type(part) in _PLAIN else encode(part, number_of) for part in parts]]


def _take_apart(thing: Any) -> tuple[str, Any]:
    kind = type(thing)
    if kind is plan.Instruction:
        return "instruction", (thing.op, thing.label, *map(int, thing.operands))
    if kind is torch.Size:
        return "size", thing
    if isinstance(thing, tuple):
        return "tuple", thing
    if isinstance(thing, list):
        return "list", thing
    if isinstance(thing, dict):
        return "dict", thing.items()
    if kind is slice:
        return "slice", (thing.start, thing.stop, thing.step)
    if kind is complex:
        return "complex", (thing.real, thing.imag)
    if thing is ...:
        return "ellipsis", ()
    if kind in (torch.dtype, torch.layout, torch.memory_format):
        return "torch", (str(thing).removeprefix("torch."),)
    if kind is torch.device:
        return "device", (str(thing),)
    if kind is torch.Tensor:
        return "tensor", _tensor_parts(thing)
    if kind is plan.Builtin:
        return "builtin", (thing.value,)
    if _RECORDS.get(kind.__name__) is kind:
        _require_portable_name(thing)
        return kind.__name__, [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    if kind is functools.partial:
        return "partial", (thing.func, thing.args, thing.keywords)
    if kind is ModuleType and thing in _MODULES.values():
        return "module", (thing.__name__,)
    if callable(thing):
        return "named", (_name_of(thing),)
    raise NotPortableError(f"a {kind.__name__}")


def _name_of(function: object) -> plan.OpName | plan.FunctionName:
    if type(function) is FunctionType:
        origin = watch.origin(function.__code__.co_filename)
        if origin not in (watch.Origin.TORCH, watch.Origin.GRAPHTAP):
            raise NotPortableError(f"the function {function.__qualname__}")
    if isinstance(function, OpOverloadPacket):
        namespace, _, name = function._qualified_op_name.partition("::")
        if namespace in NAMESPACES:
            return plan.FunctionName("torch", f"ops.{namespace}.{name}")
    elif found := names.name_of(function):
        return found
    raise NotPortableError(f"a {type(function).__name__} with no name")


def _require_portable_name(record: object) -> None:
    if isinstance(record, plan.OpName) and record.namespace not in NAMESPACES:
        raise NotPortableError(f"the op {record.namespace}::{record.name}")
    if isinstance(record, plan.FunctionName) and record.module.split(".")[0] not in _PACKAGES:
        raise NotPortableError(f"the function {record.module}.{record.path}")


def storage_bytes(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> int:
    if 0 in shape:
        return 0
    return (1 + sum((size - 1) * stride for size, stride in zip(shape, strides))) * dtype.itemsize


def _tensor_parts(tensor: torch.Tensor) -> tuple[object, ...]:
    if tensor.device.type != "cpu" or tensor.layout is not torch.strided:
        raise NotPortableError("a constant that is not an ordinary tensor on the CPU")
    size = storage_bytes(tensor.shape, tensor.stride(), tensor.dtype)
    if size > LARGEST_TENSOR or tensor.is_conj() or tensor.is_neg():
        raise NotPortableError("a large constant")
    flat = tensor.detach().as_strided((size // tensor.itemsize,), (1,))
    content = base64.b64encode(flat.view(torch.uint8).numpy().tobytes()).decode()
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), content


def _tensor(
    dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], content: str
) -> torch.Tensor:
    with torch.inference_mode(False):
        if not content:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        flat = torch.frombuffer(bytearray(base64.b64decode(content)), dtype=dtype)
        return flat.clone().as_strided(shape, strides)


_MAKERS: dict[str, Callable[..., object]] = {
    "instruction": lambda op, label, *operands: plan.Instruction(op, list(operands), label),
    "size": lambda *sizes: torch.Size(sizes),
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda *pairs: dict(pairs),
    "slice": slice,
    "complex": complex,
    "ellipsis": lambda: ...,
    "torch": functools.partial(getattr, torch),
    "device": torch.device,
    "tensor": _tensor,
    "builtin": plan.Builtin,
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
    "module": _MODULES.__getitem__,
    "named": names.find,
    **_RECORDS,
}


def decode(data: Any, value_at: Callable[[int], Value] = _no_values) -> Any:
    if type(data) is not list:
        return data
    tag, *parts = data
    if tag == "value":
        return value_at(parts[0])
    return _MAKERS[tag](*[decode(part, value_at) if type(part) is list else part for part in parts])
