"""Runs a program under the monitor, and lets a guide say which way each branch goes."""

from __future__ import annotations

import contextvars
import io
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from types import BuiltinMethodType, CodeType, FrameType, GeneratorType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from graphtap import _C
from graphtap.export import recapture, reference
from graphtap.export.flow import piles, relays
from graphtap.export.flow.paths import Variable
from graphtap.export.flow.piles import Join
from graphtap.export.flow.snapshots import Name, Snapshot, Walker, range_name
from graphtap.export.flow.undoing import Journal, is_silenced
from graphtap.export.interface import Interface
from graphtap.export.numbers import READS
from graphtap.export.reference import Case
from graphtap.frames import cpython, watch
from graphtap.graph import Graph, Node, Source, Value, Varies
from graphtap.graph.modes import current_mode
from graphtap.graph.signatures import short_name
from graphtap.graph.targets import set_data
from graphtap.monitor import Hints, callees
from graphtap.monitor.context import Call, Context
from graphtap.monitor.session import capture_under
from graphtap.monitor.state import kinds
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.numbers import Numbers, Pending
from graphtap.monitor.state.steps import Step
from graphtap.monitor.state.updates import Updates
from graphtap.recorder import Recorder, extensions
from graphtap.recorder.session import declare_program
from graphtap.runtime.interrupts import RestoreOnInterrupt

Line = tuple[str, int]
DATA, STATE = "data", "state"  # among a number's origins: a tensor's contents, and a counter

_OWN_GENERATOR = "the program uses a random generator of its own"
_INDEXED = (list, tuple, nn.ModuleList, nn.Sequential, nn.ParameterList)
_STATELESS = (bool, next, getattr, len, math.isnan, math.isinf, math.isfinite, *READS)
_STATELESS += tuple(getattr(operator, name) for name in "lt le gt ge eq ne not_ truth".split())


class Halt(BaseException):
    """Ends a run early. With a reason, the arm that it was in cannot be explored."""


class Guide(Protocol):
    held: dict[int, object]
    piled: dict[object, Join]  # for a line whose list is piled, how
    varying: set[str]  # the paths of counters, and of other numbers that each call changes

    def opens(self, line: Line | None, origins: frozenset[object]) -> bool:
        """Whether a check on this line is to be a branch."""

    def is_widened(self, name: Name) -> bool:
        """Whether the number or the shape of this name is taken to vary."""

    def fixes(self, origins: frozenset[object]) -> None:
        """The program needs the very value of a number."""

    def joins(self, lines: list[object], join: Join) -> None:
        """The program joins a list that a loop has filled on these lines."""

    def needs_lists(self) -> None:
        """The program does something with a list that it cannot do with a pile."""

    def choose(self, run: Run, snapshot: Snapshot, predicate: Value) -> bool:
        """The outcome of a branch."""

    def allows(self, line: Line | None) -> bool:
        """Whether the program may do something on this line that cannot be undone."""


def line_of(source: Source | None) -> Line | None:
    return source[:2] if source else None


class _Numbers(Numbers):
    def __init__(self, recorder: Recorder, run: Run) -> None:
        super().__init__(recorder)
        self._run = run

    def tag(self, value: Value) -> object:
        if type(value.sample) in (bool, np.bool_):
            return self._run.decide(value)
        return super().tag(value)

    def stand_in(self, value: Value, sample: object) -> object:
        """A followed number for `value`, though it is equal to `sample`."""
        number = super().tag(replace(value, sample=sample))
        self.followed[id(number)] = value
        return number


class _Builder(RecordingBuilder):
    """Hears of each effect, and of each thing that the monitor cannot follow, before it happens."""

    def __init__(self, recorder: Recorder, hints: Hints, root: FrameType, run: Run) -> None:
        super().__init__(recorder, hints, False, root)
        self.numbers = _Numbers(recorder, run)
        self.updates = Updates(self.numbers)
        self._run = run

    def refuse(self, cause: str, remedy: str = "") -> None:
        self._run.require_allowed(cause)

    def track_by_identity(self, thing: object, path: str) -> None:
        self._run.journal.note_array(thing)
        super().track_by_identity(thing, path)

    def track_by_source(self, thing: Any, step: Step, path: str, by_identity: bool) -> None:
        self._run.journal.note_array(thing)
        super().track_by_source(thing, step, path, by_identity)

    def effect(self, function: Callable[..., object], *args: object, **kwargs: object) -> None:
        tracked = self.tracked.get(id(args[0])) if args else None
        if not (
            is_silenced(function, args, kwargs) or self._run.journal.note(function, args, tracked)
        ):
            name = getattr(function, "__name__", "a function").strip("_")
            self.refuse(f"the program calls {name}, which cannot be undone")
        super().effect(function, *args, **kwargs)


