"""Runs a program once under the recorder and the monitor."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap.errors import GraphtapError, NotReplayableError, warn_of_fallback
from graphtap.frames import watch
from graphtap.graph import Graph, Varies
from graphtap.graph.signatures import name_arguments
from graphtap.monitor import audit, kinds, lifetimes, settings
from graphtap.monitor.hints import Hints
from graphtap.monitor.monitor import Monitor
from graphtap.monitor.rebuild import Rebuilder
from graphtap.monitor.steps import ARGS, KWARGS, PROGRAM, Effect, Recording
from graphtap.monitor.updates import read_late
from graphtap.monitor.world import WarmingUpError, World
from graphtap.recorder import Recorder, extensions, session
from graphtap.recorder.calls import Calls
from graphtap.recorder.process import collecting_less
from graphtap.signals import is_interrupt, reraise_interrupt

_Program = Callable[..., Any]


@dataclass
class Observation:
    """A call's result and, if it can be replayed, its recording. With neither that nor a refusal, try the next call."""

    result: Any
    recording: Recording | None = None
    refusal: NotReplayableError | None = None


def observe(
    program: _Program,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    hints: Hints,
    pin: bool,
    on_stop: Callable[[], None],
) -> Observation:
    """Run the program. If it is not pinned, another function with the same code may take its place at replay.

    `on_stop` is called as soon as the rest of the call is known to run as Python.
    """
    monitor = monitor_for(recorder := Recorder(Graph()), program, hints, strict=True)
    monitor.tensors.on_stop = on_stop
    names = list(name_arguments(program, args, kwargs))
    hints.check_names(names)
    try:
        monitor.tensors.settings.guard_for_every_trace()
        args, kwargs = _adopt_roots(monitor.world, program, pin, names, args, kwargs)
    except Exception as error:
        recorder.fail(error)
    held = [_run(monitor, program, args, kwargs)]
    try:
        if recorder.stopped:
            failure = recorder.error or NotReplayableError("the program makes too many calls")
            return Observation(held[0], refusal=_as_refusal(failure))
        recording = _conclude(monitor, held)
    except Exception as error:
        reraise_interrupt(error)
        return Observation(held[0], refusal=_as_refusal(error))
    finally:
        _let_go(monitor)
    return Observation(held[0], recording)


def monitor_for(
    recorder: Recorder, program: _Program, hints: Hints, strict: bool = False, cls: type[Monitor] = Monitor
) -> Monitor:
    monitor = cls(World(recorder, hints, strict), Calls(recorder), sys._getframe(1))
    recorder.observer = monitor.tensors
    session.declare_program(recorder, program)
    return monitor


def _as_refusal(error: Exception) -> NotReplayableError | None:
    """With no traceback, which would keep the call's objects alive. None if the next call may do better."""
    if isinstance(error, WarmingUpError) or is_interrupt(error):
        return None
    if isinstance(error, GraphtapError):
        return NotReplayableError(error.cause, place=error.place, remedy=error.remedy)
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    where = f" in {last.tb_frame.f_code.co_qualname}" if last else ""
    cause = f"graphtap failed to follow the program, with {error!r}{where}"
    if not isinstance(error, RecursionError | MemoryError):
        warn_of_fallback(f"{cause}. It runs as Python. Please report this")
    return NotReplayableError(cause, remedy="Please report this.")


def _let_go(monitor: Monitor) -> None:
    """These refer to each other, and the call's objects should not have to wait for the garbage collector."""
    for part in (
        monitor.tensors.backward,
        monitor.tensors.warned,
        monitor.containers.numpy,
        monitor.tensors,
        monitor.attributes,
        monitor.containers,
        monitor.world.recorder,
        monitor.world,
        monitor,
    ):
        vars(part).clear()


