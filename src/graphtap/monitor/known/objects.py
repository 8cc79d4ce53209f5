"""Rows for builtins that ask about types, and read or write attributes."""

from __future__ import annotations

import abc
import collections
import functools
import operator
import types
import weakref

import torch
from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.frames import watch
from graphtap.graph.trees import all_leaves
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import DICTS, row, without_effects
from graphtap.monitor.state import lifetimes
from graphtap.monitor.state.numbers import Pending


@row(type, callable)
@without_effects
def _type_of(context: Context, call: Call) -> None:
    if len(call.args) != 1:
        context.builder.refuse("the program makes a class on each call", "Define it outside.")
    context.builder.guard_class(context.builder.guard_type(call.args[0]))


@row(isinstance, issubclass)
@row(of=type, named="__instancecheck__ __subclasscheck__")
@without_effects
def _is_instance(context: Context, call: Call) -> None:
    builder = context.builder
    thing, classes = call.args if call.function in (isinstance, issubclass) else call.args[::-1]
    cls = builder.guard_type(thing)
    if call.function is issubclass and isinstance(thing, type):
        builder.guard_class(cls := thing)
    for wanted in (
        classes if type(classes) is tuple else getattr(classes, "__args__", None) or (classes,)
    ):
        # A class such as LongTensor asks for the tensor's dtype.
        if isinstance(thing, Tensor) and wanted in torch._tensor_classes:
            context.tensors.reads_type(thing)
        elif type(wanted) is not type and isinstance(wanted, type):
            builder.guard_class(type(wanted))
            if (
                call.function is isinstance
                and getattr(wanted, "_is_protocol", False)
                and id(thing) in builder.tracked
            ):
                # A protocol asks the object itself for its attributes.
                args = builder.operand(thing), wanted
                builder.guard(
                    isinstance,
                    args,
                    isinstance(thing, wanted),
                    f"isinstance(..., {wanted.__name__})",
                )
            # register() may change the answer.
            if type(wanted) is abc.ABCMeta and builder.first_time((cls, wanted)):
                builder.guard(
                    issubclass,
                    (cls, wanted),
                    issubclass(cls, wanted),
                    f"issubclass({cls.__name__}, {wanted.__name__})",
                )


@row(getattr, hasattr)
def _get_attribute(context: Context, call: Call) -> None:
    context.numbers.specialise(call.args[1])
    context.attributes.load(*call.args[:2])


@row(of=(object, type, types.ModuleType, tuple, *DICTS), named="__getattribute__")
def _get_attribute_natively(context: Context, call: Call) -> None:
    context.attributes.load_natively(*call.args)


@row(setattr, delattr)
def _set_attribute(context: Context, call: Call) -> None:
    context.numbers.specialise(call.args[1])
    context.attributes.store(*(*call.args, MISSING)[:3])


@row(of=(object, type, types.ModuleType, *DICTS), named="__setattr__ __delattr__")
def _set_attribute_natively(context: Context, call: Call) -> None:
    context.attributes.store_natively(*(*call.args, MISSING)[:3])


@row(vars)
def _vars(context: Context, call: Call) -> None:
    if not call.args:
        context.builder.refuse("the program reads its own variables with vars()")
    context.attributes.load(call.args[0], "__dict__")


@row(globals, locals, eval)
def _own_variables(context: Context, call: Call) -> None:
    """The globals are tracked already, and locals() shows what the frame holds, its cells too."""
    pure(context, call)
    if call.function is eval and len(call.values) > 1:
        context.builder.refuse("the program calls eval() with namespaces of its own")
    if call.function is not globals:
        for name in watch.running_frame().f_code.co_freevars:
            for tracked in [
                tracked for tracked in context.builder.tracked.values() if tracked.path == name
            ]:
                if type(tracked.thing) is types.CellType:
                    context.containers.cell(tracked.thing)


@row(of=operator.attrgetter, named="__call__")
def _attribute_getter(context: Context, call: Call) -> None:
    context.builder.guard_identity(call.args[0])
    for name in call.args[0].__reduce__()[1]:
        if "." in name:
            context.builder.refuse("the program reads a dotted path with attrgetter")
        context.attributes.load(call.args[1], name)


@row(of=(object, BaseException), named="__new__")
def _new(context: Context, call: Call) -> Pending:
    lifetimes.refuse_finaliser(context.builder, call.args[0])
    return context.note_created


@row(of=functools.partial, named="__setstate__")
def _fills_partial(context: Context, call: Call) -> None:
    if tracked := context.builder.find(call.args[0]):
        context.builder.refuse(f"the program changes {tracked.path}")


@row(weakref.ref)
@row(of=weakref.ref, named="__new__")
def _weak_reference(context: Context, call: Call) -> Pending:
    referent, callback = (*call.args[call.function is not weakref.ref :], None, None)[:2]
    if callback is not None and id(referent) not in context.builder.tracked:
        context.builder.refuse(
            f"the program asks to hear when a {type(referent).__name__} that it made is freed"
        )
    return context.note_created


@row(
    of=(object, collections.OrderedDict, collections.defaultdict, set, functools.partial),
    named="__reduce_ex__ __reduce__ __getstate__",
)
def _reduce(context: Context, call: Call) -> None:
    """How `copy` takes an object apart."""
    thing = call.args[0]
    context.containers.scan(thing)
    for name in ("__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__dict__"):
        context.attributes.load_natively(thing, name)
    if isinstance(thing, functools.partial):
        context.attributes.load_partial(thing)
    for cls in type(thing).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType:
                context.attributes.load_natively(thing, name)
    if (space := _C.instance_dict(thing)) is not MISSING:
        context.containers.scan(space)


@row(id)
def _address(context: Context, call: Call) -> Pending:
    if not context.builder.strict or _is_hashing():
        return None
    number = context.containers.addresses.of(call.args[0])
    return lambda _: number


@row(hash)
@without_effects
def _hash(context: Context, call: Call) -> None:
    """An object with no hash of its own has one that is made from its address."""
    pure(context, call)
    for leaf in () if _is_hashing() else all_leaves(call.args):
        is_by_address = (
            isinstance(leaf, Tensor) or _C.type_attribute(type(leaf), "__hash__") is object.__hash__
        )
        if is_by_address and not context.builder.guard_identity(leaf):
            context.builder.refuse(
                "the program uses the hash() of an object that each call makes anew"
            )


def _is_hashing() -> bool:
    """The result then only finds a place in a dict or a set."""
    return watch.running_frame().f_code.co_name == "__hash__"


@row(of=weakref.ref, named="__call__")
def _dereference(context: Context, call: Call) -> None:
    if tracked := context.builder.find(call.args[0]):
        context.builder.load(
            operator.call,
            (tracked.operand,),
            tracked.thing(),
            f"{tracked.path}()",
            tracked.parts_by_identity,
        )
    lifetimes.refuse_if_only_we_hold(context.builder, call.args[0])
