"""The monitor's side of the recorder. It hands each event to the parts that it concerns."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import FunctionType

import torch
from torch import Tensor

from graphtap import _C
from graphtap.frames import watch
from graphtap.graph import Node, Value, Varies
from graphtap.graph.op_facts import Op
from graphtap.graph.signatures import short_name
from graphtap.graph.trees import Record, attributes_of, leaves, take_apart
from graphtap.monitor.state import settings
from graphtap.monitor.state.attributes import Attributes
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.callouts import Callouts
from graphtap.monitor.state.containers import Containers
from graphtap.monitor.state.patches import Patches
from graphtap.monitor.state.warned import Warned
from graphtap.monitor.tensors.arguments import Arguments
from graphtap.monitor.tensors.autocast_cache import WeightsUnderAutocast
from graphtap.monitor.tensors.backward import Backward
from graphtap.monitor.tensors.backward_call import BackwardCalls
from graphtap.monitor.tensors.commit_point import CommitPoint
from graphtap.monitor.tensors.function_contexts import FunctionContexts
from graphtap.monitor.tensors.hooks import Hooks
from graphtap.monitor.tensors.outside import OutsideTensors
from graphtap.monitor.tensors.random_state import RandomState
from graphtap.monitor.tensors.shared_arrays import SharedArrays
from graphtap.monitor.tensors.subclasses import NewSubclasses, PythonKernels
from graphtap.recorder import Observer, extensions, ops
from graphtap.runtime.memory import make_room, new_bytes


class TensorObserver(Observer):
    def __init__(
        self, builder: RecordingBuilder, containers: Containers, attributes: Attributes
    ) -> None:
        self._builder, self._containers, self._recorder = builder, containers, builder.recorder
        self.follows, self.follows_arrays = True, builder.strict
        self.replays = builder.strict
        self.on_stop: Callable[[], None] | None = None

        self.settings = settings.Settings(builder)
        self.call_arguments = Arguments(builder, containers)
        self.outside_tensors = OutsideTensors(builder, self.settings)
        self.new_subclasses = NewSubclasses()
        self.kernels = PythonKernels(builder)
        self.shared_arrays = SharedArrays(builder, containers, self.call_arguments)
        self.commit_point = CommitPoint(builder, builder.root)
        self.backward = Backward(builder, attributes)
        self.backward_calls = BackwardCalls(builder, self.backward)
        self.function_contexts = FunctionContexts(
            builder, attributes, self.call_arguments, self.backward
        )
        self.hooks = Hooks(builder, self.backward)
        self.random_state = RandomState(builder.recorder)
        self.autocast = WeightsUnderAutocast(builder)
        self.warned = Warned(builder)
        self.callouts = Callouts(builder, attributes)
        self._patches = Patches(builder, self.warned)

        self.answers = 0  # how many calls the recorder has accounted for
        self.last_failure: Node | None = None
        # The tensor whose int(), float() or len() the program is about to get.
        self.claimed: Tensor | None = None
        self.converted: object = None  # and the followed number for it

    def arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.call_arguments.read(args, kwargs)

    def outside(self, tensor: Tensor) -> None:
        self.outside_tensors.use(tensor)

    def calling(self, target: object) -> None:
        self._patches.guard(target)
        self.settings.refuse_modes_beneath_ours()
        if extensions.is_extension(target) or (
            isinstance(target, ops.OPERATORS) and ops.is_extension(target)
        ):
            self.callouts.extension(short_name(target))

    def stopped(self) -> None:
        """The rest of the call is eager's, so objects have to be freed when the program
        drops them.
        """
        self._builder.stopped_at = self._builder.stopped_at or watch.users_lines(self._builder.root)
        self.warned.stop()
        self._builder.presumed_new.clear()
        self._builder.created.clear()
        self._builder.tracked.clear()
        self._builder.updates.forget()
        if self.on_stop:
            self.on_stop()

    def reads_type(self, tensor: Tensor) -> None:
        """C code is about to read a tensor's dtype or device, with no word to the recorder."""
        with torch._C.DisableTorchFunction():
            if self._recorder.entry(tensor).value.varies is Varies.FREELY:
                self._builder.refuse("the program depends on the type of an extension's result")

    def answered(self, target: object) -> None:
        self.answers += 1

    def called_back(self, function: FunctionType, node: Node | None) -> None:
        """An op written in Python is called again, and sees the truth unless our effects are still
        waiting.
        """
        code = function.__code__
        # einsum asks it for an order, which changes only rounding.
        if "opt_einsum" in Path(code.co_filename).parts:
            return
        if node is None or node.kind != "extension" or self._builder.effects:
            self._builder.refuse(f"torch called back into {code.co_qualname}")
        self.callouts.python_op(function)

    def unexplained(self, cause: str) -> None:
        self._builder.refuse(cause)

    def follows_node(self, read: Node, step: object) -> bool:
        return self._builder.strict and self.hooks.follows_node(read, step)

    def transforming(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if leaves((args, kwargs), torch.Generator):
            self._builder.refuse("the program draws from a generator under a torch.func transform")
        self._containers.use((args, tuple(kwargs.values())))

    def fixes(self, *things: object) -> None:
        self._containers.use(things)

    def takes_apart(self, thing: object) -> None:
        if isinstance(thing, list | tuple | dict):
            self._containers.scan(thing)
            parts = list(dict.values(thing) if isinstance(thing, dict) else thing)
        elif id(thing) in self._builder.tracked:
            self._builder.refuse(f"{self._builder.tracked[id(thing)].path} is extracted", "")
            return
        else:
            parts = list(attributes_of(thing).values())
        for part in parts:
            if type(take_apart(part)) is Record or type(part) in (list, tuple, dict):
                self.takes_apart(part)

    def shape_of_subclass(self, tensor: Tensor) -> torch.Size:
        if made := self.new_subclasses.construction_of(tensor):
            return made.shape
        self.outside_tensors.use_subclass(tensor)
        return tensor.shape

    def enters_kernel(self, op: Op) -> None:
        self.kernels.enters(op)

    def left_kernel(self, op: Op) -> None:
        self.kernels.left(op)
        self.answers += 1

    def follow(self, value: Value, target: object) -> object:
        if target not in ops.CONVERSIONS:
            return self._builder.numbers.tag(value) if self.follows else None
        if self.claimed is None:
            return None
        self.claimed, self.converted = None, self._builder.numbers.tag(value)
        return self.converted

    def writes(self, tensor: Tensor) -> None:
        self._containers.arrays.written_through(tensor)

    def recorded(self, node: Node, result: object) -> None:
        if node.kind == "function":
            self.function_contexts.finish(node)
        if self._recorder.open and self._recorder.open[-1].node.kind != "function":
            return  # it is an op inside a call
        if self._builder.strict:
            self._builder.length.require_within_limit()
            make_room(new_bytes(node.outputs))  # for the next call, which may be like this one
        self.settings.apply_to(node)
        self.autocast.recorded(node)
        self._containers.arrays.settings.apply_to(node)
        if result is _C.MISSING:
            self.answers += 1
            self.last_failure = node
        if node.writes:
            self.outside_tensors.count_bumps(node)
        self.shared_arrays.recorded(node)
        self.backward.recorded(node)
        self.commit_point.recorded(node)
        self.random_state.recorded(node)
        self.warned.recorded(node)

    def differentiating(
        self, target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> bool | Callable[[], None]:
        if target is torch.autograd.grad and self._builder.hints.keeps_autograd:
            if self.hooks.added:
                self._builder.refuse("the program adds hooks, and keeps a gradient's history")
            return False
        self.arguments(args, kwargs)
        self.settings.guard(settings.BACKWARD)
        roots, outside = leaves(args[:1] or kwargs, Tensor), self.outside_tensors.used
        if target is not torch.autograd.grad:
            self.backward_calls.look_for_reducer(roots, outside)
        if not self.backward_calls.is_wanted(roots, kwargs, outside):
            self.backward.begin(roots, outside)
            return True
        self.backward.guard_leaves(roots, outside)
        self.answers += 1
        if target is torch.autograd.grad:
            self.backward.note_new_gradients()
            return False
        return self.backward_calls.begin(target, args, kwargs)

    def trusts(self, function: Callable[..., object]) -> None:
        self._builder.track_by_identity(function, function.__name__)

    def differentiated(self) -> None:
        self.backward.end()
        self.answers += 1

    def guard_tensors(self) -> None:
        """Called once our modes are off, since torch's guard remembers the dispatch
        keys in force.
        """
        self.shared_arrays.require_all_reads_seen()
        self.outside_tensors.guard_all(self.backward, self._containers.arrays.tracked)
