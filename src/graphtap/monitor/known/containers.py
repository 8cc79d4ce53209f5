"""Rows for the methods of dicts, lists, deques and sets."""

from __future__ import annotations

import collections
import operator
import types
from typing import TYPE_CHECKING

from graphtap._C import MISSING
from graphtap.monitor.containers import base_of
from graphtap.monitor.known.table import DICTS, SEQUENCES, Call, row, without_effects
from graphtap.monitor.known.values import calls_back, goes_through, makes_dict
from graphtap.monitor.numbers import Pending

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor


@row(operator.getitem)
@without_effects
def _get_item(monitor: Monitor, call: Call) -> Pending:
    return monitor.on_load_item(0, *call.args)


@row(of=(*DICTS, *SEQUENCES), named="__getitem__")
@without_effects
def _get_item_natively(monitor: Monitor, call: Call) -> Pending:
    return monitor.load_item_natively(*call.args)


@row(of=DICTS, named="get")
@without_effects
def _get(monitor: Monitor, call: Call) -> None:
    monitor.containers.use_key(call.args[1])
    monitor.containers.item(*call.args[:2])


@row(of=(*DICTS, set), named="__contains__")
@without_effects
def _contains(monitor: Monitor, call: Call) -> None:
    monitor.containers.use_key(call.args[1])
    monitor.containers.member(*call.args)


@row(of=types.MappingProxyType)
def _through_proxy(monitor: Monitor, call: Call) -> Pending:
    mapping = monitor.containers.behind(call.args[0])
    return monitor.call(Call(getattr(type(mapping), call.function.__name__), (mapping, *call.args[1:]), call.kwargs))


@row(of=(*DICTS, *SEQUENCES), named="__setitem__ __delitem__")
def _set_item_natively(monitor: Monitor, call: Call) -> Pending:
    return monitor.store_item_natively(*(*call.args, MISSING)[:3])


@row(of=DICTS, named="pop")
def _pop(monitor: Monitor, call: Call) -> None:
    _get(monitor, call)
    monitor.containers.delete(*call.args[:2])


@row(of=DICTS, named="setdefault")
def _set_default(monitor: Monitor, call: Call) -> None:
    _get(monitor, call)
    if not dict.__contains__(*call.args[:2]):
        monitor.containers.store(call.args[0], call.args[1], (*call.args, None)[2])


@row(of=DICTS, named="update __init__")
def _update(monitor: Monitor, call: Call) -> Pending:
    mapping, *sources = call.args
    if all(type(source) is dict for source in sources):
        for source in (*sources, call.kwargs):
            if source is not call.kwargs:
                monitor.containers.scan(source)
            for key, item in source.items():
                monitor.containers.store(mapping, key, item)
        return None
    makes_dict(monitor, Call(base_of(mapping), tuple(sources), {}))
    rewritten = monitor.containers.rewrite(mapping)
    return lambda result: monitor.uses_keys(mapping) or (rewritten and rewritten(result))


@row(of=SEQUENCES, named="append appendleft")
@row(of=(*SEQUENCES, set), named="clear")
def _append(monitor: Monitor, call: Call) -> None:
    monitor.containers.append(call.function, *call.args)


@row(of=set, named="add discard")
def _add(monitor: Monitor, call: Call) -> None:
    monitor.containers.use_key(call.args[1])
    _append(monitor, call)


@row(of=SEQUENCES, named="extend extendleft")
def _extend(monitor: Monitor, call: Call) -> Pending:
    sequence, items = call.args
    monitor.containers.scan(items)
    if type(items) not in (list, tuple):
        return monitor.containers.rewrite(sequence)
    return monitor.containers.append(call.function, sequence, list(items))


@row(of=SEQUENCES, named="__init__ pop popleft insert reverse rotate")
@row(of=DICTS, named="popitem clear move_to_end")
def _rearrange(monitor: Monitor, call: Call) -> Pending:
    goes_through(monitor, call._replace(args=call.args[:2] if call.function.__name__ == "insert" else call.args))
    return monitor.containers.rewrite(call.args[0])


@row(collections._count_elements)  # type: ignore[attr-defined]
@row(of=SEQUENCES, named="remove sort")
@row(of=set, named="__init__ update remove pop difference_update intersection_update")
def _rearrange_by_value(monitor: Monitor, call: Call) -> Pending:
    calls_back(monitor, call)
    return monitor.containers.rewrite(call.args[0])
