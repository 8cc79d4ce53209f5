"""Rows for libraries with state of their own: caches and random generators."""

from __future__ import annotations

import _random
import collections
import functools
import gc
import operator
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphtap import _C
from graphtap.graph import Varies
from graphtap.graph.trees import all_leaves
from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.output import unobserved
from graphtap.monitor.known.pure import pure
from graphtap.monitor.known.table import row
from graphtap.monitor.state import kinds
from graphtap.monitor.state.builder import WarmingUpError
from graphtap.monitor.state.numbers import Pending

# Caches


@row(of=functools._lru_cache_wrapper, named="__call__")
def _cached(context: Context, call: Call) -> Pending:
    """A hit reads the cache.

    A miss fills it, and is as good as a hit unless it worked on tensors.
    """
    builder, (cached, *args) = context.builder, call.args
    pure(context, call._replace(args=tuple(args)))
    if not builder.guard_identity((cached, *args, *call.kwargs.values())):
        builder.refuse(f"{cached.__name__} is cached by an argument that each call makes anew")
    context.replace(call, cached, *args, **call.kwargs)
    nodes = len(builder.recorder.graph.nodes)

    def read(result: object) -> None:
        if len(builder.recorder.graph.nodes) > nodes and builder.strict:
            raise WarmingUpError
        path = f"{cached.__name__}({', '.join(map(repr, args))})"
        cache = next(
            part
            for part in gc.get_referents(cached)
            if type(part) is dict and part is not vars(cached)
        )
        key = _key_in(cache, tuple(args), call.kwargs)
        if key is _C.MISSING:
            builder.refuse(f"{path} does not stay in its cache")
        elif builder.first_time((id(cache), key)):
            builder.guard(dict.__contains__, (cache, key), True, f"{path} is cached", cache)
            again = functools.partial(cached, *args, **call.kwargs)  # which is sure to hit
            builder.load(again, (), result, path, True, cache if kinds.is_plain(result) else None)

    return context.either(
        read, functools.partial(builder.refuse, f"{cached.__name__}(), which is cached, raised")
    )


