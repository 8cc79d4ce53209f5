"""Makes each call of a program: by a trace if one fits, by recording a new one, or as Python."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.frames.watch import Stack
from graphtap.monitor import Hints, Recording, observe
from graphtap.monitor.state import settings
from graphtap.monitor.state.length import TooManyCallsError
from graphtap.recorder.process import age_without_collecting, collecting_less
from graphtap.replay.budget import RecordingBudget
from graphtap.replay.cache import TraceCache
from graphtap.replay.early_checks import move_checks_before_reduction
from graphtap.replay.executable import Failure
from graphtap.replay.journal import Journal
from graphtap.replay.misses import Miss, describe_failure, diagnose, readable
from graphtap.replay.names import own_line
from graphtap.replay.options import Options
from graphtap.replay.other_threads import OtherThreadsError
from graphtap.replay.replayable import FixedSizesNeededError, require_replayable
from graphtap.replay.statistics import Statistics
from graphtap.replay.trace import Trace
from graphtap.runtime import cores
from graphtap.runtime.interrupts import RestoreOnInterrupt
from graphtap.runtime.timesheet import Activity
from graphtap.runtime.turns import Turn
from graphtap.signals import is_interrupt, reraise_interrupt

Program = Callable[..., object]
Args = tuple[object, ...]
Kwargs = dict[str, object]
OnRefusal = Callable[[NotReplayableError, Stack], None]
_Call = tuple[Program, Args, Kwargs]
_Runner = Callable[[Program, Args, Kwargs], object]

_FEWEST_INNER_OPS = 3  # a frame with fewer costs more to guard than to run
# calls. An inner frame has run before, so its first refusal is not about setting up.
_INNER_BACK_OFF = 64
# Seconds. Other threads wait this long for a recording before they run Python beside it, since
# they would take most of the GIL from it.
_SHORT_RECORDING = 0.25
_SLOW_RECORDING = 1500  # nodes, which take about half a second

# Whether this call comes from a method of a compiled object, such as `generate`.
is_serving = ContextVar("is_serving", default=False)

# Following a number in the program's state means swapping it for a tagged one, which one recording
# may do at a time.
_tagging = threading.RLock()


def _renew_tagging_lock() -> None:
    global _tagging
    _tagging = threading.RLock()


os.register_at_fork(after_in_child=_renew_tagging_lock)


class Replayer:
    """Whatever happens, each call has the program's own outcome.

    An inner replayer serves a frame inside a program that is not replayed whole. If `pins_program`
    is false, it serves any function with the same code.
    """

    def __init__(
        self,
        options: Options,
        *,
        run_as_python: _Runner = _C.call_at_eager_depth,
        on_refusal: OnRefusal = lambda *_: None,
        is_inner: bool = False,
        by_identity: bool = True,
    ) -> None:
        self.options = options
        self.cache = TraceCache()
        self.budget = RecordingBudget(_INNER_BACK_OFF if is_inner else 0)
        self.statistics = Statistics()
        self.is_trivial = False  # it does too little to be worth a replay
        self._hints = Hints(options.dynamic)
        self._run_as_python, self._is_inner, self._by_identity = (
            run_as_python,
            is_inner,
            by_identity,
        )
        self._on_refusal = on_refusal
        self._turn = Turn()  # is taken to record, and to replay once a trace updates shared state
        self._updates_state = False
        self._longest_recording = 0
        self._has_missed_once = False
        self._was_first_call_refused = False

    def call(self, program: Program, args: Args, kwargs: Kwargs) -> object:
        if self.budget.calls_to_skip:
            self.budget.calls_to_skip -= 1
            return self._fall_back((program, args, kwargs))
        if self._updates_state and threading.active_count() > 1 and not self._turn.is_mine:
            return self._turn.run(self.call, program, args, kwargs)
        failed: list[Trace] = []
        reason = None
        roots = self.cache.roots
        for trace in roots:
            loaded = trace.guards(program, args, kwargs)
            if loaded is None:
                continue
            journal = Journal()
            try:
                try:
                    replay = trace.replay
                    if cores.is_compiler_busy:
                        replay = partial(cores.call_beside_the_compiler, replay)
                    outcome = replay(journal, loaded, (program, args, kwargs), failed, trace.wiring)
                    if type(outcome) is Failure:
                        _undo(journal, outcome)
                finally:
                    _C.hold_interrupts(False)
                    journal.leave_mode()
            except BaseException as error:
                journal.end_in_error()
                if is_interrupt(error):
                    journal.leave_mode()
                    RestoreOnInterrupt(trace.recording.graph.mode).after(error)
                raise
            if type(outcome) is not Failure:
                self.statistics.hits += 1
                if trace is not roots[0]:
                    self.cache.mark_used(trace)
                return outcome
            if isinstance(outcome.error, OtherThreadsError):
                self._refuse(outcome.error)
                del outcome, loaded
                return self._fall_back((program, args, kwargs))
            reason = describe_failure(outcome)
            del outcome, loaded
        return self._miss((program, args, kwargs), failed, reason)

    def skips_call(self) -> bool:
        """Whether `call` would only run the program. If so, the caller does that itself."""
        if not self.budget.skips_call(has_traces=bool(self.cache.roots)):
            return False
        self.statistics.python_runs += 1
        return True

    def _fall_back(self, call: _Call) -> object:
        self.budget.ran_as_python()
        return self._run(self._run_as_python, call)

    def _run(self, runner: _Runner, call: _Call) -> object:
        self.statistics.python_runs += 1
        self._turn.give_up()
        _C.spend_time_on(Activity.PYTHON)
        return runner(*call)

    def _miss(self, call: _Call, failed: list[Trace], reason: Miss | None) -> object:
        if not self.budget.allows_recording(
            self.statistics.hits, has_traces=bool(self.cache.roots)
        ):
            return self._fall_back(call)
        if obstacle := settings.obstacle():
            self._refuse(NotReplayableError(obstacle))
            return self._run(_C.call_at_eager_depth, call)
        if self._waits_for_second_miss():
            return self._run(_C.call_at_eager_depth, call)
        if self._turn.is_mine:
            return self._learn(call, failed, reason)
        if self._turn.is_taken:
            return self._beside_a_recording(call)
        return self._turn.run(self._learn, call, failed, reason)

    def _waits_for_second_miss(self) -> bool:
        """A new kind of request misses in its prompt, and then for each token.

        This spreads the two recordings over two requests. The tokens' comes first, as it soon pays.
        """
        is_slow = self._longest_recording >= _SLOW_RECORDING and self.statistics.hits > 0
        if not is_slow or not is_serving.get() or self.options.waits() or self.options.fullgraph:
            return False
        self._has_missed_once = not self._has_missed_once
        return self._has_missed_once

    def _beside_a_recording(self, call: _Call) -> object:
        """Another thread is recording, perhaps the very trace that this call needs."""
        turn, again = self._turn, partial(self.call, *call)
        if self._updates_state or turn.is_closed or threading.active_count() == 1:
            return turn.run(again)
        if not turn.is_held_beyond(_SHORT_RECORDING):
            return again()
        return turn.pass_by(partial(self._run, _C.call_at_eager_depth, call), if_closed=again)

    def _learn(self, call: _Call, failed: list[Trace], reason: Miss | None) -> object:
        """Note what has changed since the latest traces, and record the call with that
        left open.
        """
        _C.spend_time_on(Activity.RECORDING)
        if reason is None:
            reason, stale = diagnose(
                [trace.recording for trace in self.cache.roots[:4]], call, self._hints
            )
            if stale:
                self.cache.discard(stale)
        if reason:
            self.statistics.count_miss(reason)
        # Other threads may learn more meanwhile.
        hints = replace(self._hints, varying=set(self._hints.varying), is_serving=is_serving.get())
        if not hints.varying:
            return self._record(call, failed, hints)
        lock = _tagging
        try:
            if lock.acquire(blocking=False):
                return self._record(call, failed, hints)
        finally:
            with suppress(RuntimeError):  # another thread has it
                lock.release()
        return self._run(_C.call_at_eager_depth, call)

    def _record(self, call: _Call, failed: list[Trace], hints: Hints) -> object:
        self.budget.spend()
        self.statistics.recordings += 1
        with RestoreOnInterrupt(), collecting_less():  # until the monitor has let go of its objects
            self.options.load_backend()
            seen = observe(*call, hints, self._by_identity, self._turn)
            if seen.recording:
                age_without_collecting()
        was_passed = self._turn.was_passed
        self._hints.keeps_autograd |= hints.keeps_autograd
        self._hints.calls_backward |= hints.calls_backward
        self._hints.fixed_sizes |= hints.fixed_sizes
        self._hints.has_warned |= hints.has_warned
        try:
            if seen.refusal:
                raise seen.refusal
            if seen.recording:
                move_checks_before_reduction(seen.recording)
                require_replayable(seen.recording)
                self._keep(seen.recording, failed)
        except NotReplayableError as refusal:
            refusal.__traceback__ = None  # a cycle through this frame would keep the call's objects
            if isinstance(refusal, FixedSizesNeededError) and not self._hints.fixed_sizes:
                self._hints.fixed_sizes = True
            elif was_passed and not self._turn.is_closed:  # the others may be to blame
                self._turn.close()
            else:
                self._was_first_call_refused = self.statistics.recordings == 1
                self._refuse(refusal, seen.stack)
                self.budget.back_off(for_good=isinstance(refusal, TooManyCallsError))
                self._on_refusal(refusal, seen.stack)
        return seen.result

    def _refuse(self, refusal: NotReplayableError, stack: Stack = ()) -> None:
        self.statistics.count_refusal(refusal, own_line(stack, sys._getframe(1)))
        if self.options.fullgraph:
            raise NotReplayableError(
                readable(refusal.cause), place=refusal.place, remedy=refusal.remedy
            ) from None

    def _keep(self, recording: Recording, failed: list[Trace]) -> None:
        nodes = recording.graph.nodes
        if self._is_inner and sum(node.target is not None for node in nodes) < _FEWEST_INNER_OPS:
            self.is_trivial = True
            return
        _forget_modules(recording, keeps_layers=self.options.level == "module")
        if self.statistics.refusals.total() == 1 and self._was_first_call_refused:
            self.statistics.excuse_first_call()
        self._updates_state |= recording.updates_state
        self._longest_recording = max(self._longest_recording, len(nodes))
        self.cache.add(Trace(recording, self.options), failed)


def _undo(journal: Journal, failure: Failure) -> None:
    _C.hold_interrupts(True)
    journal.undo()
    if failure.error:
        reraise_interrupt(failure.error)


def _forget_modules(recording: Recording, *, keeps_layers: bool) -> None:
    """A module that was an argument must not live on in the trace.

    A backend that takes whole layers needs them. But a layer that is called again would repeat its
    own draws and effects, and miss the effects that are held back, so only those before the first
    effect are kept.
    """
    nodes = recording.graph.nodes
    first = 0
    if keeps_layers and not recording.generators:
        first = max(recording.effects[0].after - 1, 0) if recording.effects else len(nodes)
    for node in nodes[first:]:
        scope = node.scope
        while scope:
            scope.call, scope = None, scope.parent
