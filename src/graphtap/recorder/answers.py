"""What a program learns from its tensors: sizes, items, truth.

Each answer that can vary is followed or checked.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from graphtap.graph import Node, Value, Varies
from graphtap.graph.trees import leaves
from graphtap.recorder import ops
from graphtap.recorder.recorder import Open, Recorder


def may_stop_aliasing(node: Node) -> bool:
    """Whether a call that hands an input back might, at other sizes, make a new tensor."""
    return (
        not node.writes
        and node.kind == "op"
        and getattr(node.target, "__name__", "") not in ops.ALWAYS_SAME
    )


class Answers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._sizes: dict[Value, torch.Size] = {}

    def forget_sizes(self) -> None:
        """The next question about a tensor's sizes gets a node of its own."""
        self._sizes.clear()

    def to_call(self, value: Value, target: object, result: object) -> object:
        """What the program gets for a call that returned plain values, such as `item()`."""
        value.varies = max(value.varies, Varies.WITH_DATA)
        follows = self._recorder.observer.follows
        # Printing a tensor is no reason to hold the graph to its values.
        if target in ops.TEXTS and not follows:
            return result
        return self._follow(value, target, result)

    def to_array(self, opened: Open, array: object) -> object:
        """What `numpy()` gave is a value of its own, as large as the tensor."""
        node, recorder = opened.node, self._recorder
        recorder.open.pop()
        value = recorder.compute(
            node.target, node.args, array, opened.inputs[0].varies, node.kwargs
        )
        value.node.marks |= {"opaque"}
        recorder.observer.follow(value, None)
        return array

    def _follow(self, value: Value, target: object, result: object) -> Any:
        followed = self._recorder.observer.follow(value, target)
        if followed is None:
            self._recorder.check(value)
        return result if followed is None else followed

    def check_structure(self, node: Node, result: Any) -> None:
        """At other sizes, a call may return another rank, or a copy where it handed its
        input back.
        """
        recorder, name = self._recorder, getattr(node.target, "__name__", "")
        if name.startswith("squeeze"):
            recorder.check(recorder.compute(Tensor.dim, (result,), result.dim()))
        if may_stop_aliasing(node):
            for value in node.outputs:
                for given in node.inputs:
                    if value.same and value.same is given.first:
                        recorder.check(recorder.compute(operator.is_, (value, given), True))

    def to_query(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> object:
        """A question about metadata needs a node only where another run could get
        another answer.
        """
        recorder = self._recorder
        if recorder.followed and (len(args) > 1 or kwargs):
            for number in (*args, *kwargs.values()):
                if value := recorder.followed.get(id(number)):
                    recorder.check(value)
        varies = Varies.NEVER
        for tensor in leaves((args, kwargs), Tensor):
            if (entry := recorder.tracker.entry(tensor)) is None:
                recorder.observer.outside(tensor)
                entry = recorder.tracker.entry(tensor)
            if entry and entry.value.varies > varies:
                varies = entry.value.varies
        if not varies or (varies < Varies.FREELY and func in ops.TYPE_QUERIES):
            return result
        if func in ops.SIZE_QUERIES and recorder.observer.follows and not args[0].is_nested:
            sizes = self._followed_sizes(args[0])
            if func is Tensor.__len__:
                value = recorder.followed.get(id(sizes[0]))
                return self._follow(value, func, result) if value else result
            return (
                sizes
                if type(result) is torch.Size
                else sizes[args[1] if len(args) > 1 else kwargs["dim"]]
            )
        recorder.begin_call("op", func, args, kwargs)
        node = recorder.finish(result)
        return self._follow(node.result, func, result) if node.outputs else result

    def _followed_sizes(self, tensor: Tensor) -> torch.Size:
        recorder = self._recorder
        value = recorder.entry(tensor).value
        if value in self._sizes and not recorder.open:
            return self._sizes[value]
        sizes = recorder.compute(Tensor.size, (tensor,), tensor.shape)
        is_open = [name is not None for name in value.dims] or [True] * len(sizes)
        found = torch.Size(
            self._follow(v, None, v.sample) if free else v.sample for v, free in zip(sizes, is_open)
        )
        if not recorder.open:  # what a Function computes is not seen outside it
            self._sizes[value] = found
        return found
