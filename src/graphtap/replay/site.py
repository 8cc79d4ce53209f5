"""A program's traces, and the policy for making more. Whatever happens, each call has the program's own outcome."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphtap import _C
from graphtap.errors import CheckFailedError, NotReplayableError
from graphtap.graph import Node
from graphtap.graph.printer import show_leaf
from graphtap.monitor import Hints, Recording, observe, settings
from graphtap.recorder.interrupts import Tidy
from graphtap.recorder.process import collecting_less
from graphtap.replay.journal import Journal
from graphtap.replay.misses import Miss, diagnose, named, readable
from graphtap.replay.options import Options
from graphtap.replay.other_threads import OtherThreadsError
from graphtap.replay.plan import Failure, FixedSizesNeededError, vet
from graphtap.replay.trace import Trace
from graphtap.replay.turns import Turn
from graphtap.signals import is_interrupt, reraise_interrupt

MAX_TRACES = 32  # of one program, branches included. The least recently used go first
MAX_NODES = 200_000  # in all of them together
_CREDIT = 12.0  # how many recordings may follow one another with no hit between
_EARNED_BY_HIT, _EARNED_BY_MISS = 1 / 2, 1 / 2048
_PATIENCE = 8  # misses in a row, with no credit left, before the guards get a rest
_LONGEST_REST = 1024  # calls
_MAX_REASONS = 20

_Program = Callable[..., Any]
_Call = tuple[_Program, tuple[Any, ...], dict[str, Any]]

# Following a number in the program's state means swapping it for a tagged one, which one recording may do at a time.
_tagging: dict[None, Hints] = {}
os.register_at_fork(after_in_child=_tagging.clear)


class Site:
    def __init__(self, options: Options, *, pinned: bool = True, fewest_ops: int = 0) -> None:
        self.options, self.hints = options, Hints(options.dynamic)
        self.traces: list[Trace] = []  # the most recently used first; branches hang from these
        self.hits = self.recordings = self.plain_runs = 0
        self.misses: Counter[Miss] = Counter()
        self.refusals: Counter[Miss] = Counter()
        self.fallback: Callable[[_Program, tuple[Any, ...], dict[str, Any]], Any] = _run
        self.is_trivial = False  # it does too little to be worth a replay
        self._pinned, self._fewest_ops = pinned, fewest_ops
        self._credit, self._hits_counted = _CREDIT, 0
        # Calls until the next attempt to record, after a refusal. A whole program's next attempts follow
        # closely, since first calls often set things up; an inner frame has been run before.
        self._wait, self._next_wait = 0, 64 if fewest_ops else 0
        self._rest, self._next_rest, self._streak = 0, _PATIENCE, 0
        self._turn = Turn()  # is taken to record, and to replay once a trace updates shared state
        self._updates_state = False

    def call(self, program: _Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._rest:
            self._rest -= 1
            return self._plainly(program, args, kwargs)
        if self._updates_state and not self._turn.is_mine:
            return self._turn.run(self.call, program, args, kwargs)
        tried: list[Trace] = []
        failure = None
        for trace in (traces := self.traces):
            if (loaded := trace.guards(program, args, kwargs)) is None:
                continue
            journal = Journal()
            try:
                try:
                    outcome = trace.replay(journal, loaded, (program, args, kwargs), tried, trace.wiring)
                    if type(outcome) is Failure:
                        _undo(journal, outcome)
                finally:
                    _C.hold_interrupts(False)
                    journal.leave_mode()
            except BaseException as error:
                if is_interrupt(error):
                    journal.leave_mode()
                    Tidy(trace.recording.graph.mode).after(error)
                raise
            if type(outcome) is not Failure:
                self.hits += 1
                if trace is not traces[0]:
                    self.traces = [trace, *(other for other in self.traces if other is not trace)]
                return outcome
            if isinstance(outcome.error, OtherThreadsError):
                self._refused(outcome.error, wait=False)
                del outcome, loaded
                return self._plainly(program, args, kwargs)
            failure = _describe(outcome)
            del outcome, loaded
        return self._miss((program, args, kwargs), tried, failure)

    def disable(self) -> None:
        self._rest, self.fallback = sys.maxsize, _run

    @property
    def is_disabled(self) -> bool:
        return self._rest > _LONGEST_REST

    @property
    def is_out_of_credit(self) -> bool:
        return self._credit + (self.hits - self._hits_counted) * _EARNED_BY_HIT < 1

    def declines(self) -> bool:
        """Whether this call would only run the program. If so, it counts as having done that."""
        if not (self._rest or (self._wait and not self.traces)):
            return False
        self._rest, self._wait, self.plain_runs = max(self._rest - 1, 0), max(self._wait - 1, 0), self.plain_runs + 1
        return True

    def _plainly(self, program: _Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.plain_runs += 1
        self._credit += _EARNED_BY_MISS
        self._turn.give_up()
        return self.fallback(program, args, kwargs)

    def _miss(self, call: _Call, tried: list[Trace], failure: Miss | None) -> Any:
        if self.hits != self._hits_counted:
            self._credit += (self.hits - self._hits_counted) * _EARNED_BY_HIT
            self._hits_counted, self._streak, self._next_rest = self.hits, 0, _PATIENCE
        self._credit, self._streak = min(self._credit, _CREDIT), self._streak + 1
        if self._wait or self._credit < 1:
            self._wait = max(self._wait - 1, 0)
            if self.traces and self._streak > _PATIENCE:
                self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
            return self._plainly(*call)
        if obstacle := settings.obstacle():
            self._refused(NotReplayableError(obstacle, remedy=""), wait=False)
            return self._as_it_is(call)
        if self._turn.is_mine:
            return self._learn(call, tried, failure)
        if self._turn.is_taken:  # another thread is recording, perhaps the very trace that this call needs
            return self._turn.run(self.call, *call)
        return self._turn.run(self._learn, call, tried, failure)

    def _as_it_is(self, call: _Call) -> Any:
        self.plain_runs += 1
        self._turn.give_up()
        return _run(*call)

    def _learn(self, call: _Call, tried: list[Trace], failure: Miss | None) -> Any:
        miss, stale = (failure, None) if failure else diagnose([t.recording for t in self.traces[:4]], call, self.hints)
        self.traces = [trace for trace in self.traces if trace.recording is not stale]
        if miss:
            _count(self.misses, miss)
        hints = replace(self.hints, varying=set(self.hints.varying))  # other threads may learn more meanwhile
        try:
            if not hints.varying or _tagging.setdefault(None, hints) is hints:
                return self._record(call, tried, hints)
        finally:
            if _tagging.get(None) is hints:
                del _tagging[None]
        return self._as_it_is(call)

    def _record(self, call: _Call, tried: list[Trace], hints: Hints) -> Any:
        self._credit -= 1
        self.recordings += 1
        with Tidy(), collecting_less():  # until the monitor has let go of its objects
            seen = observe(*call, hints, self._pinned, self._turn.give_up)
        self.hints.keeps_autograd |= hints.keeps_autograd
        self.hints.has_warned |= hints.has_warned
        try:
            if seen.refusal:
                raise seen.refusal
            if seen.recording:
                vet(seen.recording)
                self._keep(seen.recording, tried)
        except FixedSizesNeededError as refusal:
            if self.hints.fixed_sizes:
                self._refused(refusal)
            self.hints.fixed_sizes = True
        except NotReplayableError as refusal:
            self._refused(refusal)
        return seen.result

    def _refused(self, refusal: NotReplayableError, wait: bool = True) -> None:
        _count(self.refusals, Miss(readable(refusal.cause), refusal.place, refusal.remedy))
        if wait:
            self._wait, self._next_wait = self._next_wait, 16 * self._next_wait + (self.recordings > 1)
        if self.options.fullgraph:
            self._wait = 0
            raise NotReplayableError(readable(refusal.cause), place=refusal.place, remedy=refusal.remedy) from None

    def _keep(self, recording: Recording, tried: list[Trace]) -> None:
        nodes = recording.graph.nodes
        if sum(node.target is not None for node in nodes) < self._fewest_ops:
            self.is_trivial = True
            return
        if len(nodes) > MAX_NODES:
            raise NotReplayableError(
                f"the program makes more than {MAX_NODES:,} calls", remedy="Compile its loop's body."
            )
        _forget_modules(nodes[_whole_modules_end(recording) if self.options.level == "module" else 0 :])
        trace = Trace(recording, self.options)
        self._updates_state |= recording.updates_state
        index, parent = max(((other.fork_for(trace), other) for other in tried), key=lambda p: p[0], default=(0, trace))
        if index and len(self.all_traces()) < MAX_TRACES:
            parent.attach(trace, index)
        else:
            self.traces = [trace, *self.traces]
        while len(self.traces) > 1 and not _fits(self.all_traces()):
            self.traces = self.traces[:-1]

    def all_traces(self) -> list[Trace]:
        return [kin for trace in self.traces for kin in trace.family()]


def _run(program: _Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _C.call_at_eager_depth(program, args, kwargs)


def _undo(journal: Journal, failure: Failure) -> None:
    _C.hold_interrupts(True)
    journal.undo()
    if failure.error:
        reraise_interrupt(failure.error)


def _fits(traces: list[Trace]) -> bool:
    return len(traces) <= MAX_TRACES and sum(len(trace.recording.graph.nodes) for trace in traces) <= MAX_NODES


def _count(reasons: Counter[Miss], reason: Miss) -> None:
    if reason in reasons or len(reasons) < _MAX_REASONS:
        reasons[reason] += 1


def _whole_modules_end(recording: Recording) -> int:
    """A module that is called again would repeat its own effects and draws, and miss the effects that are held back."""
    first = recording.effects[0].after - 1 if recording.effects else len(recording.graph.nodes)
    return 0 if recording.generators else max(first, 0)


def _forget_modules(nodes: list[Node]) -> None:
    """A module that was an argument must not live on in the trace."""
    for node in nodes:
        scope = node.scope
        while scope:
            scope.call, scope = None, scope.parent


def _describe(failure: Failure) -> Miss:
    node, error = failure.node, failure.error
    if isinstance(error, CheckFailedError):
        return Miss(
            "a size or value that the program depends on changed", error.place, "Each outcome gets a trace of its own."
        )
    if error:
        return Miss(f"{node.name if node else 'an op'} raised {type(error).__name__}", node and node.source)
    if node and node.kind == "check":
        value, expected = node.args
        if type(expected) is bool:
            return Miss(f"a condition is no longer {expected}", node.source, "Each outcome gets a trace of its own.")
        advice = "Python needs the value itself here, as range() or a key does, so each gets a trace of its own."
        return Miss(f"{named(value)} is no longer {show_leaf(expected)}", node.source, advice)
    return Miss(f"{node.name if node else 'a call'} gave a result of another form", node and node.source)
