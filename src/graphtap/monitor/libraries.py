"""Rows for what libraries do on a program's behalf: output, caches, random numbers, numpy, and torch's constructors."""

from __future__ import annotations

import _random
import copy
import functools
import gc
import logging
import operator
import random
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap.frames import watch
from graphtap.graph import Varies
from graphtap.graph.trees import leaves, map_tree
from graphtap.monitor import kinds
from graphtap.monitor.builtins import Call, pure, row
from graphtap.monitor.numbers import Pending

if TYPE_CHECKING:
    from graphtap.monitor.monitor import Monitor


class WarmingUpError(Exception):
    """This call filled a cache, so it does not show what the next will do."""


@watch.mutes
def unobserved(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return function(*args, **kwargs)


# Output


def _text(monitor: Monitor, thing: Any) -> Any:
    """What `str(thing)` gives, now: later the thing may have changed."""
    if type(thing) is str:
        return thing
    if isinstance(thing, list | tuple | dict):
        monitor.tensors.arguments((thing,), {})
    found: list[Any] = []
    map_tree(found.append, thing)
    if not all(kinds.is_plain(leaf) or isinstance(leaf, (Tensor, type, np.ndarray)) for leaf in found):
        monitor.world.refuse(f"the program prints a {type(thing).__name__}", "Print str() of it.")
    text = unobserved(str, thing)
    if not any(isinstance(leaf, Tensor) or id(leaf) in monitor.numbers.followed for leaf in found):
        monitor.containers.use(thing)
        return text
    if leaves(thing, torch.Size) and monitor.numbers.followed:
        monitor.containers.use(leaves(thing, torch.Size))
    with torch._C.DisableTorchFunction():
        value = monitor.world.recorder.compute(str, (thing,), text, Varies.WITH_DATA)
    return monitor.numbers.result(value) or text


@row(print)
def _print(monitor: Monitor, call: Call) -> None:
    texts = [_text(monitor, argument) for argument in call.args]
    if not monitor.world.hold_fast(call.kwargs.get("file")):
        monitor.world.refuse("the program prints to a file that it opened")
    monitor.world.effect(print, *texts, **call.kwargs)
    monitor.replace(call, lambda *_, **kwargs: print(*texts, **kwargs))


@row(warnings.warn)
def _warn(monitor: Monitor, call: Call) -> None:
    named = dict(zip(("message", "category", "stacklevel"), call.args)) | call.kwargs
    message, category = named["message"], named.get("category") or UserWarning
    if type(message) is not str:
        monitor.world.refuse("the program warns with an object", "Pass the text and the category.")
    frame = watch.running_frame()
    for _ in range(named.get("stacklevel", 1) - 1):
        frame = watch.caller_of(frame) or frame
    space = frame.f_globals
    monitor.world.pin(space, "globals()")
    place = frame.f_code.co_filename, frame.f_lineno
    if monitor.world.first_time(warnings):  # a filter can make it raise, and then what follows must not happen
        monitor.world.guard(_filters, (), _filters(), "warnings.filters")
    monitor.world.effect(_warn_at, message, category, *place, space)
    monitor.replace(call, lambda *_, **__: _warn_at(message, category, *place, space))
    monitor.must_not_raise = "warnings.warn"


def _filters() -> tuple[Any, ...]:
    """The filters up to the last that raises."""
    last = max((index for index, entry in enumerate(warnings.filters) if entry[0] == "error"), default=-1)
    return tuple(warnings.filters[: last + 1])


def _warn_at(message: str, category: type[Warning], file: str, line: int, space: dict[str, Any]) -> None:
    registry = space.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, space.get("__name__", "<string>"), registry)


_LEVELS = {
    getattr(logging.Logger, name.lower()): getattr(logging, name)
    for name in "DEBUG INFO WARNING ERROR CRITICAL".split()
}


@row(*_LEVELS, logging.Logger.log)
def _log(monitor: Monitor, call: Call) -> None:
    logger, *args = call.args
    level = _LEVELS.get(call.function) or args.pop(0)
    if not _is_enabled(monitor, Call(None, (logger, level), {})):
        monitor.replace(call, lambda *_, **__: None)
        return
    if call.kwargs:
        monitor.world.refuse(f"the program logs with {next(iter(call.kwargs))}=")
    frame = watch.running_frame()
    while frame.f_globals is vars(logging) and frame.f_back:
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    monitor.tensors.arguments(tuple(arg for arg in args if isinstance(arg, list | tuple | dict)), {})
    monitor.world.effect(_emit, logger, level, place, *map_tree(functools.partial(_as_now, monitor), args))
    monitor.replace(call, lambda *_, **__: unobserved(_emit, logger, level, place, *args))


