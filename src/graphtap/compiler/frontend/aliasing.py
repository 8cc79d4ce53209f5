"""Makes real tensors, which have eager's strides and share memory just where eager's do.

Inside a plan, views and clones are free and their layouts are the compiler's choice. The outputs,
and the argument of an op that sees its storage, must not show that.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx import Node
from torch.fx.node import Argument

from graphtap.compiler.frontend import schemas
from graphtap.compiler.frontend.builder import Builder
from graphtap.compiler.frontend.eager import cloned, function_of, new_results, with_eager_strides
from graphtap.compiler.ir.operations import HostCall
from graphtap.compiler.ir.values import Buffer, Object, View


class Aliasing:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._real: dict[Node, object] = {}
        self._claimed: set[Buffer] = set()  # each is the memory of one real tensor

    def outputs(self, nodes: Sequence[Argument]) -> list[object]:
        sharing = Counter(schemas.root(node) for node in set(nodes) if isinstance(node, Node))

        def output(node: Node) -> object:
            self._b.node = node
            root, value = schemas.root(node), self._b.value(node)
            # A view of memory that nothing else returns needs no base.
            is_lone_view = node is not root and root.op != "placeholder" and sharing[root] == 1
            if is_lone_view and node not in self._real:
                eager = new_results(self._b, node)
                if isinstance(value, View) and isinstance(eager, View) and eager.is_dense:
                    self._real[node] = self._own(value, eager)
            return self.real(node)

        return [schemas.map_nodes(output, node) for node in nodes]

    def real(self, node: Node) -> object:
        if node not in self._real:
            self._real[node] = self._make_real(node)
        return self._real[node]

    def _make_real(self, node: Node) -> object:
        value = self._b.value(node)
        if schemas.is_write_back(node):
            return self.real(schemas.operand(node))
        if schemas.is_view(node):
            return self._view_of_real_base(node)
        if isinstance(value, torch.Tensor):
            return cloned(self._b, value, node.name)
        if isinstance(value, View) and node.op != "placeholder":
            eager = value if node.op == "get_attr" else new_results(self._b, node)
            assert isinstance(eager, View)
            return self._own(value, eager)
        return value

    def _view_of_real_base(self, node: Node) -> Object:
        as_eager = functools.partial(with_eager_strides, self._b)
        rest = [schemas.map_nodes(as_eager, arg) for arg in node.args[1:]]
        kwargs = {name: schemas.map_nodes(as_eager, arg) for name, arg in node.kwargs.items()}
        base, result = self.real(schemas.operand(node)), Object(node.name)
        is_view = schemas.makes_view(node)
        self._b.add(HostCall(function_of(node), (base, *rest), kwargs, result, is_view=is_view))
        return result

    def _own(self, value: View, eager: View) -> View:
        """The value in memory that nothing else returns, with eager's strides."""
        buffer = value.buffer
        is_temporary = buffer.input is None and buffer.recipe is None and not buffer.borrowed
        is_whole = value.offset == 0 and value.is_dense and value.numel == buffer.view.span
        if (
            is_temporary
            and buffer not in self._claimed
            and is_whole
            and value.has_strides(eager.strides)
        ):
            self._claimed.add(buffer)
            return replace(eager, buffer=buffer)
        copy = self._b.copy(value, eager.strides)
        self._claimed.add(copy.buffer)
        return copy
