"""A model's intermediate values, by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from graphtap import _C
from graphtap.errors import GraphtapError
from graphtap.graph import Graph, Node, trees
from graphtap.graph.ir import unknown_name
from graphtap.graph.signatures import name_arguments, require_program
from graphtap.recorder import Observer, Recorder, recording, session


def extract(
    model: Callable[..., object], names: str | Iterable[str] | Mapping[str, str]
) -> nn.Module:
    """A module that runs `model`, and returns a dict of these nodes' and submodules' results.

    The results keep their gradients.

    If `names` is a dict, it gives the key for each name.
    """
    require_program(model)
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"expected the names of nodes or submodules, not {listed!r:.60}")
    return Extractor(
        model, dict(names) if isinstance(names, Mapping) else {name: name for name in listed}
    )


class Extractor(nn.Module):
    def __init__(self, model: Callable[..., object], keys: dict[str, str]) -> None:
        super().__init__()
        self.model, self._keys = model, keys
        self.training = getattr(model, "training", True)

    def forward(self, /, *args: object, **kwargs: object) -> dict[str, Any]:
        keeper = _Keeper(self._keys)
        recorder = keeper.recorder
        session.declare_program(recorder, self.model)
        for name, tree in name_arguments(self.model, args, kwargs).items():
            for path, tensor in trees.named_leaves(trees.take_apart(tree), Tensor, name):
                if recorder.tracker.entry(tensor) is None:
                    keeper.recorded(recorder.declare(tensor, "input", path).node, tensor)
        with recording(recorder):
            result = self.model(*args, **kwargs)
        session.declare_result(recorder, result)
        if recorder.stopped:
            raise GraphtapError("recording stopped at its limit, before the model had finished")
        keeper.recorded(recorder.graph.nodes[-1], result)
        return {key: keeper.found(name) for name, key in self._keys.items()}


class _Keeper(Observer):
    """Copies what is asked for as soon as it is made, since the model may go on to overwrite it."""

    def __init__(self, names: Iterable[str]) -> None:
        self.recorder = Recorder(Graph(), observer=self)
        self._wanted = set(names)
        self._by_node: dict[Node, object] = {}  # a node's name may still change
        self._by_module: dict[str, object] = {}
        self._paths: set[str] = set()
        self._outside: list[Tensor] = []

    def outside(self, tensor: Tensor) -> None:
        self._outside.append(tensor)

    def recorded(self, node: Node, result: object) -> None:
        if not self.recorder.open and node.name in self._wanted and result is not _C.MISSING:
            self._by_node[node] = self._keep(result)

    def returned(self, path: str, result: object) -> None:
        self._paths.add(path)
        if path in self._wanted and path not in self._by_module:
            self._by_module[path] = self._keep(result)
        # Its node has just been named after the module.
        for tensor in trees.leaves(result, Tensor)[:1]:
            entry = self.recorder.tracker.entry(tensor)
            if entry and entry.value.node not in self._by_node and entry.value.node.name != path:
                self.recorded(entry.value.node, result)

    def _keep(self, result: object) -> object:
        # The copies are not the model's.
        stopped, self.recorder.stopped = self.recorder.stopped, True
        try:
            return trees.map_tree(
                lambda x: _Kept(x) if isinstance(x, Tensor) else x, trees.take_apart(result)
            )
        finally:
            self.recorder.stopped = stopped

    def found(self, name: str) -> Any:
        graph = self.recorder.graph
        node = next((node for node in graph.nodes if node.name == name), None)
        if name in self._by_module or node in self._by_node:
            kept = self._by_module[name] if name in self._by_module else self._by_node[node]  # type: ignore[index]
            return trees.put_together(
                trees.map_tree(lambda x: x.as_it_was() if type(x) is _Kept else x, kept)
            )
        if node and node.outputs and node.outputs[0] in graph.tensors:
            return graph.tensors[node.outputs[0]]
        for tensor in self._outside:  # a view that was made unseen
            if (entry := self.recorder.tracker.entry(tensor)) and entry.value.first.node is node:
                return tensor
        raise unknown_name(name, [*(node.name for node in graph.nodes), *sorted(self._paths)])


class _Kept:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version, self._copy = tensor, _version(tensor), tensor.clone()

    def as_it_was(self) -> Tensor:
        """The tensor itself if possible, since only it gets gradients from what came after it."""
        tensor, copy = self._tensor, self._copy
        is_same = _version(tensor) == self._version
        if is_same and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested):
            # A write through a pointer, or in inference mode, leaves no other trace.
            is_same = tensor.shape == copy.shape and bool(
                ((tensor == copy) | (copy != copy) & (tensor != tensor)).all()
            )
        return tensor if is_same else copy


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
