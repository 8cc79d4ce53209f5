"""Joins steps that hand a tensor on element by element: first loops with loops, then loops with library kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from .alignment import align
from .expressions import load
from .sizes import hint, memory_order
from .steps import Call, Commit, Library, Loop, Place, Statement, Step
from .values import Buffer, View

# Longer loops run out of registers, and take the compiler more than linear time.
STATEMENT_LIMIT = 80
# A loop is not put off past other work if it would keep more than this many large temporaries waiting.
WAITING_LIMIT, LARGE = 3, 1 << 14


def fuse(steps: Sequence[Step]) -> list[Step]:
    return _join(_join(steps, _join_loops), _join_epilogue)


@dataclass(eq=False)
class _Group:
    step: Step
    position: int
    needs: set[_Group] = field(default_factory=set)
    users: set[_Group] = field(default_factory=set)
    merged_into: _Group | None = None

    def current(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    def absorb(self, other: _Group, step: Step, position: int) -> None:
        for group in other.needs:
            group.users.discard(other)
            group.users.add(self)
        for group in other.users:
            group.needs.discard(other)
            group.needs.add(self)
        self.needs, self.users = (self.needs | other.needs) - {self, other}, (self.users | other.users) - {self, other}
        self.step, self.position, other.merged_into = step, position, self


def _join(steps: Sequence[Step], join: Callable[[Step, Loop], Step | None]) -> list[Step]:
    groups: list[_Group] = []
    writers: dict[Place, list[_Group]] = defaultdict(list)
    input_readers: dict[Place, list[_Group]] = defaultdict(list)
    commits: list[_Group] = []
    last_heavy = last_effect = -1
    for position, step in enumerate(steps):
        group = _Group(step, position)
        needs = [writer for place in step.reads for writer in writers[place]]
        for place in (place for place in step.writes if place.input is not None):
            needs += input_readers[place] + writers[place] + commits
        if isinstance(step, Commit):
            needs, commits = [other for other in groups if other.step.can_fail], [group]
        group.needs = {other.current() for other in needs}
        for other in group.needs:
            other.users.add(group)
        for place in step.writes:
            writers[place].append(group)
        for place in (place for place in step.reads if place.input is not None):
            input_readers[place].append(group)
        groups.append(group)
        _gather_producers(group, join, last_heavy, last_effect)
        last_heavy = position if isinstance(step, Library | Call) else last_heavy
        last_effect = position if isinstance(step, Call) and step.effect else last_effect
    return [group.step for group in sorted(groups, key=lambda group: group.position) if not group.merged_into]


def _gather_producers(
    group: _Group, join: Callable[[Step, Loop], Step | None], last_heavy: int, last_effect: int
) -> None:
    tried: set[_Group] = set()
    while isinstance(group.step, Loop) and group.needs - tried:
        producer = max(group.needs - tried, key=lambda other: other.position)
        tried.add(producer)
        if all(other.position <= producer.position for other in group.needs):
            position = producer.position
        elif producer.position < last_heavy < group.position and _holds_much(producer.step):
            continue
        elif producer.position < last_effect and producer.step.can_fail:
            continue  # eager would raise before that effect
        elif all(user.position >= group.position for user in producer.users):
            position = group.position
        else:
            continue
        step = join(producer.step, group.step)
        if step is not None:
            group.absorb(producer, step, position)


def _holds_much(step: Step) -> bool:
    outside = {x for x in step.reads if isinstance(x, Buffer) and x.input is None and not x.recipe} - set(step.writes)
    return sum(hint(buffer.view.numel) >= LARGE for buffer in outside) > WAITING_LIMIT


def _join_loops(producer: Step, consumer: Loop) -> Loop | None:
    if not isinstance(producer, Loop) or len(producer.statements) + len(consumer.statements) > STATEMENT_LIMIT:
        return None
    outputs = {statement.output.buffer: statement.output for statement in producer.statements}
    reads = [view for s in consumer.statements for view in s.sources.values() if view.buffer in outputs]
    if not reads:
        return None
    read = min(reads, key=lambda view: view.strides.count(0))
    aligned = align(producer, outputs[read.buffer], consumer, read)
    if aligned is None or not _agree(*aligned):
        return None
    loop = Loop(aligned[0].shape, aligned[0].reduced, aligned[0].statements + aligned[1].statements)
    return None if loop.writes_input and (any(loop.reduced) or loop.can_fail) else loop


def _agree(producer: Loop, consumer: Loop) -> bool:
    """Whether each reads of the other's outputs only the element that is written at the same position."""
    for writer, reader in ((producer, consumer), (consumer, producer)):
        outputs: dict[Buffer, set[View]] = defaultdict(set)
        for statement in writer.statements:
            outputs[statement.output.buffer].add(statement.output)
        for statement in reader.statements:
            for view in (view for view in statement.sources.values() if view.buffer in outputs):
                if view.buffer in statement.scattered or view not in outputs[view.buffer]:
                    return False
    return True


def _join_epilogue(producer: Step, consumer: Loop) -> Library | None:
    if not isinstance(producer, Library) or producer.result is None or not _suits_epilogue(consumer):
        return None
    matrix = producer.result
    start = producer.epilogue or _computing(matrix)
    joined = _join_loops(start, consumer)
    if joined is None or any(buffer is not matrix.buffer and buffer in consumer.reads for buffer in _side(producer)):
        return None
    epilogue = _as_matrix(joined, matrix)
    return replace(producer, epilogue=epilogue) if epilogue else None


def _side(library: Library) -> list[Buffer]:
    return [view.buffer for name in library.outputs if isinstance(view := library.arguments[name], View)]


def _suits_epilogue(loop: Loop) -> bool:
    if any(loop.reduced) or loop.can_fail or loop.writes_input:
        return False
    return all(node.dtype in (torch.float32, torch.bool) for s in loop.statements for node in s.expr.walk())


def _computing(matrix: View) -> Loop:
    """A loop whose one statement stands for the library's kernel."""
    statement = replace(Statement.of(matrix, load(matrix), matrix.shape), sources={})
    return Loop(matrix.shape, (False, False), [statement]).simplified((0, 1))


def _as_matrix(loop: Loop, matrix: View) -> Loop | None:
    """The loop over the matrix's rows and columns, if every view moves evenly along each."""
    loop = loop.simplified(memory_order(loop.statements[0].output.strides))
    spread = [dim for dim, n in enumerate(matrix.shape) if n != 1]
    if len(loop.shape) == 2 and loop.shape == matrix.shape:
        return loop
    if len(loop.shape) > 1 or not spread:
        return None
    steps = (matrix.shape[1] if 0 in spread else 0, 1)
    return loop.reindexed(matrix.shape, (False, False), lambda strides: (strides[0] * step for step in steps))
