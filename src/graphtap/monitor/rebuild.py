"""Steps that make again the objects which a call returns or leaves behind."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.graph.subclasses import is_subclass
from graphtap.graph.trees import make_tuple
from graphtap.monitor.state import kinds
from graphtap.monitor.state.attributes import field_of
from graphtap.monitor.state.builder import RecordingBuilder, WarmingUpError
from graphtap.monitor.state.containers import Containers, items_of, refill
from graphtap.monitor.state.steps import Step
from graphtap.monitor.tensors.backward import has_freed_history, with_history
from graphtap.monitor.tensors.observer import TensorObserver

_FILLED = (dict, list, set, collections.deque, collections.OrderedDict, collections.defaultdict)
_FUNCTION_FIELDS = (
    "__defaults__",
    "__kwdefaults__",
    "__qualname__",
    "__name__",
    "__doc__",
    "__module__",
)
_REMEDY = "Return or store tensors, plain values, and containers or objects of them."


def finished(thing: object, *_: object) -> object:
    """The thing, once the steps that fill it have run."""
    return thing


def _has_slots(cls: type) -> bool:
    return any(vars(base).get("__slots__") for base in cls.__mro__)


class UnreadVariables(dict[str, object]):
    """Those that a piece of a function assigns, and no later line reads.

    A replay has None for each tensor among them, which therefore need not be stored.
    """


class Rebuilder:
    def __init__(
        self, builder: RecordingBuilder, containers: Containers, tensors: TensorObserver
    ) -> None:
        self._builder, self._containers, self._tensors = builder, containers, tensors
        self._built: dict[int, object] = {}
        self.objects: dict[int, object] = {}  # the mutable ones, for the audit

    @functools.cached_property
    def _shared(self) -> set[int]:
        """Where the tracked arrays are, on whose memory a tensor could be."""
        return {
            tracked.thing.ctypes.data
            for tracked in self._builder.tracked.values()
            if type(tracked.thing) is np.ndarray
        }

    def operand(self, thing: object) -> object:
        builder = self._builder
        if followed := builder.numbers.followed.get(id(thing)):
            if followed in builder.unwanted:
                raise builder.unwanted[followed]()
            return builder.recorder.operands(thing)
        if tracked := builder.tracked.get(id(thing)):
            return tracked.operand
        if type(thing) is int and thing in self._containers.addresses.varying:
            builder.refuse(
                "the program keeps the id() of an object that each call makes anew", _REMEDY
            )
        if (
            type(thing) in kinds.PLAIN
            or isinstance(thing, kinds.GLOBAL)
            or kinds.is_free_function(thing)
        ):
            return thing
        if id(thing) not in self._built:
            self._built[id(thing)] = self._build(thing)
        return self._built[id(thing)]

    def _all(self, things: Iterable[object]) -> tuple[object, ...]:
        return tuple(map(self.operand, things))

    def _build(self, thing: Any) -> object:
        kind = type(thing)
        if is_subclass(thing):
            return self._subclass(thing)
        if isinstance(thing, Tensor):
            return self._tensor(thing)
        if isinstance(thing, tuple):
            items = self._all(tuple.__iter__(thing))
            if kind is tuple:
                return Step(_C.make_tuple, items)
            return self._with_attributes(thing, Step(make_tuple, (kind, *items)))
        if kinds.is_plain(thing):
            return thing
        if kind is slice or kind is types.MethodType:
            return Step(kind, self._all(getattr(thing, part) for part in kinds.PARTS[kind]))
        if kind is types.BuiltinFunctionType and type(thing.__self__) in _FILLED:  # seen.append
            return Step(getattr, (self.operand(thing.__self__), thing.__name__))
        if kind is weakref.ref and thing.__callback__ is None and thing() is not None:
            return Step(weakref.ref, (self.operand(thing()),))
        if kind is frozenset:
            return Step(frozenset, (Step(_C.make_tuple, self._all(thing)),))
        if id(thing) in self._tensors.hooks.added:
            return Step(self._tensors.hooks.handle_maker(thing))
        self.objects[id(thing)] = thing
        if kind is UnreadVariables:
            return self._unread(thing)
        if (
            kind is np.ndarray
            and not thing.dtype.hasobject
            and id(thing.base) not in self._builder.tracked
        ):
            if id(thing if thing.base is None else thing.base) in self._containers.arrays.shared:
                self._builder.refuse(
                    "a numpy array that shares a tensor's memory outlives the call", _REMEDY
                )
            if self._containers.arrays.is_stale(thing):
                self._builder.refuse(
                    "a view of a numpy array whose contents vary outlives a write to it", "Copy it."
                )
            return Step(np.copy, (thing.copy("K"),))
        if kind is functools.partial:
            parts = self._all((thing.func, *thing.args, *thing.keywords.values()))
            return self._with_attributes(thing, Step(kind, parts, keywords=tuple(thing.keywords)))
        if kind is types.FunctionType:
            return self._function(thing)
        if kind is types.CellType:
            return self._cell(thing)
        return self._instance(thing)

    def _tensor(self, tensor: Tensor) -> object:
        builder = self._builder
        value = builder.recorder.operands(tensor)
        if (
            value.strides is not None
            and tensor.is_cpu
            and not tensor._is_zerotensor()
            and tensor.untyped_storage().data_ptr() in self._shared
        ):
            builder.refuse(
                "the program returns or keeps a tensor on a numpy array's memory", "Clone it."
            )
        if not (self._tensors.backward.has_run and tensor.requires_grad):
            return self._with_attributes(tensor, value)
        if not has_freed_history(tensor):
            if not builder.hints.keeps_autograd and not builder.recorder.has_transformed:
                builder.hints.keeps_autograd = True
                raise WarmingUpError
            builder.refuse(
                "a tensor that still needs autograd outlives a call that computes gradients",
                "Detach it.",
            )
        gradient = self.operand(tensor.grad) if tensor.retains_grad else None
        return self._with_attributes(
            tensor, Step(with_history, (value, type(tensor.grad_fn).__name__, gradient))
        )

    def _subclass(self, tensor: Tensor) -> object:
        made, cls = self._tensors.new_subclasses.construction_of(tensor), type(tensor)
        with torch._C.DisableTorchFunction():
            is_simple = not (tensor._is_view() or tensor.requires_grad or _has_slots(cls))
            is_in_callers_mode = (
                tensor.is_inference() == self._builder.recorder.graph.mode.inference
            )
        if made is None or not (is_simple and is_in_callers_mode):
            cause = f"a {cls.__name__} that graphtap cannot make again outlives the call"
            self._builder.refuse(cause, _REMEDY)
            return None
        args = self._all((cls, tuple(made.shape), *made.args, *made.kwargs.values()))
        shell = Step(Tensor._make_wrapper_subclass, args, keywords=tuple(made.kwargs))
        return self._with_attributes(tensor, shell)

    def _unread(self, variables: UnreadVariables) -> Step:
        sees_lifetimes = weakref.ref in map(type, self._builder.created.values())
        kept = [
            None if type(value) is Tensor and not sees_lifetimes else value
            for value in variables.values()
        ]
        return Step(dict, self._all(kept), keywords=tuple(variables))

    def _cell(self, cell: types.CellType) -> Step:
        shell = self._built[id(cell)] = Step(types.CellType)
        held = _C.cell_contents(cell)
        return (
            shell
            if held is MISSING
            else Step(
                finished, (shell, Step(setattr, (shell, "cell_contents", self.operand(held))))
            )
        )

    def _function(self, function: types.FunctionType) -> object:
        # The cells are made empty first, since one of them may hold the function.
        cells = function.__closure__ or ()
        fresh = [
            cell
            for cell in cells
            if id(cell) not in self._builder.tracked and id(cell) not in self._built
        ]
        self._built.update({id(cell): Step(types.CellType) for cell in fresh})
        closure = Step(_C.make_tuple, self._all(cells))
        shell = self._built[id(function)] = Step(
            types.FunctionType, (function.__code__, function.__globals__, None, None, closure)
        )
        fills = [
            Step(setattr, (shell, name, self.operand(getattr(function, name))))
            for name in _FUNCTION_FIELDS
        ]
        for cell in fresh:
            if (held := _C.cell_contents(cell)) is not MISSING:
                fills.append(
                    Step(setattr, (self._built[id(cell)], "cell_contents", self.operand(held)))
                )
        return self._with_attributes(function, shell, fills)

    def _instance(self, thing: Any) -> object:
        kind = type(thing)
        base: Any = kinds.native_base(kind)
        if base not in (object, types.SimpleNamespace, *_FILLED) or hasattr(kind, "__del__"):
            self._builder.refuse(
                f"a {kind.__name__} that the program made outlives the call", _REMEDY
            )
        if id(thing) in self._tensors.function_contexts.kept_containers:
            self._builder.refuse(
                f"a {kind.__name__} that an autograd.Function keeps also outlives the call",
                "Copy it.",
            )
        self._builder.guard_class(kind)
        shell = self._built[id(thing)] = Step(base.__new__, (kind,))
        fills = []
        if base is collections.deque:
            fills.append(Step(base.__init__, (shell, (), thing.maxlen)))
        if base is collections.defaultdict:
            fills.append(
                Step(setattr, (shell, "default_factory", self.operand(thing.default_factory)))
            )
        if issubclass(base, dict):
            self._builder.keyword_order.read(thing)
            fills += [Step(base.__setitem__, (shell, *self._all(pair))) for pair in items_of(thing)]
        elif base in _FILLED:
            fills.append(
                Step(
                    list.extend if base is list else refill,
                    (shell, Step(_C.make_tuple, self._all(items_of(thing)))),
                )
            )
        for cls in kind.__mro__:
            for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
                if (
                    type(slot) is types.MemberDescriptorType
                    and (held := field_of(slot, thing)) is not MISSING
                ):
                    fills.append(Step(slot.__set__, (shell, self.operand(held))))
        return self._with_attributes(thing, shell, fills)

    def _with_attributes(self, thing: object, shell: Any, fills: Sequence[Step] = ()) -> object:
        self._built[id(thing)] = shell
        space = _C.instance_dict(thing)
        if space is not MISSING and id(space) in self._builder.tracked:
            fills = [*fills, Step(object.__setattr__, (shell, "__dict__", self.operand(space)))]
        elif space is not MISSING and space:
            own = self._built[id(space)] = Step(_C.instance_dict, (shell,))
            fills = [
                *fills,
                *(Step(dict.__setitem__, (own, *self._all(pair))) for pair in space.items()),
            ]
        return Step(finished, (shell, *fills)) if fills else shell