class _Monitor(recapture.Exporting):
    def __init__(self, context: Context, run: Run, is_exporting: bool) -> None:
        super().__init__(context)
        self._run, self.is_exporting = run, is_exporting
        # By the id of a frame, the operands of its latest call, if C code may keep state for it.
        self.in_c: dict[int, tuple[int, object]] = {}
        self._appends = piles.Appends()

    def classify(self, code: CodeType) -> int:
        if code in relays.CODE:
            return watch.FRAMES | watch.INSTRUCTIONS | watch.RELAYED
        return super().classify(code)

    def fail(self, error: Exception) -> None:
        raise Halt(f"graphtap cannot follow the program, with {error!r}")

    def _note_operands(self, is_in_c: bool, operands: object) -> None:
        frame = _watched_frames(self.builder.root, 1)[0]
        self.in_c[id(frame)] = (frame.f_lasti if is_in_c else -1), operands if is_in_c else None

    def call(self, call: Call) -> Pending:
        if call.is_direct:
            self._note_operands(not _hands_on(call.function), call.values)
        if _is_drawn_in_python(call.function):
            self.builder.refuse("the program draws a random number in Python")
        if _has_own_generator(call.values):
            self.builder.refuse(_OWN_GENERATOR)
        if call.is_direct and (relay := self._relay(call)):
            self._note_operands(False, None)
            _C.replace_callee(relay)
            return None
        if self._run.guide.piled and not callees.is_watched_python(call.function):
            self._require_lists(*call.values)
        if call.is_direct and not call.kwargs and (counter := self._counter(call)):
            _C.replace_callee(lambda *_: counter)
            return None
        return super().call(call)

    def _relay(self, call: Call) -> Callable[..., object] | None:
        guide, first = self._run.guide, call.args[0] if call.args else None
        if call.function is sum and type(first) is GeneratorType:
            return relays.summed
        if piles.appends_tensor(call) and id(first) not in self.builder.tracked:
            if self._is_in_relay():
                return None
            join = guide.piled.get(self._run.line())
            if join and all(pile.join == join for pile in piles.piles_in(first)):
                return partial(relays.piled, join)
            self._appends.note(first, self._run.line(), self._run.segments)
        elif join := piles.join_of(call):
            if {pile.join for pile in piles.piles_in(first)} == {join}:
                return lambda *_, **__: relays.joined(join, first)
            self._run.halt_by(partial(guide.joins, self._appends.lines_in_loops(first), join))
        return None

    def _is_in_for(self) -> bool:
        """As opposed to unpacking, which fixes a length anyway."""
        frame = _watched_frames(self.builder.root, 1)[0]
        return cpython.instruction_at(frame.f_code, frame.f_lasti)[0].opname == "GET_ITER"

    def _is_in_relay(self) -> bool:
        return _watched_frames(self.builder.root, 1)[0].f_code in relays.CODE

    def _require_lists(self, *things: object) -> None:
        """The program is about to count or to read their items."""
        if self._run.guide.piled and any(map(piles.piles_in, things)) and not self._is_in_relay():
            self._run.halt_by(self._run.guide.needs_lists)

    def _counter(self, call: Call) -> object:
        """What a `for` goes through in place of a range whose ends or steps are followed."""
        if call.function not in (range, itertools.count) or {*map(type, call.args)} - {int}:
            return None
        frame = _watched_frames(self.builder.root, 1)[0]
        following = cpython.instruction_at(frame.f_code, frame.f_lasti)[1]
        if not following or following.opname != "GET_ITER":
            return None
        if call.function is range and 1 <= len(call.args) <= 3:
            ends: Any = (0, *call.args) if len(call.args) == 1 else call.args
            start, stop, step = [*ends, 1][:3]
            is_open = any(map(self._run.opens, (start, stop)))
            name = range_name(frame.f_code, range(start, stop, step or 1))
        elif call.function is itertools.count and len(call.args) <= 2:
            start = call.args[0] if call.args else 0
            stop, step = None, call.args[1] if len(call.args) == 2 else 1
            is_open, name = True, (itertools.count, frame.f_code)
        else:
            return None
        is_widened = self._run.guide.is_widened(name)
        if not step or not (is_open or is_widened):
            return None
        self.numbers.specialise(step)
        is_fixed = not self.numbers.among((start, stop))
        has_first = stop is not None and is_fixed and bool(range(start, stop, step))
        if is_widened and id(start) not in self.numbers.followed:
            start = self._run.follow(start, name)
        return relays.counted(start, stop, step, has_first)

    def on_load_item(self, _: int, container: Any, key: object) -> Pending:
        if type(key) is not int or key != -1:
            self._require_lists(container)
        if type(container) is dict:
            is_indexed = bool(container) and all(type(each) is int for each in container)
        else:
            is_indexed = isinstance(container, _INDEXED) and not isinstance(container, torch.Size)
        if is_indexed and self._run.opens(key, is_index=True):
            _C.replace_operand(1, relays.Picker(container))
            return None
        return super().on_load_item(_, container, key)

    def on_load_slice(self, _: int, container: object, start: object, stop: object) -> Pending:
        self._require_lists(container)
        return super().on_load_slice(_, container, start, stop)

    def on_store_item(self, _: int, item: object, container: object, key: object) -> Pending:
        self._require_lists(container)
        return super().on_store_item(_, item, container, key)

    def on_delete_item(self, _: int, container: object, key: object) -> Pending:
        self._require_lists(container)
        return super().on_delete_item(_, container, key)

    def on_iterate(self, _: int, thing: Any) -> None:
        self._require_lists(thing)
        if self._run.has_open_length(thing) and self._is_in_for():
            _C.replace_operand(0, relays.rows(thing))
        else:
            super().on_iterate(_, thing)

    def on_truth(self, _: int, thing: Any) -> bool | None:
        value = self.numbers.followed.get(id(thing))
        if value is None or type(thing) not in (int, float):
            return super().on_truth(_, thing)
        outcome = self.numbers.result(self.builder.recorder.compute(bool, (thing,), bool(thing)))
        if outcome is not None and outcome != bool(thing):
            _C.replace_operand(0, self._run.numbers.stand_in(value, type(thing)(outcome)))
        return None

    def on_contains(self, _: int, key: object, container: object) -> Pending:
        self._note_operands(
            isinstance(key, Tensor) and type(container) in _INDEXED, (key, container)
        )
        return super().on_contains(_, key, container)

    def on_compare(self, index: int, left: object, right: object) -> Pending:
        is_in_c = isinstance(left, list | tuple | dict) and not self.numbers.among((left, right))
        self._note_operands(is_in_c, (left, right))
        return super().on_compare(index, left, right)


