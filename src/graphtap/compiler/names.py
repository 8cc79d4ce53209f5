"""Replaces the functions and tensors in a plan by references, and finds what a name stands for."""

from __future__ import annotations

import functools
import importlib
import operator
import sys

import torch
from torch._ops import OpOverload

from graphtap.compiler.plan import Blob, FunctionName, LiveObject, OpName, Partial, Reference
from graphtap.graph.trees import all_leaves, map_tree

_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Namer:
    def __init__(self) -> None:
        self.blobs: list[torch.Tensor] = []
        self._references: dict[int, tuple[object, Reference]] = {}  # by id, with the object

    def static(self, tree: object) -> object:
        """The tree with a reference in place of each leaf that is not a literal."""
        if all(isinstance(leaf, _LITERALS) for leaf in all_leaves(tree)):
            return tree
        return map_tree(lambda x: x if isinstance(x, _LITERALS) else self.reference(x), tree)

    def reference(self, thing: object) -> Reference:
        if id(thing) not in self._references:
            self._references[id(thing)] = (thing, self._new_reference(thing))
        return self._references[id(thing)][1]

    def _new_reference(self, thing: object) -> Reference:
        if isinstance(thing, Reference):
            return thing
        if isinstance(thing, torch.Tensor):
            self.blobs.append(thing)
            return Blob(len(self.blobs) - 1)
        if type(thing) is functools.partial and not thing.keywords:
            return Partial(self.reference(thing.func), tuple(map(self.static, thing.args)))
        return name_of(thing) or LiveObject(thing)


def name_of(thing: object) -> OpName | FunctionName | None:
    name = _likely_name(thing)
    return name if name and _is_name_of(name, thing) else None


def find(name: OpName | FunctionName) -> object:
    if isinstance(name, OpName):
        return getattr(getattr(getattr(torch.ops, name.namespace), name.name), name.overload)
    module = sys.modules.get(name.module) or importlib.import_module(name.module)
    return operator.attrgetter(name.path)(module)


def _likely_name(thing: object) -> OpName | FunctionName | None:
    if isinstance(thing, OpOverload):
        name, _, overload = thing.__name__.partition(".")
        return OpName(thing.namespace, name, overload)
    function_name = getattr(thing, "__name__", None)
    if not callable(thing) or not isinstance(function_name, str):
        return None
    if getattr(torch.Tensor, function_name, None) is thing:
        return FunctionName("torch", f"Tensor.{function_name}")
    module = getattr(thing, "__module__", None)
    return FunctionName(module, function_name) if module in sys.modules else None


def _is_name_of(name: OpName | FunctionName, thing: object) -> bool:
    try:
        return find(name) is thing
    except AttributeError:
        return False
