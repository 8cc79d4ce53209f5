"""The row for `heapq`'s functions, which rearrange a list by comparing its items."""

from __future__ import annotations

import heapq

from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.table import row
from graphtap.monitor.state.numbers import Pending


@row(of=heapq, named="heappush heappop heapify heapreplace heappushpop")
def _rearranges_heap(context: Context, call: Call) -> Pending:
    context.use(*call.values)
    if not call.args or not issubclass(type(call.args[0]), list):
        return None  # it raises a TypeError, and changes nothing
    heap = call.args[0]
    if call.function in (heapq.heappop, heapq.heapreplace) and not list.__len__(heap):
        return None  # likewise, with an IndexError
    rewritten = context.containers.rewrite(heap)
    if rewritten is None:  # the call made the list
        return None
    has_returned = False

    def returned(result: object) -> object:
        nonlocal has_returned
        has_returned = True
        return rewritten(result)

    def must_have_returned() -> None:
        """A comparison that raises leaves the list half rearranged, and the program may go on."""
        if not has_returned:
            name = call.function.__name__
            context.builder.refuse(f"{name} raises while it changes a list from before the call")

    context.builder.at_end.append(must_have_returned)
    return returned
