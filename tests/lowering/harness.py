"""Lowers whole captured programs, and compares them with eager: values, strides, aliasing, writes
and the RNG.
"""

import torch
from torch.utils._pytree import tree_leaves

import graphtap
from graphtap.graph import Value
from graphtap.graph.trees import leaves
from graphtap.lowering import Segment, can_lower, lower


def segment_of(graph):
    nodes = [node for node in graph.nodes if node.target is not None]
    assert [node for node in nodes if not can_lower(node)] == []
    segment = Segment.of(nodes, (), graph.mode, graph.tensors)
    segment.outputs = leaves(graph.output, Value)
    segment.inputs += [
        value for value in graph.inputs if value in segment.outputs and value not in segment.inputs
    ]
    return segment


def inputs_for(segment, graph, args):
    given = graph.tensors | dict(zip(graph.inputs, args))
    return [given[value.same or value] for value in segment.inputs]


def copies(args):
    return [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]


def lowered_program(program, args):
    graph = graphtap.capture(program, copies(args))
    segment = segment_of(graph)
    return graph, segment, lower(segment, inputs_for(segment, graph, args))


def relations(tensors):
    tensors = [t for t in tensors if isinstance(t, torch.Tensor)]
    return [
        [(a is b, a.untyped_storage()._cdata == b.untyped_storage()._cdata) for a in tensors]
        for b in tensors
    ]


def strides(tensor):
    return [
        stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()
    ]


class Checked(torch.fx.Interpreter):
    """Runs a lowered module, and checks that it is pure and that each node gives what its meta
    says.
    """

    def run_node(self, node):
        result = super().run_node(node)
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            assert node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder"
            assert node.next.op == "output" or node.next.target is node.target
        for real, val in zip(tree_leaves(result), tree_leaves(node.meta["val"]), strict=True):
            if isinstance(real, torch.Tensor) and all(
                type(n) is int for n in (*val.shape, *val.stride())
            ):
                assert (real.shape, real.dtype, strides(real)) == (
                    val.shape,
                    val.dtype,
                    strides(val),
                ), node
        return result


def assert_agrees(program, graph, segment, lowered, args, **tolerance):
    """`program` must have no state that it changes."""
    ours, eagers = copies(args), copies(args)
    torch.manual_seed(1)
    got = lowered.link(Checked(lowered.module).run)(*inputs_for(segment, graph, ours))
    state = torch.get_rng_state()
    torch.manual_seed(1)
    expected = tree_leaves(program(*eagers))
    assert got is not None, lowered.wrapper.code
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(
        [*got, *ours], [*expected, *eagers], **tolerance or {"rtol": 0, "atol": 0}
    )
    assert relations([*got, *ours]) == relations([*expected, *eagers])
    assert [strides(t) for t in got if torch.is_tensor(t)] == [
        strides(t) for t in expected if torch.is_tensor(t)
    ]
