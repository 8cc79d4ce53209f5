"""Shares an ATen graph between a backend that claims some ops and the native one."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphtap.backends.claims import Claim
from graphtap.backends.native import compile_graph
from graphtap.backends.plans import foreign

if TYPE_CHECKING:
    from torch import fx


def split_by_op(
    module: fx.GraphModule, examples: Sequence[object], claim: Claim, frozen: Collection[int]
) -> object:
    """The module as a chain of parts, which the claimant and the native backend take in turn."""
    from torch.fx.passes.split_module import split_module

    parts: dict[fx.Node, int] = {}  # odd where claimed
    part = 0
    for node in module.graph.nodes:
        if node.target is operator.getitem:  # a tuple cannot pass between parts
            parts[node] = parts.get(node.args[0], part)
        elif node.op == "call_function":
            part = parts[node] = part + (claim.takes(node.target) != part % 2)
    chain = split_module(module, module, parts.__getitem__, keep_original_order=True)
    fixed = [node for i, node in enumerate(chain.graph.find_nodes(op="placeholder")) if i in frozen]
    for node in chain.graph.find_nodes(op="call_module"):
        piece: Any = chain._modules.pop(node.target)
        output = piece.graph.output_node()
        # Backends are promised a graph that gives a tuple.
        if is_lone := not isinstance(output.args[0], tuple):
            output.args = (output.args,)
            piece.recompile()
        if int(node.target.rpartition("_")[2]) % 2:
            run = foreign(claim.compiler, piece, _examples_for(piece))
        else:
            kept = [position for position, source in enumerate(node.args) if source in fixed]
            run = compile_graph(piece, _examples_for(piece), frozen=kept)
        vars(chain)[node.target] = (lambda *inputs, run=run: run(*inputs)[0]) if is_lone else run
    return chain.forward


def _examples_for(module: fx.GraphModule) -> list[object]:
    """Zeros, laid out as the placeholders record."""

    def concrete(number: object) -> Any:
        return (
            number.node.hint
            if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
            else number
        )

    def example(like: object) -> Any:
        if not isinstance(like, Tensor):
            return concrete(like)
        shape, strides = ([concrete(n) for n in numbers] for numbers in (like.shape, like.stride()))
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device).zero_()

    return [example(node.meta["val"]) for node in module.graph.find_nodes(op="placeholder")]
