"""Cuts a stage between a model's repeated layers, which then share one plan.

Lowering and compiling take time in proportion to the graph, so a model of thirty like layers is
ready as soon as one of a single layer. Each cut costs some microseconds at every call.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from graphtap.graph import Node, Scope, Value, outward
from graphtap.graph.ir import values_made, values_used
from graphtap.replay.replayable import needs_autograd

FEWEST_LAYERS = 4
# The cuts pay if a layer runs long, or if the whole graph compiles long.
HEAVY_LAYER = 4 << 20  # bytes of weights
HEAVY_TRAINING_LAYER = 256 << 10  # it has a batch to go through, and a backward
LONG_STAGE = 2000  # calls
# A plan may lay an image out as it likes, but only until it has to hand it over.
_IMAGE_RANK = 4


def cut_between_layers(nodes: list[Node], *, keeps_autograd: bool) -> list[list[Node]]:
    """Under autograd each layer then gives its gradients as soon as it has them."""
    layers, is_training = _repeated_layers(nodes), any(map(needs_autograd, nodes))
    if not layers or (is_training and not keeps_autograd):
        return [nodes]
    pieces = [
        (layer, list(group))
        for layer, group in itertools.groupby(nodes, lambda node: _layer_of(node, layers))
    ]
    inside = [piece for layer, piece in pieces if layer]
    heavy = HEAVY_TRAINING_LAYER if is_training else HEAVY_LAYER
    is_worthwhile = len(nodes) >= LONG_STAGE or _weight_bytes(inside[0]) >= heavy
    if not is_worthwhile or any(map(_hands_on_image, inside, inside[1:])):
        return [nodes]
    # A later piece could fail after such a write, so it would need a copy to undo it by.
    if any(_writes_an_input(piece) for _, piece in pieces):
        return [nodes]
    return [piece for _, piece in pieces]


def _repeated_layers(nodes: Sequence[Node]) -> set[Scope]:
    """The outermost calls of different modules of one class that make up most of the stage."""
    sizes: Counter[Scope] = Counter()
    for scope, count in Counter(node.scope for node in nodes).items():
        sizes.update(dict.fromkeys(outward(scope), count))
    alike: dict[tuple[str, str], list[Scope]] = {}
    for scope in sizes:
        if scope.kind == "module":
            alike.setdefault((scope.name.rpartition(".")[0], scope.type), []).append(scope)
    for scopes in sorted(alike.values(), key=lambda group: -sum(map(sizes.__getitem__, group))):
        is_most = 2 * sum(map(sizes.__getitem__, scopes)) >= len(nodes)
        if is_most and len({scope.name for scope in scopes}) >= FEWEST_LAYERS:
            return set(scopes)
    return set()


def _layer_of(node: Node, layers: set[Scope]) -> Scope | None:
    return next((scope for scope in outward(node.scope) if scope in layers), None)


def _made_by(nodes: Sequence[Node]) -> set[Value]:
    return {value for node in nodes for value in values_made(node)}


def _weight_bytes(nodes: Sequence[Node]) -> int:
    weights = {value for node in nodes for value in node.inputs if value.node.kind == "parameter"}
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in weights if value.dtype)


def _hands_on_image(layer: Sequence[Node], following: Sequence[Node]) -> bool:
    images = {value for node in layer for value in node.outputs if len(value.shape) >= _IMAGE_RANK}
    return any(value in images for node in following for value in values_used(node))


def _writes_an_input(nodes: Sequence[Node]) -> bool:
    written = {value.root for node in nodes for value in node.writes}
    return bool(written) and not written <= _made_by(nodes)