class Run:
    def __init__(self, interface: Interface, guide: Guide) -> None:
        self.graph, self.journal, self.guide = Graph(), Journal(), guide
        self._interface, self._recorder = interface, Recorder(self.graph)
        self._origins: dict[Value, frozenset[object]] = {}
        self._halt: Halt | None = None
        self.segments = 0  # how many have begun

    def start(self, case: Case) -> None:
        """Raises what the program does, or `Halt`. Either way the user's state is as before."""
        interface, program = self._interface, self._interface.graph.program
        assert program is not None
        dims = {name: value.dims for name, value in interface.inputs.items() if any(value.dims)}
        hints = Hints(dims, set(self.guide.varying))
        self.builder = _Builder(self._recorder, hints, sys._getframe(), self)
        self._context = Context(self.builder)
        self._monitor = _Monitor(self._context, self, interface.is_told_of_export)
        self._journal_tensors()
        declare_program(self._recorder, program)
        recapture.track_roots(self.builder, interface)
        args, kwargs, _ = reference.arguments_for(interface, case)
        try:
            with (
                RestoreOnInterrupt(),
                reference.in_mode_of(interface),
                torch.set_grad_enabled(interface.graph.mode.grad),
                torch.random.fork_rng(),
                redirect_stdout(io.StringIO()),
            ):
                torch.manual_seed(reference.SEED)
                contextvars.copy_context().run(capture_under, self._monitor, program, args, kwargs)
            self._require_same_arrays()
        finally:
            self.journal.undo()
        if self._halt:  # the program has caught it
            raise self._halt

    def _journal_tensors(self) -> None:
        observer: Any = self._context.tensors
        writes, arguments, calling = observer.writes, observer.arguments, observer.calling
        given: list[Any] = []

        def before_write(tensor: Tensor) -> None:
            if self._recorder.entry(tensor).value.root.node.kind in ("parameter", "constant"):
                self.journal.note_tensor(tensor)
            writes(tensor)

        def with_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            given[:] = args[:1]
            if _has_own_generator(kwargs.values()):
                self.require_allowed(_OWN_GENERATOR)
            arguments(args, kwargs)

        def before_call(target: Any) -> None:
            if target is set_data or target == Tensor.data.__set__:  # type: ignore[attr-defined]
                before_write(given[0])
            if extensions.is_extension(target):  # its code may crash on what a check kept from it
                self.require_allowed(f"the program calls the extension {short_name(target)}")
            calling(target)

        observer.writes, observer.arguments, observer.calling = (
            before_write,
            with_arguments,
            before_call,
        )

    @property
    def numbers(self) -> _Numbers:
        assert isinstance(self.builder.numbers, _Numbers)
        return self.builder.numbers

    @property
    def has_failed(self) -> bool:
        """Whether the recorder has."""
        return self._recorder.stopped

    def line(self) -> Line | None:
        return line_of(self._recorder.scopes.source())

    def require_allowed(self, cause: str) -> None:
        if not self._halt and not self.guide.allows(self.line()):
            self._halt = Halt(cause)
            raise self._halt

    def halt_by(self, step: Callable[[], None]) -> None:
        """Takes a step that may raise `Halt`, which the program could catch."""
        try:
            step()
        except Halt as halt:
            self._halt = self._halt or halt
            raise

    def _require_same_arrays(self) -> None:
        """A snapshot knows an array from before the call only by its identity."""
        if self.journal.changed_arrays():
            raise Halt("the program writes to a numpy array that outlives the call")

    # Numbers

    def origins(self, value: Value) -> frozenset[object]:
        """What a number was computed from: `DATA`, `STATE`, and the names of widened numbers."""
        if value not in self._origins:
            node = value.node
            numbers = [each for each in node.inputs if not each.is_tensor]
            found = frozenset().union(*map(self.origins, numbers))
            if node.kind == "input":
                found |= {STATE}
            self._origins[value] = found | {DATA} if node.target in READS else found
        return self._origins[value]

    def follow(self, number: object, name: Name) -> Any:
        value = self._recorder.compute(type(number), (number,), number, Varies.WITH_DATA)
        self._origins[value] = frozenset([name])
        return self.numbers.tag(value)

    def opens(self, thing: object, is_index: bool = False) -> bool:
        """Whether this is an int whose every value is to be explored."""
        if self._halt or self._recorder.open:
            return False
        if isinstance(thing, Tensor):
            with torch._C.DisableTorchFunction():
                is_int = thing.numel() == 1 and not thing.is_floating_point()
            return is_int and self.guide.opens(self.line(), frozenset([DATA]))
        value = self.numbers.followed.get(id(thing))
        if value is None or type(thing) is not int:
            return False
        if is_index:
            self.guide.fixes(self.origins(value))
        return self.guide.opens(self.line(), self.origins(value))

    def has_open_length(self, thing: object) -> bool:
        """Whether this is a tensor whose rows are to be gone through in a loop."""
        entry = self._recorder.tracker.entry(thing) if type(thing) is Tensor else None
        if self._halt or self._recorder.open or entry is None or not entry.value.shape:
            return False
        return bool(entry.value.varies) and self.guide.opens(self.line(), frozenset())

    # Branches

    def decide(self, predicate: Value) -> object:
        """What the program gets for a bool, or None to have it checked."""
        if self._halt or self._recorder.open or self._recorder.scopes.phase != "forward":
            return None
        frames = _watched_frames(self.builder.root)[::-1]
        origins = self.origins(predicate)
        if frames[-1].f_code not in relays.CODE and not self.guide.opens(self.line(), origins):
            return None
        try:
            self._require_same_arrays()
            outcome = self.guide.choose(self, self._snapshot(frames), predicate)
        except Halt as halt:
            self._halt = halt
            raise
        return type(predicate.sample)(outcome)

    def _snapshot(self, frames: list[FrameType]) -> Snapshot:
        place = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        walker = Walker(self.builder, partial(self._widen, place), self.guide.held)
        snapshot = walker.snapshot
        snapshot.form += [place, current_mode()]
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for depth, frame in enumerate(frames):
                walker.frame(frame, (depth,))
                offset, operands = self._monitor.in_c.get(id(frame), (-1, None))
                if offset == frame.f_lasti:
                    walker.visit(operands, (depth, "operands"))
                    snapshot.is_whole = False
            for key, written in sorted(self.journal.places.items(), key=lambda pair: repr(pair[0])):
                walker.written(key, written, self._is_counter)
        return snapshot

    def _is_counter(self, thing: object) -> bool:
        value = self.numbers.followed.get(id(thing))
        return value is not None and STATE in self.origins(value)

    def _widen(self, place: object, name: Name, thing: Any) -> object:
        if not self.guide.is_widened(name := (place, name)):
            return None
        if not isinstance(thing, Tensor):
            return self.follow(thing, name)
        value = self._recorder.entry(thing).value
        value.varies = max(value.varies, Varies.WITH_DATA)
        return None

    def values_in(self, snapshot: Snapshot) -> dict[Variable, Value]:
        tensors = snapshot.tensors.items()
        return {name: self._recorder.entry(t).value for name, t in tensors} | snapshot.numbers

    def begin_segment(self, snapshot: Snapshot) -> dict[Variable, Value]:
        """Gives each tensor a new value, by which alone the calls that follow can know it."""
        self.segments += 1
        self._context.calls.answers.forget_sizes()
        for tensor in snapshot.tensors.values():
            entry, node = self._recorder.entry(tensor), Node("variable", "op", torch.detach)
            old = entry.value
            entry.value = node.result = replace(
                old, node=node, same=old.first, base=old.root, dims=()
            )
            node.outputs = (node.result,)
        return self.values_in(snapshot)


