"""Which results of a fused operation must reach memory. The others live in registers."""

from __future__ import annotations

from collections import Counter

from graphtap.compiler.ir.operations import Chain, Operation, Place, Procedure, places
from graphtap.compiler.ir.values import Buffer


class Stores:
    def __init__(self, procedure: Procedure) -> None:
        self._readers = Counter(places(procedure.outputs))
        for operation in procedure.operations:
            for member in operation.calls if isinstance(operation, Chain) else [operation]:
                self._readers.update(set(member.reads))

    def other_readers(self, place: Place, writer: Operation) -> int:
        """How many operations besides its writer read it. Each return of it counts as one."""
        return self._readers[place] - int(place in writer.reads)

    def of(self, operation: Operation) -> set[Buffer]:
        if isinstance(operation, Chain):
            return {buffer for call in operation.calls for buffer in self.of(call)}
        buffers = (place for place in operation.writes if isinstance(place, Buffer))
        return {x for x in buffers if x.input is not None or self.other_readers(x, operation) > 0}
