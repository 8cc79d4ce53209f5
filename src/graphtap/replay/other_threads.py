"""Undoing a draw or a write would also undo what another thread has done to that generator or
tensor.
"""

from __future__ import annotations

from collections.abc import Iterable

from graphtap.errors import NotReplayableError
from graphtap.graph import Node, Varies
from graphtap.runtime.threads import is_alone


class OtherThreadsError(NotReplayableError):
    """A replay might have to undo a change to something that another thread can change too."""


def branch_after_change(nodes: Iterable[Node]) -> tuple[Node, str] | None:
    """The first check on data that comes after a draw or a write to an outside tensor, and which of
    the two it is.
    """
    change = None
    for node in (call for outer in nodes for call in (outer, *outer.walk())):
        if change and node.kind == "check":
            value = node.args[0]
            # A type is no branch.
            if value.varies >= Varies.WITH_DATA and value.node.target is not type:
                return node, change
        if "random" in node.marks:
            change = "drawn random numbers"
        elif any(value.root.node.target is None for value in node.writes):
            change = "written to a tensor from outside"
    return None


def require_lone_thread(check: Node, change: str) -> None:
    if not is_alone():
        cause = (
            f"another thread is running, and the program branches on a value after it has {change}"
        )
        remedy = "Branch first, or compile the parts before and after it separately."
        raise OtherThreadsError(cause, place=check.source, remedy=remedy)