def _watched_frames(root: FrameType, limit: int | None = None) -> list[FrameType]:
    """Those of the program, from the innermost."""
    found: list[FrameType] = []
    frame = sys._getframe().f_back
    while frame and frame is not root and len(found) != limit:
        code = frame.f_code
        is_ours = watch.origin(code.co_filename) is watch.Origin.GRAPHTAP
        is_relay = code in relays.CODE or code in watch.RELAYS
        if is_relay or (not is_ours and (found or not callees.is_sealed(code))):
            found.append(frame)
        frame = frame.f_back
    return found


def _hands_on(function: Any) -> bool:
    """Whether a call of it keeps no state in C while Python runs, or while a bool is read."""
    function = function.func if type(function) is partial else function
    if type(function) is BuiltinMethodType and isinstance(function.__self__, Tensor):
        return True
    if any(function is each for each in _STATELESS) or callees.is_watched_python(function):
        return True
    method = _C.type_attribute(type(function), "__call__")
    return kinds.is_python(getattr(function, "__func__", function)) or kinds.is_python(method)


def _has_own_generator(arguments: Iterable[object]) -> bool:
    generators = (each for each in arguments if isinstance(each, torch.Generator))
    return any(each is not torch.default_generator for each in generators)


def _is_drawn_in_python(function: Any) -> bool:
    owner = getattr(function, "__objclass__", None) or type(getattr(function, "__self__", None))
    return str(getattr(owner, "__module__", "")).startswith(("numpy.random", "random", "_random"))
