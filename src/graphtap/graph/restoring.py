"""Lets a graph be run again, as for timing or comparing, without changing the user's state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from graphtap.graph.devices import is_accelerator
from graphtap.graph.ir import Graph, Node, Value, all_nodes
from graphtap.graph.targets import set_data


def written_memory(graph: Graph) -> set[Value]:
    """The first value on each memory that the graph changes."""
    replaced = [node.args[0] for node in all_nodes(graph.nodes) if node.target is set_data]
    return {
        value.root
        for value in (*replaced, *(value for node in graph.nodes for value in node.writes))
    }


def generators_of(node: Node) -> list[torch.Generator]:
    given = [
        leaf.sample if type(leaf) is Value else leaf for leaf in (*node.args, *node.kwargs.values())
    ]
    return [leaf for leaf in given if isinstance(leaf, torch.Generator)]


def accelerators_of(graph: Graph) -> list[torch.device]:
    devices = {value.device for node in graph.nodes for value in node.outputs}
    return [device for device in devices if device and is_accelerator(device)]


@contextmanager
def restoring(graph: Graph) -> Iterator[None]:
    """Restores the tensors that the graph writes, and the generators that it draws from."""
    written, devices = written_memory(graph), accelerators_of(graph)
    tensors = [
        (t, t.detach(), t.detach().clone())
        for value, t in graph.tensors.items()
        if value.root in written
    ]
    generators = {
        generator: generator.get_state()
        for node in all_nodes(graph.nodes)
        for generator in generators_of(node)
    }
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"):
            yield
    finally:
        for generator, state in generators.items():
            generator.set_state(state)
        for tensor, memory, before in tensors:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.data = memory.copy_(before)
