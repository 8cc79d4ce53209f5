"""Rows for making text of tensors and followed numbers, and for print, warnings and logging."""

from __future__ import annotations

import _io
import functools
import io
import logging
import re
import string
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from graphtap.frames import watch
from graphtap.graph import Varies
from graphtap.graph.trees import all_leaves, leaves, map_tree
from graphtap.monitor import kinds
from graphtap.monitor.backward import with_history
from graphtap.monitor.known.table import Call, row, without_effects
from graphtap.monitor.known.values import pure
from graphtap.monitor.numbers import Pending
from graphtap.monitor.warned import Message, give

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor


@watch.mutes
def unobserved(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return function(*args, **kwargs)


def is_varying(monitor: Monitor, tree: Any) -> bool:
    """Whether text made of `tree` has to be made again at replay, and can be."""
    found = all_leaves(tree)
    is_known = all(kinds.is_plain(leaf) or isinstance(leaf, (Tensor, type, np.ndarray)) for leaf in found)
    return is_known and any(isinstance(leaf, Tensor) or id(leaf) in monitor.numbers.followed for leaf in found)


def text_of(monitor: Monitor, function: Callable[..., str], *args: Any) -> str:
    """`function(*args)` as followed text. It is made now, since a tensor may be written later."""
    monitor.tensors.arguments(args, {})
    monitor.containers.use(leaves(args, torch.Size))  # in a graph these would be plain tuples
    options = monitor.world.old.get(id(vars(torch._tensor_str.PRINT_OPTS)))
    if options and options.before is not None and leaves(args, Tensor):
        monitor.world.refuse("the program sets torch's print options, and then shows a tensor", "Set them outside.")
    text: str = unobserved(function, *args)
    with torch._C.DisableTorchFunction():
        steps = [None if id(tensor) in monitor.world.old else tensor.grad_fn for tensor in leaves(args, Tensor)]
        histories = [step and type(step).__name__ for step in steps]
        target = functools.partial(_with_histories, function, histories) if "grad_fn=" in text else function
        value = monitor.world.recorder.compute(target, args, text, Varies.WITH_DATA)
    value.node.marks |= {"opaque"}
    return monitor.numbers.result(value) or text


def _with_histories(function: Callable[..., str], histories: list[Any], *args: Any) -> str:
    """A tensor's text names its grad_fn, which at replay may be another or none."""
    names = iter(histories)

    def dressed(leaf: Any) -> Any:
        return with_history(leaf, name) if isinstance(leaf, Tensor) and (name := next(names)) else leaf

    return function(*map_tree(dressed, args))


def _text(monitor: Monitor, thing: Any) -> Any:
    if type(thing) is str:
        return thing
    if is_varying(monitor, thing):
        return text_of(monitor, str, thing)
    monitor.containers.use(thing)
    map_tree(functools.partial(_as_now, monitor), thing)
    return str(thing)


@row(str, repr, format)
@without_effects
def _makes_text(monitor: Monitor, call: Call) -> None:
    if not call.is_direct or not is_varying(monitor, call.values):
        monitor.containers.addresses.in_text(call.values)
        pure(monitor, call)
    else:
        text = text_of(monitor, functools.partial(_with_keywords, call.function), call.args, call.kwargs)
        monitor.replace(call, lambda: text)


def _with_keywords(function: Callable[..., str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return function(*args, **kwargs)


@row(of=str, named="format format_map")
def _format(monitor: Monitor, call: Call) -> None:
    if any("." in (field or "") for _, field, _, _ in string.Formatter().parse(call.args[0])):
        monitor.world.refuse("the program reads attributes from inside a format string", "Use an f-string.")
    (_makes_text if call.function is str.format else pure)(monitor, call)


@row(print)
def _print(monitor: Monitor, call: Call) -> None:
    texts = [_text(monitor, argument) for argument in call.args]
    if not monitor.world.hold_fast(call.kwargs.get("file")):
        monitor.world.refuse("the program prints to a file that it opened")
    if call.kwargs.get("file") is None:
        monitor.tensors.callouts.standard_stream("stdout")
    else:
        monitor.tensors.callouts.stream(call.kwargs["file"])
    monitor.world.effect(print, *texts, **call.kwargs)
    monitor.replace(call, print, *texts, **call.kwargs)


@row(of=(io.TextIOWrapper, io.StringIO, _io._IOBase), named="write flush")
def _write(monitor: Monitor, call: Call) -> None:
    stream, *texts = call.args
    if (stream is not sys.stdout and stream is not sys.stderr) or not monitor.world.hold_fast(stream):
        monitor.world.refuse("the program writes to a file")
    pure(monitor, call._replace(args=tuple(texts)))
    monitor.world.effect(call.function, *call.args)
    monitor.must_not_raise = call.function.__name__


@row(warnings.warn)
def _warn(monitor: Monitor, call: Call) -> None:
    named = dict(zip(("message", "category", "stacklevel"), call.args)) | call.kwargs
    message, category = named["message"], named.get("category") or UserWarning
    if named.get("skip_file_prefixes"):
        monitor.world.refuse("the program warns with skip_file_prefixes")
    if type(message) is not str:
        monitor.world.refuse("the program warns with an object", "Pass the text and the category.")
    frame = watch.running_frame()
    for _ in range(named.get("stacklevel", 1) - 1):
        frame = watch.caller_of(frame) or frame
    space = frame.f_globals
    monitor.world.pin(space, "globals()")
    warning = Message(message, category, frame.f_code.co_filename, frame.f_lineno, space)
    monitor.tensors.warned.guard_filters()
    monitor.tensors.callouts.warning()
    monitor.world.effect(_give, *warning)
    monitor.replace(call, monitor.tensors.warned.give_now, warning)
    monitor.must_not_raise = "warnings.warn"


def _give(*parts: Any) -> None:
    give(Message(*parts))


_LEVELS = {
    getattr(logging.Logger, name.lower()): getattr(logging, name)
    for name in "DEBUG INFO WARNING ERROR CRITICAL".split()
}


@row(*_LEVELS, logging.Logger.log)
def _log(monitor: Monitor, call: Call) -> None:
    logger, *args = call.args
    level = _LEVELS.get(call.function) or args.pop(0)
    if not _is_enabled(monitor, Call(None, (logger, level), {})):
        monitor.replace(call, lambda: None)
        return
    if call.kwargs:
        monitor.world.refuse(f"the program logs with {next(iter(call.kwargs))}=")
    frame = watch.running_frame()
    while frame.f_globals is vars(logging) and frame.f_back:
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    monitor.tensors.arguments(tuple(arg for arg in args if isinstance(arg, list | tuple | dict)), {})
    if re.search("%[sr]", str(args[0])) and any(unobserved(getattr, t, "requires_grad") for t in leaves(args, Tensor)):
        monitor.world.refuse("the program logs a tensor's grad_fn", "Log its item(), or detach it.")
    monitor.tensors.callouts.logger(logger)
    monitor.world.effect(_emit, logger, level, place, *map_tree(functools.partial(_as_now, monitor), args))
    monitor.replace(call, unobserved, _emit, logger, level, place, *args)


def _as_now(monitor: Monitor, leaf: Any) -> Any:
    """Handlers format their arguments when the effects run, and by then a tensor may have been written."""
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if type(leaf) is np.ndarray and not (id(leaf) in monitor.world.old or monitor.containers.is_followed(leaf)):
        return leaf.copy()
    if not (kinds.is_plain(leaf) or isinstance(leaf, (np.ndarray, *kinds.GLOBAL))):
        monitor.world.refuse(f"the program writes out a {type(leaf).__name__}", "Pass str() of it.")
    return leaf


def _is_enabled(monitor: Monitor, call: Call) -> bool:
    logger, level = call.args
    monitor.numbers.pin(level)
    monitor.world.hold_fast(logger)
    enabled = bool(logger.isEnabledFor(level))
    if monitor.world.first_time((logger, level)):
        monitor.world.guard(logger.isEnabledFor, (level,), enabled, f"logger {logger.name!r} is enabled for {level}")
    return enabled


@row(logging.Logger.isEnabledFor)
def _asks_level(monitor: Monitor, call: Call) -> None:
    enabled = _is_enabled(monitor, call)
    monitor.replace(call, lambda: enabled)


@row(logging.getLogger)
def _finds_logger(monitor: Monitor, call: Call) -> Pending:
    pure(monitor, call)
    monitor.replace(call, logging.getLogger, *call.args, **call.kwargs)
    return lambda logger: monitor.world.pin(logger, f"getLogger({logger.name!r})")


def _emit(logger: logging.Logger, level: int, place: tuple[str, int, str], message: Any, *args: Any) -> None:
    logger.handle(logger.makeRecord(logger.name, level, place[0], place[1], message, args, None, place[2]))
