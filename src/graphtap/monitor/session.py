"""Runs a program once under the recorder and the monitor."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtap import _C
from graphtap.errors import GraphtapError, NotReplayableError, warn_of_fallback
from graphtap.frames import watch
from graphtap.graph import Graph, Varies
from graphtap.graph.signatures import name_arguments
from graphtap.monitor.context import Context
from graphtap.monitor.instructions import Monitor
from graphtap.monitor.rebuild import Rebuilder
from graphtap.monitor.state import audit, kinds, lifetimes, settings
from graphtap.monitor.state.builder import RecordingBuilder, WarmingUpError
from graphtap.monitor.state.hints import Hints
from graphtap.monitor.state.length import TooManyCallsError
from graphtap.monitor.state.overwritten import without_overwritten
from graphtap.monitor.state.steps import ARGS, KWARGS, PROGRAM, Effect, Recording
from graphtap.monitor.state.updates import read_late
from graphtap.recorder import Recorder, extensions, session
from graphtap.recorder.process import collecting_less
from graphtap.runtime.turns import Turn
from graphtap.signals import is_interrupt, reraise_interrupt

_Program = Callable[..., object]


@dataclass
class Observation:
    """A call's result and, if it can be replayed, its recording.

    With neither that nor a refusal, try the next call.
    """

    result: object
    recording: Recording | None = None
    refusal: NotReplayableError | None = None
    # The lines to blame for a refusal: where the recording stopped, or else its commit point.
    stack: watch.Stack = ()


def observe(
    program: _Program,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    hints: Hints,
    by_identity: bool,
    turn: Turn,
) -> Observation:
    """Run the program. Unless `by_identity`, another function with the same code may take its place
    at replay.

    The `turn` is given up as soon as the rest of the call is known to run as Python.
    """
    monitor = monitor_for(recorder := Recorder(Graph()), program, hints, strict=True)
    monitor.tensors.on_stop, monitor.before_update = turn.give_up, turn.close
    names = list(name_arguments(program, args, kwargs))
    hints.check_names(names)
    try:
        monitor.tensors.settings.guard_for_every_trace()
        args, kwargs = _track_roots(monitor.builder, program, by_identity, names, args, kwargs)
    except Exception as error:
        recorder.fail(error)
    held = [_run(monitor, program, args, kwargs)]
    try:
        if recorder.stopped:
            failure = recorder.error or NotReplayableError("the program makes too many calls")
            return Observation(held[0], None, _as_refusal(failure), monitor.builder.stopped_at)
        recording = _conclude(monitor, held, tuple(kwargs))
        return Observation(held[0], recording, stack=monitor.tensors.commit_point.stack)
    except Exception as error:
        reraise_interrupt(error)
        return Observation(held[0], None, _as_refusal(error), monitor.builder.stopped_at)
    finally:
        monitor.context.close()
        vars(monitor).clear()


def monitor_for(
    recorder: Recorder,
    program: _Program,
    hints: Hints,
    strict: bool = False,
    cls: type[Monitor] = Monitor,
) -> Monitor:
    monitor = cls(Context(RecordingBuilder(recorder, hints, strict, sys._getframe(1))))
    session.declare_program(recorder, program)
    return monitor


def _as_refusal(error: Exception) -> NotReplayableError | None:
    """With no traceback, which would keep the call's objects alive.

    None if the next call may do better.
    """
    if isinstance(error, WarmingUpError) or is_interrupt(error):
        return None
    if isinstance(error, TooManyCallsError):
        return TooManyCallsError(error.long_frames)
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


def _track_roots(
    builder: RecordingBuilder,
    program: _Program,
    by_identity: bool,
    names: list[str],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Any:
    builder.guard_class(Tensor)
    name = "self" if isinstance(program, torch.nn.Module) else builder.recorder.graph.name
    if by_identity:
        builder.track_by_identity(program, name)
    else:
        builder.track_by_source(program, PROGRAM, name, by_identity=False)
    builder.guard(len, (ARGS,), len(args), "the number of positional arguments")
    keywords = builder.guard(sorted, (KWARGS,)) if len(kwargs) > 1 else KWARGS
    builder.guard(tuple, (keywords,), tuple(sorted(kwargs)), "the keyword arguments")
    builder.keyword_order.follow(kwargs)

    is_piece = isinstance(program, FunctionType) and watch.is_piece(program.__code__)
    count = names.index(watch.PIECE_PARAMETER) + 1 if is_piece else len(args)

    def track(function: object, source: tuple[object, ...], argument: object, name: str) -> object:
        tagged = builder.load_number(function, source, argument, name, is_argument=builder.strict)
        if tagged is None:
            # A piece has traces of its own for each module that it is given.
            is_pinned = is_piece and issubclass(type(argument), torch.nn.Module)
            builder.load(function, source, argument, name, by_identity=is_pinned)
        return argument if tagged is None else tagged

    read = [track(operator.getitem, (ARGS, i), args[i], names[i]) for i in range(count)]
    args = (*read, *args[count:])
    # Branches of one trace have to declare their inputs in the same order.
    named = {name: track(_C.item, (KWARGS, name), kwargs[name], name) for name in sorted(kwargs)}
    return args, kwargs | named


def _run(
    monitor: Monitor, program: _Program, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    with session.modes_on(monitor.context.calls):
        settings.ignore_stance(monitor.builder)
        builder, warned = monitor.builder, monitor.tensors.warned
        try:
            warned.start()
            watch.start(monitor, monitor.numbers.followed)
            try:
                if builder.strict:
                    return _C.call_at_eager_depth(watch.relay, (program, *args), kwargs)
                return watch.relay(program, *args, **kwargs)
            finally:
                if gap := watch.stop():
                    builder.at_end.append(lambda: builder.refuse(gap, remedy=""))
        finally:
            warned.stop()


def _conclude(monitor: Monitor, held: list[object], keywords: tuple[str, ...]) -> Recording:
    builder, tensors = monitor.builder, monitor.tensors
    graph = builder.recorder.graph
    while builder.at_end:
        builder.at_end.pop()()
    tensors.settings.conclude()
    tensors.function_contexts.conclude()
    tensors.hooks.conclude()
    if tensors.warned.has_effects:
        tensors.callouts.warning()
    tensors.callouts.conclude()
    lifetimes.refuse_open_generators(builder)
    if path := builder.updates.changed_by_others():
        builder.refuse(
            f"{path} was changed during the call, by another thread or "
            "by code that graphtap cannot see"
        )
    monitor.containers.addresses.conclude()
    tensors.backward.defer_flags(
        tracked.thing for tracked in builder.tracked.values() if isinstance(tracked.thing, Tensor)
    )
    rebuilder = Rebuilder(builder, monitor.containers, tensors)
    # An error after a commit point would leave what had been stored until then.
    due = builder.effects if tensors.commit_point.node else without_overwritten(builder.effects)
    effects = [
        Effect(after, replace(step, args=tuple(map(rebuilder.operand, step.args))))
        for after, step in due
    ]
    result = rebuilder.operand(held[0])
    builder.presumed_new |= rebuilder.objects | builder.live_generators()
    rebuilder.objects.clear()
    updates_state = builder.updates.updates_shared_state() or any(
        v.node.kind != "input" for v in tensors.outside_tensors.written()
    )
    builder.updates.forget()
    holders = [
        held,
        monitor.containers.arrays.shared,
        *(step.args for _, step in builder.effects),
        *(tracked.before for tracked in builder.tracked.values() if tracked.before),
    ]
    if (found := audit.find_escaped(builder, builder.presumed_new, holders)) is not None:
        name = getattr(found, "__qualname__", None) or f"a {type(found).__name__}"
        builder.refuse(f"the program reaches {name} by a way that graphtap cannot follow")
    if builder.keyword_order.is_seen and len(keywords) > 1:
        builder.guard(tuple, (KWARGS,), keywords, "the order of the keyword arguments")
    _guard_distinct(builder)
    with torch._C.DisableTorchFunction():  # a subclass must not hear of what we ask
        tensors.guard_tensors()
        subclasses = tensors.outside_tensors.versioned_subclasses()
    for value, tensor in list(graph.tensors.items()):
        if tracked := builder.tracked.get(id(tensor)):
            builder.sources[value] = tracked.operand
            del graph.tensors[value]
    for value in builder.numbers.followed.values():
        value.sample = (
            value.sample[:0].copy()
            if type(value.sample) is np.ndarray and value.sample.ndim
            else value.sample
        )
    graph.program = None
    return Recording(
        graph=graph,
        guards=builder.guards,
        tensor_types=tensors.outside_tensors.types,
        subclasses=subclasses,
        sources=builder.sources,
        effects=read_late(effects, builder.sources),
        result=result,
        generators=tensors.call_arguments.generators,
        contexts=tensors.function_contexts.steps,
        failures=monitor.failures(),
        bumps=tensors.outside_tensors.bumps,
        clock_reads=builder.clock_reads,
        differentiates=tensors.backward.has_run,
        updates_state=updates_state,
    )


def _guard_distinct(builder: RecordingBuilder) -> None:
    """Objects that were different must stay so: a write to one would show in the other."""
    fleeting = (Tensor, tuple, frozenset, *kinds.PARTS)
    loose = [
        tracked
        for tracked in builder.tracked.values()
        if not tracked.is_by_identity and not isinstance(tracked.thing, fleeting)
    ]
    if loose:
        classes = {type(tracked.thing) for tracked in loose}
        by_identity = [
            tracked.thing
            for tracked in builder.tracked.values()
            if tracked.is_by_identity and type(tracked.thing) in classes
        ]
        step = builder.guard(
            _C.distinct,
            (frozenset(map(id, by_identity)), *(tracked.operand for tracked in loose)),
            True,
        )
        step.path = "which objects are the same"


def capture_dynamic(
    recorder: Recorder,
    program: _Program,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    hints: Hints,
) -> None:
    """`recorder.record_call`, with the sizes of inputs followed through the program's Python."""
    capture_under(monitor_for(recorder, program, hints), program, args, kwargs)


def capture_under(
    monitor: Monitor, program: _Program, args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    recorder, hints = monitor.builder.recorder, monitor.builder.hints
    arguments = name_arguments(program, args, kwargs)
    hints.check_paths(arguments)
    session.declare_arguments(recorder, arguments)
    for value in recorder.graph.inputs:
        value.dims = hints.dims(value.name, len(value.shape), is_argument=True)
        value.varies = Varies(bool(value.dims))
    with extensions.tapped(monitor.context.calls), collecting_less():
        result = _run(monitor, program, args, kwargs)
    session.declare_result(recorder, result)