def _as_now(monitor: Monitor, leaf: Any) -> Any:
    """Handlers format their arguments when the effects run, and by then a tensor may have been written."""
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if not (kinds.is_plain(leaf) or isinstance(leaf, kinds.GLOBAL)):
        monitor.world.refuse(f"the program logs a {type(leaf).__name__}", "Log str() of it.")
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
    monitor.replace(call, lambda *_: enabled)


@row(logging.getLogger)
def _finds_logger(monitor: Monitor, call: Call) -> Pending:
    pure(monitor, call)
    monitor.replace(call, logging.getLogger)
    return lambda logger: monitor.world.pin(logger, f"getLogger({logger.name!r})")


def _emit(logger: logging.Logger, level: int, place: tuple[str, int, str], message: Any, *args: Any) -> None:
    logger.handle(logger.makeRecord(logger.name, level, place[0], place[1], message, args, None, place[2]))


# Caches


@row(of=functools._lru_cache_wrapper, named="__call__")
def _cached(monitor: Monitor, call: Call) -> Pending:
    """A hit reads the cache. A miss fills it, and is as good as a hit unless it worked on tensors."""
    world, (cached, *args) = monitor.world, call.args
    pure(monitor, call._replace(args=tuple(args)))
    if not world.hold_fast((cached, *args, *call.kwargs.values())):
        world.refuse(f"{cached.__name__} is cached by an argument that each call makes anew")
    monitor.replace(call, cached)
    nodes = len(world.recorder.graph.nodes)

    def read(result: Any) -> None:
        if len(world.recorder.graph.nodes) > nodes and world.strict:
            raise WarmingUpError
        path = f"{cached.__name__}({', '.join(map(repr, args))})"
        cache = next(part for part in gc.get_referents(cached) if type(part) is dict and part is not vars(cached))
        key = _key_in(cache, tuple(args), call.kwargs)
        if key is _C.MISSING:
            world.refuse(f"{path} does not stay in its cache")
        elif world.first_time((id(cache), key)):
            world.guard(dict.__contains__, (cache, key), True, f"{path} is cached", cache)
            again = functools.partial(cached, *args, **call.kwargs)  # which is sure to hit
            world.load(again, (), result, path, True, cache if kinds.is_plain(result) else None)

    return read


