"""What a node costs, from its shapes alone: FLOPs, memory and parameters."""

import inspect
from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import torch

from graphtap.graph import Graph, Node, Value
from graphtap.graph.ir import values_made
from graphtap.graph.signatures import short_name
from graphtap.graph.trees import map_tree

Shape = tuple[int, ...]


def flops(node: Node) -> int:
    """Of matrix products, convolutions and attention, as torch's own counter has it.

    A multiply-add is two.
    """
    if node.inner:
        return sum(map(flops, node.inner))
    formula = _formulas().get(short_name(node.target)) if node.kind == "op" else None
    if formula is None or "failed" in node.marks:
        return 0
    args, kwargs, result = map_tree(_shape, (node.args, node.kwargs, node.result))
    try:
        return int(formula(*args, **kwargs, out_shape=result))
    except (AssertionError, AttributeError, IndexError, TypeError, ValueError):
        # Nested tensors have no shapes.
        return 0


def memory(node: Node) -> int:
    """The bytes of the tensors that it makes. Views and writes in place make none."""
    made = {value for value in values_made(node) if value.same is None}
    return sum(map(nbytes, made & {value.root for value in node.outputs}))


def nbytes(value: Value) -> int:
    return prod(value.shape) * value.dtype.itemsize if value.dtype else 0


def is_held(value: Value) -> bool:
    """Whether it is a parameter, a buffer or an optimizer's state, even after in-place writes."""
    node = value.first.node
    # A parameter made during the recording appears as a view that no op made.
    return node.kind == "parameter" or (node.kind == "op" and not node.inner and _is_adopted(node))


def is_weight(graph: Graph, value: Value) -> bool:
    """Whether it counts as a parameter. Buffers do not."""
    first = value.first
    return is_held(first) and (
        first.requires_grad or isinstance(graph.tensors.get(first), torch.nn.Parameter)
    )


def _is_adopted(node: Node) -> bool:
    return (
        "opaque" in node.marks
        and short_name(node.target) == "as_strided"
        and node.outputs[0].requires_grad
    )


def _shape(leaf: object) -> object:
    if type(leaf) is not Value:
        return leaf
    return torch.Size(leaf.shape) if leaf.is_tensor else leaf.sample


def _attention(query: Shape, key: Shape, value: Shape, *_: object, **__: object) -> int:
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(
    grad: Shape, query: Shape, key: Shape, value: Shape, *_: object, **__: object
) -> int:
    return 2 * prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


def _fused_attention(query: Shape, key: Shape, *_: object, **__: object) -> int:
    return 4 * (prod(query) + prod(key)) * query[-1] + 4 * prod(query) * key[-2]


def _encoder_layer(source: Shape, *args: Any, **_: object) -> int:
    return _fused_attention(source, source) + 4 * prod(source[:-1]) * prod(args[13])


def _recurrent_layer(
    source: Shape, input_weight: Shape, hidden_weight: Shape, *_: object, **__: object
) -> int:
    return 2 * prod(source[:-1]) * (prod(input_weight) + prod(hidden_weight))


@cache
def _formulas() -> dict[str, Callable[..., Any]]:
    """By name, since a loaded graph's targets may be stand-ins.

    Torch has no rows for the CPU's fused kernels.
    """
    from torch.utils.flop_counter import flop_registry

    return {short_name(op): inspect.unwrap(formula) for op, formula in flop_registry.items()} | {
        # Torch's own row for this one is slow, and every linear layer needs it.
        "addmm": lambda bias, left, right, *_, **__: 2 * prod(left) * right[1],
        "mv": lambda matrix, *_, **__: 2 * prod(matrix),
        "addmv": lambda bias, matrix, *_, **__: 2 * prod(matrix),
        "dot": lambda vector, *_, **__: 2 * prod(vector),
        "_scaled_dot_product_flash_attention_for_cpu": _attention,
        "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
        "_native_multi_head_attention": _fused_attention,
        "_transformer_encoder_layer_fwd": _encoder_layer,
        "mkldnn_rnn_layer": _recurrent_layer,
        "mkldnn_rnn_layer_backward": lambda *args, **_: 2 * _recurrent_layer(*args),
    }
