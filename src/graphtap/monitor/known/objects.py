"""Rows for builtins that ask about types, and read or write attributes."""

from __future__ import annotations

import abc
import collections
import operator
import types
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.graph.trees import all_leaves
from graphtap.monitor import lifetimes
from graphtap.monitor.known.table import DICTS, Call, row, without_effects
from graphtap.monitor.known.values import pure
from graphtap.monitor.numbers import Pending

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor


@row(type, callable)
@without_effects
def _type_of(monitor: Monitor, call: Call) -> None:
    if len(call.args) != 1:
        monitor.world.refuse("the program makes a class on each call", "Define it outside.")
    monitor.world.know_class(monitor.world.know_type(call.args[0]))


@row(isinstance, issubclass)
@row(of=type, named="__instancecheck__ __subclasscheck__")
@without_effects
def _is_instance(monitor: Monitor, call: Call) -> None:
    world = monitor.world
    thing, classes = call.args if call.function in (isinstance, issubclass) else call.args[::-1]
    cls = world.know_type(thing)
    if call.function is issubclass and isinstance(thing, type):
        world.know_class(cls := thing)
    for wanted in classes if type(classes) is tuple else getattr(classes, "__args__", None) or (classes,):
        if isinstance(thing, Tensor) and wanted in torch._tensor_classes:  # such as LongTensor, which asks its dtype
            monitor.tensors.reads_type(thing)
        elif type(wanted) is not type and isinstance(wanted, type):
            world.know_class(type(wanted))
            if call.function is isinstance and getattr(wanted, "_is_protocol", False) and id(thing) in world.old:
                args = world.operand(thing), wanted  # a protocol asks the object itself for its attributes
                world.guard(isinstance, args, isinstance(thing, wanted), f"isinstance(..., {wanted.__name__})")
            if type(wanted) is abc.ABCMeta and world.first_time((cls, wanted)):  # register() may change the answer
                world.guard(
                    issubclass, (cls, wanted), issubclass(cls, wanted), f"issubclass({cls.__name__}, {wanted.__name__})"
                )


@row(getattr, hasattr)
def _get_attribute(monitor: Monitor, call: Call) -> None:
    monitor.numbers.pin(call.args[1])
    monitor.attributes.load(*call.args[:2])


@row(of=(object, type, types.ModuleType, tuple, *DICTS), named="__getattribute__")
def _get_attribute_natively(monitor: Monitor, call: Call) -> None:
    monitor.attributes.load_natively(*call.args)


@row(setattr, delattr)
def _set_attribute(monitor: Monitor, call: Call) -> None:
    monitor.numbers.pin(call.args[1])
    monitor.attributes.store(*(*call.args, MISSING)[:3])


@row(of=(object, type, types.ModuleType, *DICTS), named="__setattr__ __delattr__")
def _set_attribute_natively(monitor: Monitor, call: Call) -> None:
    monitor.attributes.store_natively(*(*call.args, MISSING)[:3])


@row(vars)
def _vars(monitor: Monitor, call: Call) -> None:
    if not call.args:
        monitor.world.refuse("the program reads its own variables with vars()")
    monitor.attributes.load(call.args[0], "__dict__")


@row(globals, locals, eval)
def _own_variables(monitor: Monitor, call: Call) -> None:
    """The globals are pinned already, and locals() shows what the frame holds, its cells too."""
    pure(monitor, call)
    if call.function is eval and len(call.values) > 1:
        monitor.world.refuse("the program calls eval() with namespaces of its own")
    if call.function is not globals:
        for name in watch.running_frame().f_code.co_freevars:
            for old in [old for old in monitor.world.old.values() if old.path == name]:
                if type(old.thing) is types.CellType:
                    monitor.containers.cell(old.thing)


@row(of=operator.attrgetter, named="__call__")
def _attribute_getter(monitor: Monitor, call: Call) -> None:
    monitor.world.hold_fast(call.args[0])
    for name in call.args[0].__reduce__()[1]:
        if "." in name:
            monitor.world.refuse("the program reads a dotted path with attrgetter")
        monitor.attributes.load(call.args[1], name)


@row(of=(object, BaseException), named="__new__")
def _new(monitor: Monitor, call: Call) -> Pending:
    lifetimes.refuse_finaliser(monitor.world, call.args[0])
    return monitor.born


@row(weakref.ref)
@row(of=weakref.ref, named="__new__")
def _weak_reference(monitor: Monitor, call: Call) -> Pending:
    referent, callback = (*call.args[call.function is not weakref.ref :], None, None)[:2]
    if callback is not None and id(referent) not in monitor.world.old:
        monitor.world.refuse(f"the program asks to hear when a {type(referent).__name__} that it made is freed")
    return monitor.born


@row(of=(object, collections.OrderedDict, collections.defaultdict, set), named="__reduce_ex__ __reduce__ __getstate__")
def _reduce(monitor: Monitor, call: Call) -> None:
    """How `copy` takes an object apart."""
    thing = call.args[0]
    monitor.containers.scan(thing)
    for name in ("__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__dict__"):
        monitor.attributes.load_natively(thing, name)
    for cls in type(thing).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType:
                monitor.attributes.load_natively(thing, name)
    if (space := _C.instance_dict(thing)) is not MISSING:
        monitor.containers.scan(space)


@row(id)
def _address(monitor: Monitor, call: Call) -> Pending:
    if not monitor.world.strict or _is_hashing():
        return None
    number = monitor.containers.addresses.of(call.args[0])
    return lambda _: number


@row(hash)
@without_effects
def _hash(monitor: Monitor, call: Call) -> None:
    """An object with no hash of its own has one that is made from its address."""
    pure(monitor, call)
    for leaf in () if _is_hashing() else all_leaves(call.args):
        is_by_address = isinstance(leaf, Tensor) or _C.type_attribute(type(leaf), "__hash__") is object.__hash__
        if is_by_address and not monitor.world.hold_fast(leaf):
            monitor.world.refuse("the program uses the hash() of an object that each call makes anew")


def _is_hashing() -> bool:
    """The result then only finds a place in a dict or a set."""
    return watch.running_frame().f_code.co_name == "__hash__"


@row(of=weakref.ref, named="__call__")
def _dereference(monitor: Monitor, call: Call) -> None:
    if old := monitor.world.find(call.args[0]):
        monitor.world.load(operator.call, (old.operand,), old.thing(), f"{old.path}()", old.pins)
    lifetimes.refuse_if_only_we_hold(monitor.world, call.args[0])
