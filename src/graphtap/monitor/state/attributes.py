"""Attribute access, step by step as CPython does it, with a guard for each thing that
it consults.
"""

from __future__ import annotations

import functools
import threading
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.monitor.state import gradients, kinds, lifetimes
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.containers import Containers
from graphtap.monitor.state.kinds import PLAIN

_NATIVE_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_GRAD = ("grad", "_grad")
_CONTEXT = torch._C._FunctionBase


def attribute_after(cls: type, start: type, name: str) -> object:
    """What `super(start, instance).name` finds, for an instance of `cls`."""
    later = cls.__mro__[cls.__mro__.index(start) + 1 :]
    return next((vars(base)[name] for base in later if name in vars(base)), MISSING)


def field_of(descriptor: Any, thing: Any) -> object:
    try:
        return descriptor.__get__(thing)
    except AttributeError:
        return MISSING


class Inherited:
    """A class attribute of ours that, while a program is being watched, gives what `base` has."""

    base: type


class Attributes:
    def __init__(self, builder: RecordingBuilder, containers: Containers) -> None:
        self._builder, self._containers = builder, containers
        self._looked_up: set[tuple[type, str]] = set()
        self._class_writes: set[tuple[type, str]] = set()
        # By the node of the Function whose ctx it is.
        self.contexts: dict[object, dict[str, object]] = {}

    def lookup(self, cls: type, name: str) -> object:
        """Find a name on a class or its bases."""
        found = _C.type_attribute(cls, name)
        if isinstance(found, Inherited):
            self._builder.guard(
                _C.type_attribute, (cls, name), found, f"{cls.__name__}.{name}", cls
            )
            return self.lookup(found.base, name)
        if (cls, name) not in self._looked_up:
            self._looked_up.add((cls, name))
            if kinds.is_mutable_type(cls) and not self._is_written(cls, name):
                args, path = (cls, name), f"{cls.__name__}.{name}"
                tagged = (
                    self._builder.load_number(_C.type_attribute, args, found, path)
                    if name in vars(cls)
                    else None
                )
                if tagged is None:
                    self._builder.load(_C.type_attribute, args, found, path, True, cls)
                else:
                    type.__setattr__(cls, name, tagged)
        return found

    def has_read(self, cls: type, name: str) -> bool:
        """Whether the name was looked up on this class, or on a subclass."""
        return any(found == name and cls in kind.__mro__ for kind, found in self._looked_up)

    def _is_written(self, cls: type, name: str) -> bool:
        return bool(self._class_writes) and any(
            (base, name) in self._class_writes for base in cls.__mro__
        )

    def load(self, thing: Any, name: str) -> None:
        kind = type(thing)
        if kind in PLAIN:
            self._builder.numbers.specialise(thing)
        elif kind is super:
            self._load_super(thing, name)
        elif not kinds.is_plain(thing):
            self._builder.guard_type(thing)
            if not kinds.is_python(_C.type_attribute(kind, "__getattribute__")):
                self.load_natively(thing, name)
            if (
                issubclass(kind, dict)
                and _C.type_attribute(kind, "__getattr__") in kinds.AS_ITEMS["__getattr__"]
            ):
                self._containers.item(thing, name)

    def load_natively(self, thing: Any, name: str) -> None:
        """`object.__getattribute__`, and its like for classes and modules."""
        kind = type(thing)
        descriptor = self.lookup(kind, name)
        if type(descriptor) in _NATIVE_FIELDS:
            self.load_field(thing, name, descriptor)
        elif self._takes_precedence(descriptor):
            return
        elif issubclass(kind, type):
            self._builder.guard_class(thing)
            self._takes_precedence(self.lookup(thing, name))
        elif kind is types.MethodType:
            self.load(thing.__func__, name)
        elif issubclass(kind, Tensor) and self._guard_bare(thing):
            return
        elif (space := self._namespace(thing)) is not MISSING:
            tracked = self._builder.tracked.get(id(thing))
            if tracked is None and (
                issubclass(kind, Tensor | _CONTEXT) or id(thing) in self._builder.created
            ):
                if id(space) not in self._builder.tracked:
                    return
            elif tracked is None:
                self._builder.find(thing)
            found = self._containers.item(
                space, name, f"{tracked.path}.{name}" if tracked else None
            )
            if found is MISSING and descriptor is MISSING and issubclass(kind, types.ModuleType):
                self._containers.item(space, "__getattr__")
        elif descriptor is MISSING and _has_own_lookup(kind):
            self._builder.refuse(f"the program reads {name} through a {kind.__name__}")

    def _guard_bare(self, tensor: Tensor) -> bool:
        """Most tensors have no attributes of their own, and then one guard covers every name."""
        tracked = self._builder.tracked.get(id(tensor))
        if tracked is None or self._containers.has_namespace(tracked) or _C.has_attributes(tensor):
            return False
        if self._builder.first_time(("bare", id(tensor))):
            path = f"whether {tracked.path} has attributes"
            self._builder.guard(_C.has_attributes, (tracked.operand,), False, path)
        return True

    def load_partial(self, function: functools.partial[object]) -> None:
        """C code is about to call it, or take it apart."""
        for name in ("func", "args", "keywords"):
            self.load_natively(function, name)
        self._containers.scan(function.keywords)

    def _takes_precedence(self, descriptor: object) -> bool:
        """Whether it is a data descriptor. Whatever Python it runs is watched."""
        kind = type(descriptor)
        if kind in PLAIN or kind is types.FunctionType:
            return False
        self._builder.guard_type(descriptor)
        return (
            _C.type_attribute(kind, "__set__") is not MISSING
            and _C.type_attribute(kind, "__get__") is not MISSING
        )

    def _namespace(self, thing: object) -> Any:
        if not isinstance(thing, threading.local):
            return self._containers.namespace(thing)
        space = threading.local.__getattribute__(thing, "__dict__")  # each thread has its own
        if (tracked := self._builder.tracked.get(id(thing))) and id(
            space
        ) not in self._builder.tracked:
            self._builder.load(
                threading.local.__getattribute__,
                (tracked.operand, "__dict__"),
                space,
                tracked.path,
                False,
            )
        return space

    def load_field(self, thing: object, name: str, descriptor: object) -> None:
        """An attribute that C code serves: a slot, or a getter."""
        builder = self._builder
        if name == "__dict__" and isinstance(thing, _CONTEXT):
            builder.refuse(
                "an autograd.Function uses the __dict__ of its ctx", "Set attributes one by one."
            )
        if _leads_into_autograd(thing, name):
            builder.refuse(f"the program reads {name} of an autograd node")
        if name == "__class__" or isinstance(thing, _CONTEXT):
            return
        if name == "__dict__":
            if isinstance(thing, type):
                builder.track_by_identity(
                    self._containers.behind(vars(thing)), f"vars({thing.__name__})"
                )
            else:
                self._namespace(thing)
                if not isinstance(thing, Tensor):
                    builder.find(thing)
        elif isinstance(thing, Tensor):
            if name in _GRAD:
                self.gradient(thing)
        elif isinstance(thing, np.ndarray):
            if not self._containers.arrays.is_followed(thing):
                self._containers.arrays.read(thing)
        elif isinstance(thing, type):
            builder.guard_class(thing)
            if name not in ("__mro__", "__name__", "__qualname__", "__flags__"):
                self._guard_field(thing, name, descriptor)
        else:
            self._guard_field(thing, name, descriptor)

    def _guard_field(self, thing: Any, name: str, descriptor: Any) -> None:
        builder = self._builder
        tracked = builder.find(thing)
        if tracked is None or name in tracked.known or name in kinds.parts(type(thing)):
            return
        tracked.known.add(name)
        found, path = field_of(descriptor, thing), f"{tracked.path}.{name}"
        function = field_of if found is MISSING else type(descriptor).__get__
        is_slot = (
            kinds.is_mutable_type(descriptor.__objclass__)
            and type(descriptor) is types.MemberDescriptorType
        )
        tagged = (
            builder.load_number(function, (descriptor, tracked.operand), found, path)
            if is_slot
            else None
        )
        if tagged is None:
            builder.load(
                function, (descriptor, tracked.operand), found, path, tracked.parts_by_identity
            )
        else:
            descriptor.__set__(thing, tagged)
        if is_slot:
            builder.updates.read(
                thing, name, field_of, (descriptor, thing), path, tracked.is_by_identity
            )

    def gradient(self, tensor: Tensor) -> None:
        tracked = self._builder.tracked.get(id(tensor))
        if tracked and "grad" not in tracked.known:
            tracked.known.add("grad")
            with torch._C.DisableTorchFunction():
                if tensor.is_leaf or tensor.retains_grad:
                    self._builder.load(
                        getattr,
                        (tracked.operand, "grad"),
                        tensor.grad,
                        f"{tracked.path}.grad",
                        False,
                    )
                else:
                    self._builder.refuse(
                        f"the program reads the gradient of {tracked.path}, which is not a leaf"
                    )

    def _load_super(self, proxy: Any, name: str) -> None:
        cls, start = proxy.__self_class__, proxy.__thisclass__
        if cls is not None and self._builder.first_time((cls, start, name)):
            self._builder.guard_class(cls)
            found = attribute_after(cls, start, name)
            self._builder.load(
                attribute_after,
                (cls, start, name),
                found,
                f"super({start.__name__}).{name}",
                True,
                cls,
            )
            self._takes_precedence(found)
        if cls is not None and type(found := attribute_after(cls, start, name)) in _NATIVE_FIELDS:
            self.load_field(proxy.__self__, name, found)

    def store(self, thing: Any, name: str, item: Any) -> None:
        """`item` is MISSING for a deletion."""
        kind = self._builder.guard_type(thing)
        method = _C.type_attribute(kind, "__delattr__" if item is MISSING else "__setattr__")
        if method is dict.__setitem__:
            self._containers.store(thing, name, item)
        elif method is dict.__delitem__:
            self._containers.delete(thing, name)
        elif not kinds.is_python(method):
            self.store_natively(thing, name, item)

    def store_natively(self, thing: object, name: str, item: object) -> None:
        builder = self._builder
        descriptor = self.lookup(type(thing), name)
        if isinstance(thing, _CONTEXT):
            self._store_context(name, item)
            if type(item) in (list, dict) or callable(item):  # the audit has to see what holds it
                builder.created[id(thing)] = thing
        elif type(descriptor) in _NATIVE_FIELDS:
            self._store_field(thing, name, descriptor, item)
        elif self._takes_precedence(descriptor):
            return
        elif isinstance(thing, type):
            builder.guard_class(thing)
            self._class_writes.add((thing, name))
            builder.updates.rewrites_shared |= self.has_read(thing, name)
            builder.effect(
                *(
                    (type.__delattr__, thing, name)
                    if item is MISSING
                    else (type.__setattr__, thing, name, item)
                )
            )
        elif (space := self._namespace(thing)) is not MISSING:
            if not isinstance(thing, Tensor):
                builder.find(thing)
            if id(space) not in builder.tracked:
                return
            if item is MISSING:
                self._containers.delete(space, name)
            else:
                self._containers.store(space, name, item)

    def _store_context(self, name: str, item: object) -> None:
        functions = [
            opened.node for opened in self._builder.recorder.open if opened.node.kind == "function"
        ]
        if functions:
            self.contexts.setdefault(functions[-1], {})[name] = item
        elif self._builder.recorder.scopes.phase != "backward":  # there, ctx dies with the call
            self._builder.refuse("the program changes an autograd.Function's ctx after its forward")

    def _store_field(self, thing: Any, name: str, descriptor: Any, item: Any) -> None:
        builder = self._builder
        if isinstance(thing, Tensor):  # the recorder hears of all but the gradient
            if name in _GRAD:
                self.set_gradient(thing, None if item is MISSING else item)
            elif name.startswith("_"):
                builder.refuse(f"the program sets {name} of a tensor, as registering a hook does")
            return
        tracked = builder.find(thing)
        if tracked is None:
            return
        if type(descriptor) is not types.MemberDescriptorType or item is MISSING:
            builder.refuse(f"the program changes {tracked.path}.{name}")
        tracked.known.add(name)
        lifetimes.refuse_to_drop(builder, field_of(descriptor, thing))
        tracked.before = tracked.before or []
        builder.updates.wrote(thing, name)
        builder.effect(descriptor.__set__, thing, item)

    def set_gradient(self, tensor: Tensor, gradient: Tensor | None) -> None:
        if tracked := self._builder.tracked.get(id(tensor)):
            tracked.known.add("grad")
            if gradient is None and self._discards_gradient(tensor):
                self._builder.effect(gradients.discard_gradient, tensor)
            else:
                self._builder.effect(setattr, tensor, "grad", gradient)
        elif gradient is not None:
            self._builder.refuse("the program sets the gradient of a tensor that it made")

    def _discards_gradient(self, tensor: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            if not self._builder.strict or not tensor.is_leaf:
                return False
            is_tracked = id(tensor.grad) in self._builder.tracked
        return gradients.discard_now(tensor, holders=int(is_tracked))


def _leads_into_autograd(thing: object, name: str) -> bool:
    if name in ("next_functions", "variable") or name.startswith(("_saved_", "_raw_saved_")):
        return isinstance(thing, torch.autograd.graph.Node)
    return False


def _has_own_lookup(kind: type) -> bool:
    """Whether a C type may find attributes elsewhere than on itself, as a proxy does."""
    base = kinds.native_base(kind)
    is_standard = base.__module__ in (
        "builtins",
        "collections",
        "numpy",
        "torch",
        "types",
    ) or issubclass(base, tuple)
    return not is_standard and "__getattribute__" in vars(base)
