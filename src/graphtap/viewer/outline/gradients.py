"""Works out what each tensor of a backward pass is the gradient of.

The graph says only which forward call a backward op differentiates. A tensor that leaves that
call's ops is the gradient of one of the call's inputs.
"""

from collections import defaultdict
from typing import NamedTuple

from graphtap.graph import Graph, Node, Value
from graphtap.graph.signatures import short_name

_MOST_STEPS = 16  # through calls, such as `a + b`, that pass a gradient on without an op


class Gradient(NamedTuple):
    of: Value
    is_term: bool  # it is added to others, since the tensor has several readers


def find_gradients(graph: Graph) -> dict[Value, Gradient]:
    ops = [node for node in graph.nodes if node.phase == "backward" and node.target is not None]
    differentiated = {op.forward for op in ops if op.forward}
    readers: dict[Value, list[Node]] = defaultdict(list)
    found: dict[Value, Gradient] = {}
    for op in reversed(ops):
        for value in op.outputs if op.forward else ():
            if gradient := _gradient(value, readers.get(value, []), found, differentiated):
                found[value] = gradient
        for value in op.inputs:
            readers[value].append(op)
    return found


def _gradient(
    value: Value, readers: list[Node], found: dict[Value, Gradient], differentiated: set[Node]
) -> Gradient | None:
    call = value.node.forward
    outside = [reader for reader in readers if reader.forward is not call]
    sums = [reader for reader in readers if short_name(reader.target) in ("add", "add_")]
    if call is None or (readers and not outside and not sums):
        return None
    candidates = [x for x in call.inputs if x.requires_grad and x.shape == value.shape]
    candidates = list({x.first: x for x in candidates}.values())
    totals = {reader: found.get(reader.outputs[0]) for reader in sums if reader.outputs}
    for total in totals.values():
        if total and any(total.of.first is x.first for x in candidates):
            return Gradient(total.of, is_term=True)
    if readers and not outside:
        return None
    if len(candidates) > 1:
        candidates = [
            x for x in candidates if all(_goes_to(x, op, differentiated) for op in outside)
        ]
    # Past a residual connection, it is also a term of another tensor's gradient.
    is_term = any(total is None and reader in outside for reader, total in totals.items())
    return Gradient(candidates[0], is_term) if len(candidates) == 1 else None


def _goes_to(tensor: Value, reader: Node, differentiated: set[Node]) -> bool:
    """Whether this backward op would be given the tensor's gradient."""
    if reader.forward is None:  # it stores a leaf's gradient
        return any(result.label == f"{tensor.first.name}.grad" for result in reader.outputs)
    pending = [tensor]
    for _ in range(_MOST_STEPS):
        if not pending:
            break
        maker = pending.pop(0).node
        if maker is reader.forward:
            return True
        if maker not in differentiated or short_name(maker.target) in ("add", "iadd", "add_"):
            pending += (x for x in maker.inputs if x.requires_grad)
    return False
