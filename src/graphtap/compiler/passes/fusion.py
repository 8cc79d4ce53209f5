"""Fuses producers with elementwise consumers: loops with loops, then loops with library calls."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from graphtap.compiler.ir.expressions import load
from graphtap.compiler.ir.operations import (
    Commit,
    HostCall,
    LibraryCall,
    Loop,
    Operation,
    Place,
    Procedure,
    Statement,
)
from graphtap.compiler.ir.sizes import hint, memory_order
from graphtap.compiler.ir.values import Buffer, View
from graphtap.compiler.passes.alignment import align
from graphtap.compiler.target import FusionLimits

# Gives the fusion of a producer with a loop that reads its result, or None.
_Join: TypeAlias = Callable[[Operation, Loop, FusionLimits], Operation | None]

# A loop that adds this many elements to memory does not move up past more than FAR heavy calls.
LARGE_GROWTH, FAR = 1 << 15, 4


def fuse(procedure: Procedure, limits: FusionLimits) -> Procedure:
    operations = _join(procedure.operations, _join_loops, limits)
    return replace(procedure, operations=_join(operations, _join_epilogue, limits))


@dataclass(eq=False)
class _Group:
    operation: Operation
    position: int
    needs: set[_Group] = field(default_factory=set)
    users: set[_Group] = field(default_factory=set)
    merged_into: _Group | None = None

    def current(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    def absorb(self, other: _Group, operation: Operation, position: int) -> None:
        for group in other.needs:
            group.users.discard(other)
            group.users.add(self)
        for group in other.users:
            group.needs.discard(other)
            group.needs.add(self)
        self.needs = (self.needs | other.needs) - {self, other}
        self.users = (self.users | other.users) - {self, other}
        self.operation, self.position, other.merged_into = operation, position, self


def _join(operations: Sequence[Operation], join: _Join, limits: FusionLimits) -> list[Operation]:
    groups: list[_Group] = []
    writers: dict[Place, list[_Group]] = defaultdict(list)
    input_readers: dict[Place, list[_Group]] = defaultdict(list)
    commits: list[_Group] = []
    last_heavy = last_effect = -1
    earliest = _earliest_positions(operations)
    for position, operation in enumerate(operations):
        group = _Group(operation, position)
        needs = [writer for place in operation.reads for writer in writers[place]]
        for place in (place for place in operation.writes if place.input is not None):
            needs += input_readers[place] + writers[place] + commits
        if isinstance(operation, Commit):
            needs, commits = [other for other in groups if other.operation.can_fail], [group]
        group.needs = {other.current() for other in needs}
        for other in group.needs:
            other.users.add(group)
        for place in operation.writes:
            writers[place].append(group)
        for place in (place for place in operation.reads if place.input is not None):
            input_readers[place].append(group)
        groups.append(group)
        _gather_producers(group, join, limits, last_heavy, last_effect, earliest[position])
        if isinstance(operation, LibraryCall | HostCall):
            last_heavy = position
        if isinstance(operation, HostCall) and operation.effect:
            last_effect = position
    remaining = [group for group in groups if not group.merged_into]
    return [group.operation for group in sorted(remaining, key=lambda group: group.position)]


def _earliest_positions(operations: Sequence[Operation]) -> list[int]:
    """How far each may move up to join a producer.

    One whose results are larger than the operands that it frees stays near its place. Otherwise
    what backward computes from saved tensors would be computed, and kept, from forward on.
    """
    last_reads = {place: n for n, operation in enumerate(operations) for place in operation.reads}
    heavy: list[int] = []
    earliest: list[int] = []
    for position, operation in enumerate(operations):
        is_held_back = False
        if len(heavy) > FAR and isinstance(operation, Loop):
            reads, writes = set(operation.reads), set(operation.writes)
            spent = {x for x in reads if last_reads[x] == position}
            is_held_back = _elements(writes - spent) - _elements(spent - writes) >= LARGE_GROWTH
        earliest.append(heavy[-FAR - 1] if is_held_back else 0)
        if isinstance(operation, LibraryCall | HostCall):
            heavy.append(position)
    return earliest


def _elements(places: set[Place]) -> int:
    """Of those that are neither inputs nor constants."""
    buffers = (x for x in places if isinstance(x, Buffer) and x.input is None and not x.recipe)
    return sum(hint(buffer.view.numel) for buffer in buffers)


def _gather_producers(
    group: _Group,
    join: _Join,
    limits: FusionLimits,
    last_heavy: int,
    last_effect: int,
    earliest: int,
) -> None:
    """Tries to absorb each group that it needs, the latest first."""

    def can_wait(producer: _Group) -> bool:
        """Whether it may run as late as the group does."""
        passes_heavy_call = producer.position < last_heavy < group.position
        if passes_heavy_call and _holds_much(producer.operation, limits):
            return False
        if producer.position < last_effect and producer.operation.can_fail:
            return False  # eager would raise before that effect
        return all(user.position >= group.position for user in producer.users)

    # No two groups have the same position, so the heap never compares groups.
    candidates = [(-producer.position, producer) for producer in group.needs]
    heapq.heapify(candidates)
    latest_refused = -1
    while candidates and isinstance(group.operation, Loop):
        _, producer = heapq.heappop(candidates)
        is_latest = producer.position > latest_refused and producer.position >= earliest
        can_meet = is_latest or can_wait(producer)
        operation = join(producer.operation, group.operation, limits) if can_meet else None
        if operation is None:
            latest_refused = max(latest_refused, producer.position)
            continue
        for other in producer.needs - group.needs - {group}:
            heapq.heappush(candidates, (-other.position, other))
        group.absorb(producer, operation, producer.position if is_latest else group.position)


def _holds_much(operation: Operation, limits: FusionLimits) -> bool:
    """Whether delaying it would keep many large temporaries alive."""
    buffers = {place for place in operation.reads if isinstance(place, Buffer)}
    temporaries = {x for x in buffers if x.input is None and not x.recipe} - set(operation.writes)
    large = [x for x in temporaries if hint(x.view.numel) >= limits.large_buffer]
    return len(large) > limits.waiting_buffers


def _join_loops(producer: Operation, consumer: Loop, limits: FusionLimits) -> Loop | None:
    if not isinstance(producer, Loop):
        return None
    if len(producer.statements) + len(consumer.statements) > limits.loop_statements:
        return None
    outputs = {statement.output.buffer: statement.output for statement in producer.statements}
    sources = (view for statement in consumer.statements for view in statement.sources.values())
    reads = [view for view in sources if view.buffer in outputs]
    if not reads:
        return None
    read = min(reads, key=lambda view: view.strides.count(0))
    aligned = align(producer, outputs[read.buffer], consumer, read)
    if aligned is None or not _agree(*aligned):
        return None
    loop = Loop(aligned[0].shape, aligned[0].reduced, aligned[0].statements + aligned[1].statements)
    return None if loop.writes_input and (any(loop.reduced) or loop.can_fail) else loop


def _agree(producer: Loop, consumer: Loop) -> bool:
    """Whether each reads of the other's outputs only what is written at the same position."""
    for writer, reader in ((producer, consumer), (consumer, producer)):
        outputs: dict[Buffer, set[View]] = defaultdict(set)
        for statement in writer.statements:
            outputs[statement.output.buffer].add(statement.output)
        for statement in reader.statements:
            for view in (view for view in statement.sources.values() if view.buffer in outputs):
                if view.buffer in statement.scattered or view not in outputs[view.buffer]:
                    return False
    return True


def _join_epilogue(producer: Operation, consumer: Loop, limits: FusionLimits) -> LibraryCall | None:
    if not isinstance(producer, LibraryCall) or producer.result is None:
        return None
    if not _suits_epilogue(consumer, limits):
        return None
    matrix = producer.result
    start = producer.epilogue or _computing(matrix)
    joined = _join_loops(start, consumer, limits)
    reads_another_output = any(
        x is not matrix.buffer and x in consumer.reads for x in producer.own_writes
    )
    if joined is None or reads_another_output:
        return None
    epilogue = _as_matrix(joined, matrix)
    return replace(producer, epilogue=epilogue) if epilogue else None


def _suits_epilogue(loop: Loop, limits: FusionLimits) -> bool:
    if any(loop.reduced) or loop.can_fail or loop.writes_input:
        return False
    nodes = (node for statement in loop.statements for node in statement.expr.walk())
    return all(node.dtype in limits.epilogue_dtypes and not node.divides_integers for node in nodes)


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
    factors = (matrix.shape[1] if 0 in spread else 0, 1)
    return loop.reindexed(
        matrix.shape, (False, False), lambda strides: (strides[0] * n for n in factors)
    )
