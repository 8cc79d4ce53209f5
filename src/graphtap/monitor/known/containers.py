"""Rows for the methods of dicts, lists, deques and sets."""

from __future__ import annotations

import collections
import operator
import types

from graphtap._C import MISSING
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known import items
from graphtap.monitor.known.table import DESCRIPTORS, DICTS, SEQUENCES, row, row_of, without_effects
from graphtap.monitor.known.values import calls_back, goes_through, makes_dict
from graphtap.monitor.state import kinds
from graphtap.monitor.state.containers import base_of
from graphtap.monitor.state.numbers import Pending


@row(operator.getitem)
@without_effects
def _get_item(context: Context, call: Call) -> Pending:
    return items.load_item(context, *call.args)


@row(of=(*DICTS, *SEQUENCES), named="__getitem__")
@without_effects
def _get_item_natively(context: Context, call: Call) -> Pending:
    return items.load_item_natively(context, *call.args)


@row(of=DICTS, named="get")
@without_effects
def _get(context: Context, call: Call) -> None:
    context.containers.use_key(call.args[1])
    context.containers.item(*call.args[:2])


@row(of=(*DICTS, set), named="__contains__")
@without_effects
def _contains(context: Context, call: Call) -> None:
    context.containers.use_key(call.args[1])
    context.containers.member(*call.args)


@row(of=types.MappingProxyType)
def _through_proxy(context: Context, call: Call) -> Pending:
    mapping = context.containers.behind(call.args[0])
    method = getattr(type(mapping), call.function.__name__)
    if kinds.is_python(method):
        return None
    if type(method) in DESCRIPTORS and (found := row_of(method)):
        return found(context, Call(method, (mapping, *call.args[1:]), call.kwargs))
    return context.builder.refuse(
        f"the program reads a {type(mapping).__name__} through a mappingproxy"
    )


@row(of=(*DICTS, *SEQUENCES), named="__setitem__ __delitem__")
def _set_item_natively(context: Context, call: Call) -> Pending:
    return items.store_item_natively(context, *(*call.args, MISSING)[:3])


@row(of=DICTS, named="pop")
def _pop(context: Context, call: Call) -> None:
    _get(context, call)
    context.containers.delete(*call.args[:2])


@row(of=DICTS, named="setdefault")
def _set_default(context: Context, call: Call) -> None:
    _get(context, call)
    if not dict.__contains__(*call.args[:2]):
        context.containers.store(call.args[0], call.args[1], (*call.args, None)[2])


@row(of=DICTS, named="update __init__")
def _update(context: Context, call: Call) -> Pending:
    mapping, *sources = call.args
    if all(type(source) is dict for source in sources):
        for source in (*sources, call.kwargs):
            if source is not call.kwargs:
                context.containers.scan(source)
            for key, item in source.items():
                context.containers.store(mapping, key, item)
        return None
    makes_dict(context, Call(base_of(mapping), tuple(sources), {}))
    rewritten = context.containers.rewrite(mapping)
    return lambda result: context.uses_keys(mapping) or (rewritten and rewritten(result))


@row(of=SEQUENCES, named="append appendleft")
@row(of=(*SEQUENCES, set), named="clear")
def _append(context: Context, call: Call) -> None:
    context.containers.append(call.function, *call.args)


@row(of=set, named="add discard")
def _add(context: Context, call: Call) -> None:
    context.containers.use_key(call.args[1])
    _append(context, call)


@row(of=SEQUENCES, named="extend extendleft")
def _extend(context: Context, call: Call) -> Pending:
    sequence, added = call.args
    context.containers.scan(added)
    if type(added) not in (list, tuple):
        return context.containers.rewrite(sequence)
    return context.containers.append(call.function, sequence, list(added))


@row(of=SEQUENCES, named="__init__ pop popleft insert reverse rotate")
@row(of=DICTS, named="popitem clear move_to_end")
def _rearrange(context: Context, call: Call) -> Pending:
    goes_through(
        context,
        call._replace(args=call.args[:2] if call.function.__name__ == "insert" else call.args),
    )
    return context.containers.rewrite(call.args[0])


@row(collections._count_elements)  # type: ignore[attr-defined]
@row(of=SEQUENCES, named="remove sort")
@row(of=set, named="__init__ update remove pop difference_update intersection_update")
def _rearrange_by_value(context: Context, call: Call) -> Pending:
    calls_back(context, call)
    return context.containers.rewrite(call.args[0])
