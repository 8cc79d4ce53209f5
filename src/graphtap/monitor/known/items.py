"""`container[key]`, to read, write or delete, where C code serves it."""

from __future__ import annotations

import collections
import operator
import types

from torch import Tensor

from graphtap import _C
from graphtap._C import MISSING
from graphtap.monitor.context import Context
from graphtap.monitor.known import arrays
from graphtap.monitor.known.callbacks import allow_callback
from graphtap.monitor.state import kinds
from graphtap.monitor.state.kinds import CONTAINERS
from graphtap.monitor.state.numbers import Pending


def is_native(context: Context, thing: object, method: str) -> bool:
    """Whether C code other than torch's, or numpy's Python, is about to act on `thing`."""
    kind = context.builder.guard_type(thing)
    return not issubclass(kind, Tensor) and not kinds.is_watched(_C.type_attribute(kind, method))


def load_item(context: Context, container: object, key: object) -> Pending:
    return (
        load_item_natively(context, container, key)
        if is_native(context, container, "__getitem__")
        else None
    )


def load_item_natively(context: Context, container: object, key: object) -> Pending:
    if type(container).__module__.startswith("numpy"):
        return arrays.compute(context, operator.getitem, (container, key), keeps_shape=False)
    (context.containers.use_key if isinstance(container, dict) else context.containers.use)(key)
    if isinstance(container, dict):
        if context.containers.item(container, key) is MISSING and isinstance(
            container, collections.defaultdict
        ):
            context.attributes.load(container, "default_factory")
            allow_callback(context, container.default_factory)
            context.containers.writing(container)
            return lambda made: context.containers.store(container, key, made)
    elif isinstance(container, list):
        context.containers.element(container, key)
    elif type(container) is types.MappingProxyType:
        return load_item(context, context.containers.behind(container), key)
    elif isinstance(container, type):
        context.builder.guard_class(container)
        # As in an annotation. That of `collections.abc.Callable` is a class, written in Python.
        maker = getattr(_C.type_attribute(container, "__class_getitem__"), "__func__", None)
        if isinstance(maker, type):
            context.builder.guard_class(maker)
    else:
        context.containers.scan(container)
    return None


def store_item_natively(context: Context, container: object, key: object, item: object) -> Pending:
    if arrays.follows_write(context, operator.setitem, container, key, item):
        return None
    (context.containers.use_key if isinstance(container, dict) else context.containers.use)(key)
    if isinstance(container, dict):
        return (
            context.containers.delete(container, key)
            if item is MISSING
            else context.containers.store(container, key, item)
        )
    if (
        type(container) is list
        and type(key) is int
        and -len(container) <= key < len(container)
        and item is not MISSING
    ):
        context.containers.store_element(container, key, item)
        return None
    if isinstance(container, CONTAINERS):
        if type(key) is slice:
            context.containers.scan(item)
        return context.containers.rewrite(container)
    return context.use(container, item)
