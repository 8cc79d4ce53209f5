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
    return context.containers.rewrite(call.args[0])
