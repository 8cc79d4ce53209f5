"""Rows for making text of tensors and followed numbers, and for print, warnings and logging."""

from __future__ import annotations

import functools
import logging
import re
import string
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtap.frames import watch
from graphtap.graph import Varies
from graphtap.graph.trees import all_leaves, leaves, map_tree
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import row, without_effects
from graphtap.monitor.state import kinds
from graphtap.monitor.state.numbers import Pending
from graphtap.monitor.state.warned import Message, give
from graphtap.monitor.tensors.backward import with_history


@watch.mutes
def unobserved(function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return function(*args, **kwargs)


def is_varying(context: Context, tree: object) -> bool:
    """Whether text made of `tree` has to be made again at replay, and can be."""
    found = all_leaves(tree)
    is_known = all(
        kinds.is_plain(leaf) or isinstance(leaf, (Tensor, type, np.ndarray)) for leaf in found
    )
    return is_known and any(
        isinstance(leaf, Tensor) or id(leaf) in context.numbers.followed for leaf in found
    )


def text_of(context: Context, function: Callable[..., str], *args: object) -> str:
    """`function(*args)` as followed text. It is made now, since a tensor may be written later."""
    context.tensors.arguments(args, {})
    context.containers.use(leaves(args, torch.Size))  # in a graph these would be plain tuples
    options = context.builder.tracked.get(id(vars(torch._tensor_str.PRINT_OPTS)))
    if options and options.before is not None and leaves(args, Tensor):
        context.builder.refuse(
            "the program sets torch's print options, and then shows a tensor", "Set them outside."
        )
    text: str = unobserved(function, *args)
    with torch._C.DisableTorchFunction():
        steps = [
            None if id(tensor) in context.builder.tracked else tensor.grad_fn
            for tensor in leaves(args, Tensor)
        ]
        histories = [type(step).__name__ if step else None for step in steps]
        target = (
            functools.partial(_with_histories, function, histories)
            if "grad_fn=" in text
            else function
        )
        value = context.builder.recorder.compute(target, args, text, Varies.WITH_DATA)
    value.node.marks |= {"opaque"}
    return context.numbers.result(value) or text


def _with_histories(
    function: Callable[..., str], histories: list[str | None], *args: object
) -> str:
    """A tensor's text names its grad_fn, which at replay may be another or none."""
    names = iter(histories)

    def dressed(leaf: object) -> object:
        return (
            with_history(leaf, name) if isinstance(leaf, Tensor) and (name := next(names)) else leaf
        )

    return function(*map_tree(dressed, args))


def _text(context: Context, thing: object) -> object:
    if type(thing) is str:
        return thing
    if is_varying(context, thing):
        return text_of(context, str, thing)
    context.containers.use(thing)
    map_tree(functools.partial(_as_now, context), thing)
    return str(thing)


@row(str, repr, format)
@without_effects
def _makes_text(context: Context, call: Call) -> None:
    if not call.is_direct or not is_varying(context, call.values):
        context.containers.addresses.in_text(call.values)
        pure(context, call)
    else:
        text = text_of(context, with_keywords(call.function), call.args, call.kwargs)
        context.replace(call, lambda: text)


def with_keywords(function: Callable[..., str]) -> Callable[..., str]:
    """The function, taking a tuple of arguments and a dict of keyword arguments."""
    return functools.partial(_call, function)


def _call(function: Callable[..., str], args: tuple[object, ...], kwargs: dict[str, object]) -> str:
    return function(*args, **kwargs)


@row(of=str, named="format format_map")
def _format(context: Context, call: Call) -> None:
    if any("." in (field or "") for _, field, _, _ in string.Formatter().parse(call.args[0])):
        context.builder.refuse(
            "the program reads attributes from inside a format string", "Use an f-string."
        )
    (_makes_text if call.function is str.format else pure)(context, call)


@row(print)
def _print(context: Context, call: Call) -> None:
    texts = [_text(context, argument) for argument in call.args]
    if not context.builder.guard_identity(call.kwargs.get("file")):
        context.builder.refuse("the program prints to a file that it opened")
    if call.kwargs.get("file") is None:
        context.tensors.callouts.standard_stream("stdout")
    else:
        context.tensors.callouts.stream(call.kwargs["file"])
    context.builder.effect(print, *texts, **call.kwargs)
    context.replace(call, print, *texts, **call.kwargs)


@row(warnings.warn)
def _warn(context: Context, call: Call) -> None:
    named = dict(zip(("message", "category", "stacklevel"), call.args)) | call.kwargs
    message, category = named["message"], named.get("category") or UserWarning
    if named.get("skip_file_prefixes"):
        context.builder.refuse("the program warns with skip_file_prefixes")
    if type(message) is not str:
        context.builder.refuse(
            "the program warns with an object", "Pass the text and the category."
        )
    frame = watch.running_frame()
    for _ in range(named.get("stacklevel", 1) - 1):
        frame = watch.caller_of(frame) or frame
    context.builder.track_by_identity(frame.f_globals, "globals()")
    warning = context.tensors.warned.message(message, category, frame)
    context.tensors.warned.guard_filters()
    context.tensors.callouts.warning()
    context.builder.effect(_give, *warning)
    context.replace(call, context.tensors.warned.give_now, warning)
    context.must_not_raise = "warnings.warn"


def _give(*parts: Any) -> None:
    give(Message(*parts))


_LEVELS = {
    getattr(logging.Logger, name.lower()): getattr(logging, name)
    for name in "DEBUG INFO WARNING ERROR CRITICAL".split()
}


@row(*_LEVELS, logging.Logger.log)
def _log(context: Context, call: Call) -> None:
    logger, *args = call.args
    level = _LEVELS.get(call.function) or args.pop(0)
    if not _is_enabled(context, Call(None, (logger, level), {})):
        context.replace(call, lambda: None)
        return
    if call.kwargs:
        context.builder.refuse(f"the program logs with {next(iter(call.kwargs))}=")
    frame = watch.running_frame()
    while frame.f_globals is vars(logging) and frame.f_back:
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    context.tensors.arguments(
        tuple(arg for arg in args if isinstance(arg, list | tuple | dict)), {}
    )
    if re.search("%[sr]", str(args[0])) and any(
        unobserved(getattr, t, "requires_grad") for t in leaves(args, Tensor)
    ):
        context.builder.refuse(
            "the program logs a tensor's grad_fn", "Log its item(), or detach it."
        )
    context.tensors.callouts.logger(logger)
    context.builder.effect(
        _emit, logger, level, place, *map_tree(functools.partial(_as_now, context), args)
    )
    context.replace(call, unobserved, _emit, logger, level, place, *args)


def _as_now(context: Context, leaf: object) -> object:
    """Handlers format their arguments when the effects run, and by then a tensor may have been
    written.
    """
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if type(leaf) is np.ndarray and not (
        id(leaf) in context.builder.tracked or context.containers.arrays.is_followed(leaf)
    ):
        return leaf.copy()
    if not (kinds.is_plain(leaf) or isinstance(leaf, (np.ndarray, *kinds.GLOBAL))):
        context.builder.refuse(
            f"the program writes out a {type(leaf).__name__}", "Pass str() of it."
        )
    return leaf


def _is_enabled(context: Context, call: Call) -> bool:
    logger, level = call.args
    context.numbers.specialise(level)
    context.builder.guard_identity(logger)
    enabled = bool(logger.isEnabledFor(level))
    if context.builder.first_time((logger, level)):
        context.builder.guard(
            logger.isEnabledFor, (level,), enabled, f"logger {logger.name!r} is enabled for {level}"
        )
    return enabled


@row(logging.Logger.isEnabledFor)
def _asks_level(context: Context, call: Call) -> None:
    enabled = _is_enabled(context, call)
    context.replace(call, lambda: enabled)


@row(logging.getLogger)
def _finds_logger(context: Context, call: Call) -> Pending:
    pure(context, call)
    context.replace(call, logging.getLogger, *call.args, **call.kwargs)
    return lambda logger: context.builder.track_by_identity(logger, f"getLogger({logger.name!r})")


def _emit(
    logger: logging.Logger, level: int, place: tuple[str, int, str], message: object, *args: object
) -> None:
    logger.handle(
        logger.makeRecord(logger.name, level, place[0], place[1], message, args, None, place[2])
    )