def _key_in(
    cache: dict[object, object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """The key that lru_cache made: the arguments, perhaps with a private marker among them and
    their types after.
    """
    parts = (*args, *(part for pair in kwargs.items() for part in pair))
    for key in (args, *args[:1]) if not kwargs else ():
        if key in cache and (key is args or len(args) == 1):
            return key
    typed = (*parts, *map(type, (*args, *kwargs.values())))
    is_match = (
        key
        for key in cache
        if type(key) is tuple and tuple(p for p in key if type(p) is not object) in (parts, typed)
    )
    return next(is_match, _C.MISSING)


@row(collections.namedtuple)
def _makes_class(context: Context, call: Call) -> Pending:
    """A class that is the same every time but for its identity."""
    pure(context, call)
    context.replace(call, call.function, *call.args, **call.kwargs)
    return context.builder.guard_class


# Random numbers


@row(
    random.Random.randint,
    random.Random.randrange,
    random.Random.uniform,
    random.Random.gauss,
    random.Random.sample,
)
@row(
    random.Random.normalvariate,
    random.Random.gammavariate,
    random.Random.betavariate,
    random.Random.seed,
)
@row(of=_random.Random, named="random getrandbits")
def draws(context: Context, call: Call) -> Pending:
    """Replay draws again, from the same generator, and puts its state back if it has to undo."""
    builder, (generator, *args), name = context.builder, call.args, call.function.__name__
    if name == "shuffle" and _can_shuffle(context, call):
        return _shuffles(context, call)
    varies = builder.strict and any(
        map(context.containers.arrays.is_data, all_leaves((args, call.kwargs)))
    )
    if varies:
        context.tensors.arguments(tuple(args), call.kwargs)
    else:
        pure(context, call._replace(args=tuple(args)))
    if not builder.guard_identity(generator) or random.Random in type(generator).__mro__[1:]:
        builder.refuse("the program draws from a generator whose state cannot be put back")
    if builder.first_time(("generator", id(generator))):
        context.tensors.call_arguments.generators.append(generator)
    if "out" in call.kwargs or name == "shuffle":
        builder.refuse(
            f"the program has {name}() write to an array or a list",
            "Use a function that returns its draw.",
        )
    method = functools.partial(call.function, generator)
    context.replace(call, unobserved, method, *args, **call.kwargs)

    def follow(result: object) -> object:
        items = result if type(result) is list else [] if name == "seed" else [result]
        is_array = type(result) is np.ndarray and not result.dtype.hasobject
        if not is_array and not all(isinstance(item, int | float | np.number) for item in items):
            builder.refuse(f"{name}() draws a {type(result).__name__}", "Draw it with torch.")
        recorder, is_fixed = builder.recorder, is_array and not varies
        with torch._C.DisableTorchFunction():
            value = recorder.compute(
                method,
                tuple(args),
                result,
                Varies.NEVER if is_fixed else Varies.WITH_DATA,
                call.kwargs,
            )
        value.node.marks |= {"random", "opaque"}
        if type(result) is not list:
            return (
                context.numbers.result(value, name == "choice" and not is_array) if items else None
            )
        recorder.check(recorder.compute(len, (value,), len(result)))
        return [
            context.numbers.result(recorder.compute(operator.getitem, (value, i), n), True)
            for i, n in enumerate(items)
        ]

    return context.either(follow, functools.partial(builder.refuse, f"{name}() raised"))


@row(random.Random.choice)
def _chooses(context: Context, call: Call) -> Pending:
    """Among numbers it is a draw.

    Among other things its Python is watched, and each outcome is a branch.
    """
    items = call.args[-1]
    is_simple = call.is_direct and type(items) in (list, tuple, range)
    is_of_numbers = is_simple and (
        type(items) is range or all(type(item) in (int, float) for item in items)
    )
    return draws(context, call) if is_of_numbers else None


@row(np.random.seed)
def _seeds_numpy(context: Context, call: Call) -> Pending:
    def seed(_: object, /, *args: Any, **kwargs: Any) -> None:
        np.random.seed(*args, **kwargs)

    context.builder.track_by_identity(generator := np.random.random.__self__, "np.random")  # type: ignore[attr-defined]
    return draws(context, call._replace(function=seed, args=(generator, *call.args)))


def _can_shuffle(context: Context, call: Call) -> bool:
    items = call.args[-1]
    if not (context.builder.strict and call.is_direct and len(call.values) == len(call.args) == 2):
        return False
    if type(items) is np.ndarray:
        return context.containers.arrays.is_own(
            items
        ) and not context.containers.arrays.is_followed(items)
    return (
        type(items) is list
        and not context.builder.find(items)
        and all(type(item) is int for item in items)
    )


@row(random.Random.shuffle)
def _shuffles(context: Context, call: Call) -> Pending:
    """Shuffling the call's own indices is drawing a shuffled copy."""
    if not _can_shuffle(context, call):
        return None
    generator, items = call.args
    before = items.copy()
    context.note_created(before)

    def shuffled(
        generator: Any, original: Any, shuffle: Callable[..., object] = call.function
    ) -> object:
        shuffle(generator, copy := original.copy())
        return copy

    follow: Any = draws(context, call._replace(function=shuffled, args=(generator, before)))
    context.replace(call, call.function, generator, items)

    def deliver(_: object) -> None:
        followed = follow(items)
        if type(items) is list:
            items[:] = followed

    return deliver


@row(torch.manual_seed, torch.get_rng_state, torch.set_rng_state)
@row(of=torch.Generator, named="manual_seed get_state set_state initial_seed")
def _controls_generator(context: Context, call: Call) -> None:
    """These keep their place among the random ops, and are undone with them."""
    calls, function = context.calls, call.function
    is_method = not kinds.is_python(function)
    is_current = context.tensors.random_state.is_current
    if function is torch.set_rng_state and any(map(is_current, call.values)):
        context.replace(call, lambda: None)
        return
    if not is_method and function is torch.manual_seed and torch.accelerator.is_available():
        context.builder.refuse(
            "the program seeds the generators of every device",
            "Give it a torch.Generator of its own.",
        )
    if not is_method and context.builder.first_time("default generator"):
        context.tensors.call_arguments.generators.append(torch.default_generator)
        context.builder.track_by_identity(torch.default_generator, "torch.default_generator")
    seal = functools.partial(calls.call_sealed, is_sized_by_data=False)
    context.replace(call, seal, function, call.args, call.kwargs, "random")


@row(torch.Generator)
def _makes_generator(context: Context, call: Call) -> Pending:
    pure(context, call)

    def made(generator: torch.Generator) -> None:
        recorder = context.builder.recorder
        value = recorder.followed[id(generator)] = recorder.compute(
            functools.partial(torch.Generator, *call.args, **call.kwargs), (), None
        )
        value.node.marks |= {"random", "opaque"}
        context.note_created(generator)

    return made
