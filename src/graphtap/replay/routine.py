"""Assembles Steps into a routine that csrc/routine.cpp runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.graph import Value
from graphtap.monitor.rebuild import finished
from graphtap.monitor.state.steps import ANYTHING, Step

Registers = Callable[[object], object]  # from an operand to what it held when the routine failed
OnFailure = Callable[[Step, BaseException | None, Registers], object]


def resolve(operand: object, bindings: Mapping[Value, object]) -> object:
    """The Step or constant that a Value stands for. Any other operand is itself."""
    if type(operand) is not Value:
        return operand
    for value in (operand, operand.same):
        if value is not None and value in bindings:
            return bindings[value]
    raise NotReplayableError(f"{operand.name} is needed before it is computed")


def assemble(
    inputs: Sequence[Step],
    steps: Iterable[Step],
    result: object,
    on_failure: OnFailure,
    bindings: Mapping[Value, object] | None = None,
    kept: Mapping[Step, Sequence[object]] | None = None,
) -> _C.Routine:
    """Steps that are only mentioned as arguments run just before their first user.

    A register is cleared after its last use. `kept` names operands that must last until a given
    step.
    """
    bound, kept = bindings or {}, kept or {}
    calls = _in_order([*steps, Step(_C.make_tuple, (result,))], set(inputs), bound)
    returned = calls.pop()[1][0]
    last_use = {arg: step for step, args in calls for arg in args if type(arg) is Step}
    position = {step: index for index, (step, _) in enumerate(calls)}
    for step, operands in kept.items():
        for arg in (resolve(operand, bound) for operand in operands):
            if type(arg) is Step and position[step] > position.get(
                last_use.get(arg, inputs[0]), -1
            ):
                last_use[arg] = step
    registers = {step: index for index, step in enumerate(inputs)}
    for step, _ in calls:
        if step in last_use or step is returned:
            registers[step] = len(registers)
    constants: list[object] = []

    def operand(arg: object) -> int:
        if type(arg) is Step:
            return registers[arg]
        constants.append(arg)
        return -len(constants)

    released: dict[Step, list[int]] = {}
    for arg, step in last_use.items():
        if arg is not returned:
            released.setdefault(step, []).append(registers[arg])

    def row(step: Step, args: list[object]) -> tuple[object, ...]:
        places = (
            tuple(map(operand, args)),
            step.keywords,
            registers.get(step, -1),
            tuple(released.get(step, ())),
        )
        return step.function, *places, () if step.expected is ANYTHING else (step.expected,)

    grouped = _grouped(calls)
    groups = tuple((tuple(row(*call) for call in group), watched) for watched, group in grouped)
    owners = [step for _, group in grouped for step, _ in group]

    def fail(index: int, error: BaseException | None, held: list[object]) -> object:
        def read(wanted: object) -> object:
            arg = resolve(wanted, bound)
            return (
                arg
                if type(arg) is not Step
                else held[registers[arg]]
                if arg in registers
                else _C.MISSING
            )

        return on_failure(owners[index], error, read)

    answer = operand(returned)
    return _C.Routine(groups, tuple(constants), len(inputs), len(registers), answer, fail)


def apply_anyway(steps: list[Step], read: Registers) -> None:
    """Run steps after a routine has failed, as far as what they need had been computed."""
    done: dict[Step, object] = {}

    def run(operand: object) -> object:
        found = done.get(operand, read(operand)) if type(operand) is Step else read(operand)
        if found is _C.MISSING and type(operand) is Step and operand not in done:
            args = list(map(run, operand.args))
            split = len(args) - len(operand.keywords)
            if not any(
                arg is _C.MISSING for arg in (args[:1] if operand.function is finished else args)
            ):
                found = operand.function(*args[:split], **dict(zip(operand.keywords, args[split:])))
            done[operand] = found
        return found

    for step in steps:
        run(step)


def in_order(
    steps: list[Step], inputs: Sequence[Step], bindings: Mapping[Value, object]
) -> list[Step]:
    """The steps, with those that they mention."""
    return [step for step, _ in _in_order(steps, set(inputs), bindings)]


_Call = tuple[Step, list[object]]


def _in_order(steps: list[Step], done: set[Step], bindings: Mapping[Value, object]) -> list[_Call]:
    calls: list[_Call] = []
    pending = steps[::-1]
    while pending:
        step = pending[-1]
        if step in done:
            pending.pop()
            continue
        args = [resolve(arg, bindings) if type(arg) is Value else arg for arg in step.args]
        if waiting := [arg for arg in args if type(arg) is Step and arg not in done]:
            pending += waiting[::-1]
        else:
            done.add(pending.pop())
            calls.append((step, args))
    return calls


def _grouped(calls: list[_Call]) -> list[tuple[object, list[_Call]]]:
    """Guards on one dict or class stand together, where the first of them stood, so that one
    version covers them.
    """
    groups: dict[int, tuple[object, list[_Call]]] = {}
    for call in calls:
        watch = call[0].watch
        groups.setdefault(id(call[0] if watch is None else watch), (watch, []))[1].append(call)
    return list(groups.values())
