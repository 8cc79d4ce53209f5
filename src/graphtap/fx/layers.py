"""Calls with each leaf module's ops gathered back into one call of that module."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from graphtap import _C
from graphtap.graph.interpreter import successful_calls
from graphtap.graph.ir import Node, Value, outward, values_made
from graphtap.graph.trees import all_leaves


def by_layer(nodes: Sequence[Node], needed: Iterable[Value]) -> list[Node]:
    """The calls to make, where one whose target is a module stands for that module's own.

    A module stays as its ops wherever calling it would not give all that is `needed` afterwards.
    """
    later, calls = set(needed), list[Node]()
    groups = groupby((node for node in nodes if node.target is not None), _module_call)
    for call, group in reversed([(call, list(group)) for call, group in groups]):
        chosen = (
            [call] if call and _stands_for(call, group, later) else list(successful_calls(group))
        )
        later.update(value for node in chosen for value in node.inputs)
        calls += reversed(chosen)
    return calls[::-1]


def _module_call(node: Node) -> Node | None:
    calls = [scope.call for scope in outward(node.scope) if scope.call]
    return calls[-1] if calls and calls[-1].phase == node.phase else None


def _stands_for(call: Node, group: list[Node], later: set[Value]) -> bool:
    made = {value for node in group for value in values_made(node)}
    lost = [
        value
        for value in made & later
        if value not in call.outputs and (not value.same or value.same in made)
    ]
    is_whole = bool(call.inner) and not any(map(_touches_tensors, set(call.inner) - set(group)))
    is_known = not any(
        leaf is _C.MISSING for leaf in all_leaves((call.args, call.kwargs, call.result))
    )
    # A plain result would be taken on trust, once the checks that it rests on were gone.
    is_trusted = any(node.kind == "check" for node in call.inner) and any(
        leaf is not None and type(leaf) is not Value for leaf in all_leaves(call.result)
    )
    return is_whole and is_known and not lost and not is_trusted


def _touches_tensors(node: Node) -> bool:
    return node.target is not None and bool(
        node.writes or any(value.is_tensor for value in node.outputs)
    )