def _key_in(cache: dict[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The key that lru_cache made: the arguments, perhaps with a private marker among them and their types after."""
    parts = (*args, *(part for pair in kwargs.items() for part in pair))
    for key in (args, *args[:1]) if not kwargs else ():
        if key in cache and (key is args or len(args) == 1):
            return key
    typed = (*parts, *map(type, (*args, *kwargs.values())))
    is_match = (
        key for key in cache if type(key) is tuple and tuple(p for p in key if type(p) is not object) in (parts, typed)
    )
    return next(is_match, _C.MISSING)


# Random numbers


@row(random.Random.randint, random.Random.randrange, random.Random.uniform, random.Random.gauss, random.Random.sample)
@row(of=_random.Random, named="random getrandbits")
def draws(monitor: Monitor, call: Call) -> Pending:
    """Replay draws again, from the same generator, and puts its state back if it has to undo."""
    world, (generator, *args) = monitor.world, call.args
    pure(monitor, call._replace(args=tuple(args)))
    if not world.hold_fast(generator) or isinstance(generator, random.SystemRandom):
        world.refuse("the program draws from a generator whose state cannot be put back")
    method = functools.partial(call.function, generator, *map_tree(lambda leaf: leaf, args), **call.kwargs)
    if world.first_time(("generator", id(generator))):
        monitor.tensors.generators.append(generator)
    monitor.replace(call, lambda *_, **__: method())

    def follow(result: Any) -> Any:
        items = result if type(result) is list else [result]
        if not all(isinstance(item, int | float | np.number) for item in items):
            world.refuse(f"{call.function.__name__}() draws a {type(result).__name__}", "Draw it with torch.")
        recorder = world.recorder
        value = recorder.compute(operator.call, (method,), result, Varies.WITH_DATA)
        value.node.marks |= {"random", "opaque"}
        if type(result) is not list:
            return monitor.numbers.result(value)
        return [monitor.numbers.result(recorder.compute(operator.getitem, (value, i), n)) for i, n in enumerate(items)]

    return follow


@row(torch.manual_seed, torch.get_rng_state, torch.set_rng_state)
@row(of=torch.Generator, named="manual_seed get_state set_state initial_seed")
def _controls_generator(monitor: Monitor, call: Call) -> None:
    """These keep their place among the random ops, and are undone with them."""
    calls, function = monitor.calls, call.function
    is_method = not kinds.is_python(function)
    if not is_method and function is torch.manual_seed and torch.accelerator.is_available():
        monitor.world.refuse(
            "the program seeds the generators of every device", "Give it a torch.Generator of its own."
        )
    if not is_method and monitor.world.first_time("default generator"):
        monitor.tensors.generators.append(torch.default_generator)
        monitor.world.pin(torch.default_generator, "torch.default_generator")
    monitor.replace(call, lambda *_, **__: calls.call_sealed(function, call.args, call.kwargs, "random"))


@row(torch.Generator)
def _makes_generator(monitor: Monitor, call: Call) -> Pending:
    pure(monitor, call)

    def made(generator: torch.Generator) -> None:
        recorder = monitor.world.recorder
        value = recorder.followed[id(generator)] = recorder.compute(
            functools.partial(torch.Generator, *call.args, **call.kwargs), (), None
        )
        value.node.marks |= {"random", "opaque"}
        monitor.born(generator)

    return made


# numpy

_NOT_PURE = "load save savez savez_compressed savetxt loadtxt genfromtxt fromfile tofile dump memmap seterr".split()


@row(of=np.ndarray)
@row(of=(np.ufunc, type(np.sum)))
def numpy_call(monitor: Monitor, call: Call) -> None:
    """Pure, since an old array is checked not to change, and a tensor's memory never gets here unnoticed."""
    callee = call.args[0] if call.function.__name__ == "__call__" else call.function
    is_callback = any(kinds.is_python(value) for value in call.values)
    if is_callback or callee.__name__ in _NOT_PURE or "random" in str(getattr(callee, "__module__", "")):
        monitor.world.refuse(f"the program calls numpy's {callee.__name__}")
    pure(monitor, call)


# torch


@row(torch.from_numpy)
def _from_numpy(monitor: Monitor, call: Call) -> None:
    monitor.tensors.arguments(call.args, call.kwargs)


@row(torch._C._group_tensors_by_device_and_dtype)
def _groups_tensors(monitor: Monitor, call: Call) -> None:
    monitor.tensors.arguments(call.args, call.kwargs)
    for tensor in leaves(call.args, Tensor):
        monitor.tensors.reads_type(tensor)


@row(Tensor.__deepcopy__)
def _copies_tensor(monitor: Monitor, call: Call) -> None:
    """Recorded without the memo, which replay must not share between calls."""
    calls, tensor = monitor.calls, call.args[0]
    with torch._C.DisableTorchFunction():
        if monitor.world.recorder.entry(tensor).value.base:
            monitor.world.refuse("the program deep-copies tensors that share memory")
    monitor.replace(call, lambda *_: calls.call_sealed(copy.deepcopy, (tensor,), {}))


@row(Tensor, *torch._tensor_classes)
@row(of=torch._C.TensorBase, named="new")
def _legacy_constructor(monitor: Monitor, call: Call) -> None:
    """The function mode may not hear of these. Their ops hold sizes and data as constants."""
    monitor.tensors.arguments(call.args, call.kwargs)
    if leaves([value for value in call.values if not isinstance(value, Tensor)], Tensor):
        monitor.world.refuse("the program makes a tensor from a list of tensors", "Use torch.stack or torch.tensor.")
    pure(monitor, call)


@row(torch.autograd.Variable, torch.nn.Parameter)
def _rewraps(monitor: Monitor, call: Call) -> None:
    """Both make another tensor on the same memory, which only a node of our own can show."""
    monitor.tensors.arguments(call.args, call.kwargs)
    calls, cls = monitor.calls, call.function
    monitor.replace(call, lambda *args, **kwargs: calls.call("op", cls, cls, args, kwargs))


@row(of=torch._C._FunctionBase, named="apply")
def _applies_function(monitor: Monitor, call: Call) -> None:
    """The recorder has begun a node for it, and C is about to call these."""
    for name in ("forward", "setup_context", "backward", "vjp", "_backward_cls"):
        monitor.attributes.load(call.args[0], name)
