"""The traces of one program, with the limits on how many are kept."""

from __future__ import annotations

from collections.abc import Sequence

from graphtap.monitor import Recording
from graphtap.monitor.state.length import MAX_CALLS
from graphtap.replay.trace import Trace

MAX_TRACES = 32  # branches included
MAX_NODES = MAX_CALLS  # in all traces together


class TraceCache:
    """`roots` is replaced and never changed, so that other threads can go through it meanwhile."""

    def __init__(self) -> None:
        self.roots: list[Trace] = []  # the most recently used first. Branches hang from these

    def all_traces(self) -> list[Trace]:
        return [member for root in self.roots for member in root.family()]

    def mark_used(self, root: Trace) -> None:
        """One that has backward's ops is quicker than one for any sizes, so it keeps its lead."""
        others = [other for other in self.roots if other is not root]
        ahead = [
            other
            for other in others
            if other.recording.differentiates > root.recording.differentiates
            and other.hits > root.hits
        ]
        self.roots = [*ahead, root, *(other for other in others if other not in ahead)]

    def discard(self, recording: Recording) -> None:
        self.roots = [root for root in self.roots if root.recording is not recording]

    def add(self, trace: Trace, failed: Sequence[Trace]) -> None:
        """It becomes a branch if it shares its start with one of the traces that `failed` a check
        in this call.
        """
        forks = [(parent.fork_for(trace), parent) for parent in failed]
        index, parent = max(forks, key=lambda fork: fork[0], default=(0, None))
        if parent and index and len(self.all_traces()) < MAX_TRACES:
            parent.attach(trace, index)
        else:
            self.mark_used(trace)
        while len(self.roots) > 1 and self._is_too_large():
            self.roots = self.roots[:-1]

    def _is_too_large(self) -> bool:
        traces = self.all_traces()
        nodes = sum(len(trace.recording.graph.nodes) for trace in traces)
        return len(traces) > MAX_TRACES or nodes > MAX_NODES