def _adopt_roots(
    world: World, program: _Program, pin: bool, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    world.know_class(Tensor)
    name = "self" if isinstance(program, torch.nn.Module) else world.recorder.graph.name
    if pin:
        world.pin(program, name)
    else:
        world.adopt(program, PROGRAM, name, pins=False)
    world.guard(len, (ARGS,), len(args), "the number of positional arguments")
    world.guard(tuple, (KWARGS,), tuple(kwargs), "the keyword arguments")

    def adopt(function: Any, source: tuple[Any, ...], argument: Any, name: str) -> Any:
        tagged = world.load_number(function, source, argument, name, is_argument=world.strict)
        if tagged is None:
            world.load(function, source, argument, name, pins=False)
        return argument if tagged is None else tagged

    args = tuple(adopt(operator.getitem, (ARGS, i), arg, name) for i, (name, arg) in enumerate(zip(names, args)))
    return args, {name: adopt(_C.item, (KWARGS, name), arg, name) for name, arg in kwargs.items()}


def _run(monitor: Monitor, program: _Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with session.modes_on(monitor.calls):
        settings.ignore_stance(monitor.world)
        world, warned = monitor.world, monitor.tensors.warned
        try:
            warned.start()
            watch.start(monitor, monitor.numbers.followed)
            try:
                if world.strict:
                    return _C.call_at_eager_depth(watch.relay, (program, *args), kwargs)
                return watch.relay(program, *args, **kwargs)
            finally:
                if gap := watch.stop():
                    world.at_end.append(lambda: world.refuse(gap, remedy=""))
        finally:
            warned.stop()


def _conclude(monitor: Monitor, held: list[Any]) -> Recording:
    world, tensors = monitor.world, monitor.tensors
    graph = world.recorder.graph
    while world.at_end:
        world.at_end.pop()()
    tensors.settings.conclude()
    if tensors.warned.has_effects:
        tensors.callouts.warning()
    tensors.callouts.conclude()
    lifetimes.refuse_open_generators(world)
    if path := world.updates.changed_by_others():
        world.refuse(f"{path} was changed during the call, by another thread or by code that graphtap cannot see")
    monitor.containers.addresses.conclude()
    tensors.backward.defer_flags(old.thing for old in world.old.values() if isinstance(old.thing, Tensor))
    builder = Rebuilder(world, monitor.containers, tensors)
    effects = [
        Effect(after, replace(step, args=tuple(map(builder.operand, step.args)))) for after, step in world.effects
    ]
    result = builder.operand(held[0])
    world.touched |= builder.objects | world.live_generators()
    builder.objects.clear()
    updates_state = world.updates.updates_shared_state() or any(
        v.node.kind != "input" for v in tensors.written_outside()
    )
    world.updates.forget()
    holders = [
        held,
        monitor.containers.shared,
        *(step.args for _, step in world.effects),
        *(old.before for old in world.old.values() if old.before),
    ]
    if (found := audit.stranger(world, world.touched, holders)) is not None:
        name = getattr(found, "__qualname__", None) or f"a {type(found).__name__}"
        world.refuse(f"the program reaches {name} by a way that graphtap cannot follow")
    _guard_distinct(world)
    tensors.guard_all()
    for value, tensor in list(graph.tensors.items()):
        if old := world.old.get(id(tensor)):
            world.sources[value] = old.operand
            del graph.tensors[value]
    for value in world.numbers.followed.values():
        value.sample = (
            value.sample[:0].copy() if type(value.sample) is np.ndarray and value.sample.ndim else value.sample
        )
    graph.program = None
    return Recording(
        *(graph, world.guards, tensors.types, world.sources, read_late(effects, world.sources), result),
        *(tensors.generators, tensors.contexts, monitor.failures(), tensors.bumps, tensors.backward.has_run),
        updates_state,
    )


def _guard_distinct(world: World) -> None:
    """Objects that were different must stay so: a write to one would show in the other."""
    fleeting = (Tensor, tuple, frozenset, *kinds.PARTS)
    loose = [old for old in world.old.values() if not old.is_pinned and not isinstance(old.thing, fleeting)]
    if loose:
        classes = {type(old.thing) for old in loose}
        pinned = [old.thing for old in world.old.values() if old.is_pinned and type(old.thing) in classes]
        step = world.guard(_C.distinct, (frozenset(map(id, pinned)), *(old.operand for old in loose)), True)
        step.path = "which objects are the same"


def capture_dynamic(
    recorder: Recorder, program: _Program, args: tuple[Any, ...], kwargs: dict[str, Any], hints: Hints
) -> None:
    """`recorder.record_call`, with the sizes of inputs followed through the program's Python."""
    capture_under(monitor_for(recorder, program, hints), program, args, kwargs)


def capture_under(monitor: Monitor, program: _Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    recorder, hints = monitor.world.recorder, monitor.world.hints
    arguments = name_arguments(program, args, kwargs)
    hints.check_paths(arguments)
    session.declare_arguments(recorder, arguments)
    for value in recorder.graph.inputs:
        value.dims = hints.dims(value.name, len(value.shape), is_argument=True)
        value.varies = Varies(bool(value.dims))
    with extensions.tapped(monitor.calls), collecting_less():
        result = _run(monitor, program, args, kwargs)
    session.declare_result(recorder, result)
