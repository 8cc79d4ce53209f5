"""What a node's target and its arguments are called."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from graphtap.graph.targets import Unbound

if TYPE_CHECKING:
    from graphtap.graph.ir import Node

SCRIPTS: Any = (torch._C.ScriptFunction, torch._C.ScriptMethod)
_TORCH_NAMESPACES = {
    "torch._C._nn": "torch.nn.functional",
    "torch._C._linalg": "torch.linalg",
    "torch._C._fft": "torch.fft",
    "torch._C._special": "torch.special",
    "torch.functional": "torch",
    "_operator": "operator",
}


def short_name(target: object) -> str:
    """`linear` for F.linear, `setitem` for Tensor.__setitem__, `addmm` for aten.addmm.default."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    if isinstance(target, SCRIPTS):
        return str(target.name)
    name = str(getattr(target, "__name__", None) or type(target).__name__)
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name.strip("<>")


def full_name(target: Any) -> str:
    """`torch.nn.functional.linear`, `Tensor.view`, `aten.addmm.default`, `my_ops.affine`."""
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target)
    if isinstance(target, SCRIPTS):
        return f"script.{target.name}"
    if isinstance(target, Unbound):
        return target.name
    if getattr(target, "__module__", None) == "graphtap.graph.targets":
        return f"graphtap.{target.__name__}"
    if not hasattr(target, "__name__"):
        target = type(target)
    name, module = target.__name__, getattr(target, "__module__", None)
    if (
        getattr(torch.Tensor, name, None) is target
        or getattr(target, "__objclass__", None) is torch._C.TensorBase
    ):
        return f"Tensor.{name}"
    if module in ("torch._C._linalg", "torch._C._fft", "torch._C._special"):
        name = name.partition("_")[2]
    elif isinstance(target, (type, types.FunctionType)) and not str(module).startswith("torch."):
        name = target.__qualname__
    return (
        str(name)
        if module in (None, "", "builtins")
        else f"{_TORCH_NAMESPACES.get(module, module)}.{name}"
    )


def is_target(target: object, wanted: object) -> bool:
    if target is None:
        return False
    if isinstance(wanted, str):
        return wanted in (short_name(target), full_name(target))
    return (
        target is wanted
        or bool(target == wanted)
        or getattr(target, "overloadpacket", None) is wanted
    )


def bind(node: Node) -> dict[str, object]:
    """A node's arguments by name. A Function's include its defaults."""
    names = positional_names(node)
    named = dict(zip(names, node.args)) | node.kwargs
    if node.kind == "function":
        parameters = forward_parameters(node.target)
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return {
            p.name: (defaults | named)[p.name] for p in parameters if p.name in defaults | named
        } | named
    return named


def positional_names(node: Node) -> tuple[str, ...]:
    if node.names is not None:
        return node.names
    count = len(node.args)
    fallback: list[str] = []
    for names in _candidates(node):
        if len(names) >= count and not node.kwargs.keys() & names[:count]:
            return tuple(names[:count])
        fallback = fallback or names
    # The last known name takes all that follow, as in view(2, 3).
    return _spread(fallback[:-1], fallback[-1] if fallback else "arg", count)


class NameCache:
    """`positional_names` for the nodes of one graph.

    Finding a signature takes longer than writing a node.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[object, ...], tuple[str, ...]] = {}

    def of(self, node: Node) -> tuple[str, ...]:
        key = id(node.target), node.kind, node.names, len(node.args), *node.kwargs
        if key not in self._names:
            self._names[key] = positional_names(node)
        return self._names[key]


def _spread(names: list[str], rest: str, count: int) -> tuple[str, ...]:
    return (*names, *(f"{rest}{i}" for i in range(count - len(names))))[:count]


def forward_parameters(cls: Any) -> list[inspect.Parameter]:
    """Those of an autograd.Function's forward, less `ctx`."""
    if isinstance(cls, Unbound):
        return cls.parameters
    try:
        parameters = list(inspect.signature(cls.forward).parameters.values())
    except ValueError:  # compiled, with no signature kept
        return []
    takes_context = cls.setup_context is torch.autograd.Function.setup_context
    return (
        parameters[1:]
        if takes_context and parameters[0].kind != parameters[0].VAR_POSITIONAL
        else parameters
    )


def _candidates(node: Node) -> Iterator[list[str]]:
    target = node.target
    if node.kind == "output":
        yield ["result"]
    elif node.kind == "function":
        yield _names_of(forward_parameters(target), len(node.args))
    elif isinstance(target, torch._ops.OpOverload):
        yield _schema_names(target)
    elif isinstance(target, SCRIPTS):
        yield [argument.name for argument in target.schema.arguments][
            isinstance(target, torch._C.ScriptMethod) :
        ]
    elif target is not None:
        if parameters := _declared_parameters(target):
            yield _names_of(parameters, len(node.args))
        else:
            packet = (
                None
                if node.kind == "extension"
                else getattr(torch.ops.aten, short_name(target), None)
            )
            if isinstance(packet, torch._ops.OpOverloadPacket):
                yield from (
                    _schema_names(getattr(packet, overload)) for overload in packet.overloads()
                )
            # A method's docstring leaves `self` out.
            is_method = isinstance(target, types.MethodDescriptorType)
            yield from (
                (["self"] if is_method else []) + names for names in _documented_names(target)
            )


def _declared_parameters(target: Any) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(target)
    except (ValueError, TypeError):
        return []
    # Some versions of Python say this of any object that C code makes callable.
    is_guess = str(signature) == "(*args, **kwargs)" and not inspect.isfunction(target)
    return [] if is_guess else list(signature.parameters.values())


def _names_of(parameters: list[inspect.Parameter], count: int) -> list[str]:
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
    return list(_spread(names, rest, count)) if rest else names


def _schema_names(op: torch._ops.OpOverload[..., object]) -> list[str]:
    return [argument.name for argument in op._schema.arguments if not argument.kwarg_only]


def _documented_names(target: object) -> Iterator[list[str]]:
    """pybind11 and nanobind put each overload's signature in the docstring."""
    pattern = rf"^(?:\d+\. )?{re.escape(getattr(target, '__name__', ''))}\((.*)\)"
    for listed in re.findall(pattern, getattr(target, "__doc__", None) or "", re.MULTILINE):
        while (flat := re.sub(r"\[[^\[\]]*\]|\([^()]*\)", "", listed)) != listed:
            listed = flat
        yield re.findall(r"(?:^|,)\s*(\w+)", listed)


def require_program(program: object) -> None:
    if isinstance(program, type):
        raise TypeError(f"expected a module or a function to run, not the class {program.__name__}")
    if not callable(program):
        raise TypeError(f"expected a module or a function to run, not {type(program).__name__}")


def as_arguments(program: object, args: Any) -> tuple[object, ...]:
    """What the user gave as `args`: a tuple, a list, or the only argument."""
    require_program(program)
    if isinstance(args, dict):
        raise TypeError(
            "args is a dict. Pass it as kwargs=, or as (args,) if the program takes a dict."
        )
    return tuple(args) if type(args) in (tuple, list) else (args,)


def name_arguments(
    program: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, object]:
    function = program.forward if isinstance(program, torch.nn.Module) else program
    try:
        names = _names_of(list(inspect.signature(function).parameters.values()), len(args))
    except (ValueError, TypeError):
        names = []
    return dict(zip(_spread(names, "arg", len(args)), args)) | kwargs
