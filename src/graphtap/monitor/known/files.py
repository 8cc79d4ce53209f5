"""Rows for writing to a file that was open before the call, and for JSON."""

from __future__ import annotations

import _io
import io
import json
import sys
from typing import Any

from graphtap.monitor.context import Call, Context
from graphtap.monitor.known import output
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import row
from graphtap.monitor.state.numbers import Pending
from graphtap.signals import reraise_interrupt

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.StringIO, io.BytesIO)
_SCALARS = (type(None), bool, int, float, str)
_DEEPEST_DOCUMENT = 16


@row(of=(*_FILES, _io._IOBase), named="write flush")
def _write(context: Context, call: Call) -> Pending:
    builder, (stream, *texts) = context.builder, call.args
    if stream is sys.stdout or stream is sys.stderr:
        if not builder.guard_identity(stream):
            builder.refuse("the program writes to a stream that it made")
    else:
        _guard_open_file(context, stream)
    if not all(type(text) in (str, bytes) for text in texts):
        builder.refuse(f"the program writes a {type(texts[0]).__name__} to a file")
    builder.effect(call.function, *call.args)
    if call.is_direct:  # a codec's Python is no part of the program
        context.replace(call, call.function, *call.args)
    context.must_not_raise = call.function.__name__
    # It returns how much it wrote.
    return context.numbers.compute(len, tuple(texts)) if context.numbers.among(texts) else None


def _guard_open_file(context: Context, file: object) -> None:
    """The write is an effect, so it comes late: nothing may wait for it, or for its error."""
    builder, tracked = context.builder, context.builder.tracked.get(id(file))
    if tracked is None or not _takes_writes(file):
        builder.refuse("the program writes to a file that it opened, or that is not a plain one")
    elif context.tensors.commit_point.is_in_open_block():
        builder.refuse("the program writes to a file inside a try or with block")
    elif builder.first_time(("file", id(file))):
        builder.guard(_takes_writes, (tracked.operand,), True, f"{tracked.path} is open")
        context.tensors.callouts.written_file = tracked.path


def _takes_writes(file: Any) -> bool:
    """Whether it is open, and has no Python between it and its memory or its descriptor."""
    if type(file) is io.TextIOWrapper:
        return _takes_writes(file.buffer)
    if type(file) in (io.BufferedWriter, io.BufferedRandom):
        return type(file.raw) is io.FileIO and not file.closed
    return type(file) in (io.StringIO, io.BytesIO) and not file.closed


@row(json.dumps)
def _dumps(context: Context, call: Call) -> None:
    """Anything but plain data is left to its Python, and so to the C code that it calls."""
    if not (context.builder.strict and call.is_direct and _is_data(context, call.values, 0)):
        return
    try:
        json.dumps(*call.args, **call.kwargs)
    except Exception as error:
        reraise_interrupt(error)
        return
    text = output.text_of(context, output.with_keywords(json.dumps), call.args, call.kwargs)
    context.replace(call, lambda: text)


@row(json.loads)
def _loads(context: Context, call: Call) -> None:
    if call.is_direct and not call.kwargs and [*map(type, call.args)] in ([str], [bytes]):
        pure(context, call)
        context.replace(call, json.loads, *call.args)


def _is_data(context: Context, thing: object, depth: int) -> bool:
    if depth > _DEEPEST_DOCUMENT:
        return False
    if type(thing) is dict:
        has_fixed_keys = all(
            type(key) in _SCALARS and not context.numbers.among(key) for key in thing
        )
        return has_fixed_keys and _is_data(context, [*thing.values()], depth)
    if type(thing) is list or type(thing) is tuple:
        return all(_is_data(context, item, depth + 1) for item in thing)
    return type(thing) in _SCALARS
