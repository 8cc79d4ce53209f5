"""The monitor's side of the recorder: outside tensors, numbers that leave tensors, backward, and commit points."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.frames import cpython, watch
from graphtap.graph import Node, Value, Varies
from graphtap.graph.signatures import short_name
from graphtap.graph.trees import all_leaves, leaves, make_tuple, map_tree
from graphtap.monitor import kinds, settings
from graphtap.monitor.attributes import Attributes
from graphtap.monitor.autocast_cache import WeightsUnderAutocast, guard_cached_casts
from graphtap.monitor.backward import Backward, guard_gradient_dtype
from graphtap.monitor.callouts import Callouts
from graphtap.monitor.containers import Containers, items_of
from graphtap.monitor.hints import dotted
from graphtap.monitor.overlap import guard_overlap
from graphtap.monitor.patches import Patches
from graphtap.monitor.steps import Step, TensorType
from graphtap.monitor.warned import Warned
from graphtap.monitor.world import World
from graphtap.recorder import Observer, extensions, ops

# Blocks that only put a setting back, which replay does too when it fails.
_HARMLESS_BLOCKS = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode, torch.autocast)


class Tensors(Observer):
    def __init__(self, world: World, containers: Containers, attributes: Attributes, root: FrameType) -> None:
        self._world, self._containers, self._attributes, self._root = world, containers, attributes, root
        self._recorder = world.recorder
        self.follows, self.follows_arrays = True, world.strict
        self.types: dict[Step, TensorType] = {}
        self.generators: list[Any] = []
        self.contexts: dict[Node, Step] = {}
        self.on_contexts: set[int] = set()  # new containers that Functions keep; replay makes them a copy
        self.answers = 0
        self.claimed: Any = None  # a tensor whose int(), float() or len() the program is about to get
        self.converted: Any = None  # and the followed number for it
        self.last_failure: Node | None = None
        self.unseen_read: Node | None = None  # C code took a tensor for an array, and nothing accounts for that yet
        self.commit: Node | None = None
        self.backward = Backward(world, attributes)
        self.settings = settings.Settings(world)
        self.autocast = WeightsUnderAutocast(world)
        self.warned = Warned(world)
        self.callouts = Callouts(world, attributes)
        self.on_stop: Callable[[], None] | None = None
        self._patches = Patches(world, self.warned)
        self.bumps: dict[Node, Counter[Value]] = {}
        self._versions: dict[int, int] = {}  # of outside tensors, by id, as last seen
        self._shared: set[Value] = set()  # memory that followed arrays are on
        self._latest_array: Any = None
        self._held: dict[Step, Tensor] = {}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for argument in (*args, *kwargs.values()):
            if type(argument) not in kinds.PLAIN and not isinstance(argument, Tensor):
                self._argument(argument)

    def calling(self, target: Any) -> None:
        self._patches.guard(target)
        self.settings.refuse_modes_beneath_ours()
        if extensions.is_extension(target) or (isinstance(target, ops.OPERATORS) and ops.is_extension(target)):
            self.callouts.extension(short_name(target))

    def stopped(self) -> None:
        """The rest of the call is eager's, so objects have to be freed when the program drops them."""
        self.warned.stop()
        self._world.touched.clear()
        self._world.born.clear()
        self._world.old.clear()
        self._world.updates.forget()
        if self.on_stop:
            self.on_stop()

    def _argument(self, thing: Any) -> None:
        world = self._world
        if isinstance(thing, list | tuple | dict):
            self._containers.scan(thing)
            self.arguments(tuple(thing.values() if isinstance(thing, dict) else thing), {})
        elif isinstance(thing, slice):
            self.arguments((thing.start, thing.stop, thing.step), {})
        elif isinstance(thing, np.ndarray):
            if not self._containers.is_followed(thing):
                self._containers.array(thing)
                self._latest_array = weakref.ref(thing)
        elif id(thing) in world.numbers.followed or (callable(thing) and self._is_lasting(thing)):
            return
        elif isinstance(thing, torch.Generator) and (old := world.old.get(id(thing))):
            value = world.numbers.followed[id(thing)] = self._recorder.declare(None, "input", old.path)
            world.sources[value] = old.operand
            self.generators.append(old.operand)
        elif extensions.methods_of(thing) and world.hold_fast(thing):  # the extension gets this very object again
            return
        elif not (kinds.is_plain(thing) or isinstance(thing, kinds.GLOBAL) or self._is_same_number(thing)):
            made = "that each call makes anew " * (id(thing) not in world.old)
            world.refuse(f"a {type(thing).__name__} {made}is passed to torch")

    def _is_lasting(self, hook: Any) -> bool:
        """Whether this very callable can serve every replay, as a hook or on a ctx."""
        if type(hook) is MethodType:
            return self._world.hold_fast((hook.__func__, hook.__self__))
        if type(hook) is not FunctionType or id(hook) in self._world.old:
            return not kinds.is_mutable_type(type(hook)) and self._world.hold_fast(hook)
        cells = [cell for cell in hook.__closure__ or () if not self._world.hold_fast(cell)]
        held = (*map(_C.cell_contents, cells), *(hook.__defaults__ or ()), *(hook.__kwdefaults__ or {}).values())
        self._containers.use(held)
        self._world.born |= {id(part): part for part in (hook, *cells)}
        self._world.at_end.append(partial(self._must_still_hold, cells, held))
        return not any(isinstance(part, Tensor) for part in held) and self._world.hold_fast(held)

    def _must_still_hold(self, cells: list[Any], held: tuple[Any, ...]) -> None:
        if any(_C.cell_contents(cell) is not before for cell, before in zip(cells, held)):
            self._world.refuse("a variable changes after a function that backward will call has captured it")

    def _is_same_number(self, thing: Any) -> bool:
        """Subclasses of numbers and strings are what they are, once they are the same objects."""
        return isinstance(thing, int | float | str) and self._world.hold_fast(thing)

    def outside(self, tensor: Tensor) -> None:
        world = self._world
        old = world.old.get(id(tensor))
        if old is None:
            if any(opened.node.kind == "extension" for opened in self._recorder.open):
                return  # the extension's own, and it is always called again
            world.refuse(f"a tensor of shape {list(tensor.shape)} comes from somewhere that graphtap cannot see")
            return
        if old.operand in self.types or not world.strict:
            return
        kind = type(tensor)
        if tensor.is_nested or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or _overrides_calls(kind):
            world.refuse(
                f"{old.path} is a {'nested tensor' if tensor.is_nested else kind.__name__}, with rules of its own"
            )
        if not tensor.is_cpu:
            self.settings.guard(settings.DEVICES)
        is_odd = tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
        is_state = isinstance(tensor, nn.Parameter) or self._recorder.scopes.state_name(tensor) is not None
        is_argument = not is_state and not _is_pinned_state(old.operand)
        dims = () if is_odd else world.hints.dims(old.path, tensor.dim(), is_argument)
        shape = tuple(None if name else size for name, size in zip(dims, tensor.shape)) or tuple(tensor.shape)
        strides = (None,) * tensor.dim() if dims or tensor.layout is not torch.strided else tensor.stride()
        self.types[old.operand] = TensorType(
            old.path, kind, shape, strides, tensor.dtype, tensor.device, tensor.requires_grad
        )
        self._held[old.operand] = tensor
        if not tensor.is_inference():
            self._versions[id(tensor)] = tensor._version
        if tensor.requires_grad and tensor.is_leaf and tensor.element_size() < 4:
            guard_gradient_dtype(world, old.operand, tensor)
        if dims:  # whether reshape copies must not change
            world.guard(Tensor.is_contiguous, (old.operand,), tensor.is_contiguous(), f"{old.path}.is_contiguous()")
        if dims or is_odd or is_argument:
            value = self._recorder.declare(tensor, "input", dotted(old.path))
            value.dims, value.varies = dims, Varies.WITH_DATA if is_odd else Varies(bool(dims))
            world.sources[value] = old.operand

    def reads_type(self, tensor: Tensor) -> None:
        """C code is about to read a tensor's dtype or device, with no word to the recorder."""
        with torch._C.DisableTorchFunction():
            if self._recorder.entry(tensor).value.varies is Varies.FREELY:
                self._world.refuse("the program depends on the type of an extension's result")

    def answered(self, target: Any) -> None:
        self.answers += 1

    def called_back(self, function: FunctionType, node: Node | None) -> None:
        """An op written in Python is called again, and sees the truth unless our effects are still waiting."""
        code = function.__code__
        if "opt_einsum" in Path(code.co_filename).parts:  # einsum asks it for an order, which changes only rounding
            return
        if node is None or node.kind != "extension" or self._world.effects:
            self._world.refuse(f"torch called back into {code.co_qualname}")
        self.callouts.python_op(function)

    def unexplained(self, cause: str) -> None:
        self._world.refuse(cause)

    def follow(self, value: Value, target: Any) -> Any:
        if target not in ops.CONVERSIONS:
            return self._world.numbers.tag(value) if self.follows else None
        if self.claimed is None:
            return None
        self.claimed, self.converted = None, self._world.numbers.tag(value)
        return self.converted

    def writes(self, tensor: Tensor) -> None:
        self._containers.written_through(tensor)

    def recorded(self, node: Node, result: Any) -> None:
        recorder = self._recorder
        if node.kind == "function":
            self._finish_function(node)
        if recorder.open and recorder.open[-1].node.kind != "function":
            return
        self.settings.apply_to(node)
        self.autocast.recorded(node)
        self._containers.numpy.apply_to(node)
        if result is _C.MISSING:
            self.answers, self.last_failure = self.answers + 1, node
        if node.writes and any(map(_is_outside, history_changed_by(node))):
            node.marks |= {"irreversible"}
        if node.writes:
            self._count_bumps(node)
        self._watch_shared_memory(node)
        if self._world.strict and any(map(_reshapes_outside, node.outputs)):
            node.marks |= {"opaque", "irreversible"}
        if "irreversible" in node.marks:
            self.commit = self.commit or node
        if self.commit:
            self._check_nothing_can_intervene(node)
        self.warned.recorded(node)

    def _watch_shared_memory(self, node: Node) -> None:
        """No plan knows that a tensor and an array are one, so neither may be written."""
        if node.target is Tensor.__array__ and not self.unseen_read:
            self.unseen_read = node
        is_followed = any(type(value.sample) is np.ndarray for value in (*node.inputs, *node.outputs))
        if is_followed and node.target is not torch.tensor and any(value.is_tensor for value in node.outputs):
            for value in (value for value in node.inputs if type(value.sample) is np.ndarray):
                self._containers.lend(value.sample)
        if is_followed and node.target is not torch.tensor and not isinstance(node.target, type):
            self._shared.update(v.root for v in (*node.inputs, *node.outputs) if v.is_tensor)
        if any(value.root in self._shared for value in node.writes):
            self._world.refuse("the program writes to a tensor whose memory is a numpy array's", "Clone it first.")
        if node.target in (torch.as_tensor, torch.asarray) and type(node.args[0] if node.args else None) is np.ndarray:
            self._containers.share(self._latest_array())

    def _count_bumps(self, node: Node) -> None:
        """How far the call moved the version counters of outside tensors. A write through `.data` moves none."""
        bumps = self.bumps[node] = Counter()
        for memory in {value.root for value in node.writes}:
            source = self._world.sources.get(memory)
            tensor = self._held.get(source) if source else self._recorder.graph.tensors.get(memory)
            if id(tensor) in self._versions and tensor is not None:
                is_pending = not node.inner and not node.name.rpartition(".")[2].startswith("_foreach_")  # it is an op
                version = tensor._version + is_pending
                bumps[memory], self._versions[id(tensor)] = version - self._versions[id(tensor)], version

    def _finish_function(self, node: Node) -> None:
        state = self._attributes.contexts.pop(node, {})
        needs_autograd = node.mode.grad and any(value.requires_grad for value in (*node.outputs, *node.inputs))
        if self._world.strict and not needs_autograd and "failed" not in node.marks:
            state = {}  # only its calls are replayed, so the trace need not hold a closure that it was given
            node.args = map_tree(lambda leaf: None if callable(leaf) else leaf, node.args)
        pairs = tuple(pair for pair in state.items() if pair[1] is not _C.MISSING)
        self.contexts[node] = Step(dict, (self._kept(pairs),))

    def _kept(self, thing: Any) -> Any:
        """Replay sets these from inside its own forward, so they do not count as leaving the Function."""
        kind, world = type(thing), self._world
        if isinstance(thing, Tensor):
            return self._recorder.entry(thing).value
        if isinstance(thing, tuple):
            return Step(make_tuple, (kind, *map(self._kept, thing)))
        if kind is slice:
            return Step(slice, tuple(map(self._kept, (thing.start, thing.stop, thing.step))))
        if kind in (list, dict) and id(thing) not in world.old:
            self.on_contexts.add(id(thing))
            world.at_end.append(partial(self._must_be_unchanged, thing, all_leaves(thing)))
            return Step(kind, (self._kept(tuple(items_of(thing))),))
        is_lasting = self._is_lasting if kind in (FunctionType, MethodType) else world.hold_fast
        if id(thing) not in self._recorder.followed and not is_lasting(thing):
            world.refuse(f"an autograd.Function keeps a {kind.__name__} on its ctx")
        return self._recorder.followed.get(id(thing), thing)

    def _must_be_unchanged(self, container: Any, before: list[Any]) -> None:
        if list(map(id, all_leaves(container))) != list(map(id, before)):
            self._world.refuse(f"a {type(container).__name__} changes after an autograd.Function has kept it")

    def _check_nothing_can_intervene(self, node: Node) -> None:
        """After a commit point the program cannot be run again, so nothing there may depend on catching an error."""
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._root:
            if watch.origin(frame.f_code.co_filename) is watch.Origin.USER:
                for block in cpython.open_blocks(frame):
                    if not isinstance(block, _HARMLESS_BLOCKS):
                        assert self.commit
                        self._world.refuse(
                            f"a try or with block is open after {self.commit.name}, which cannot be undone"
                        )
            frame = frame.f_back

    def differentiating(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if target is torch.autograd.grad and self._world.hints.keeps_autograd:
            return False
        self.arguments(args, kwargs)
        self.settings.guard(settings.BACKWARD)
        self.backward.begin(leaves(args[:1] or kwargs, Tensor), self._held)
        return True

    def trusts(self, function: Any) -> None:
        self._world.pin(function, function.__name__)

    def differentiated(self) -> None:
        self.backward.end()
        self.answers += 1

    def guard_all(self) -> None:
        """Called once our modes are off, since torch's guard remembers the dispatch keys in force."""
        world = self._world
        if self.unseen_read:
            cause = "a tensor is handed to numpy in a way that graphtap cannot follow"
            raise NotReplayableError(cause, place=self.unseen_read.source, remedy="Call its numpy() first.")
        for old in list(world.old.values()):  # an extension may have used one before the program read it
            if (
                isinstance(old.thing, Tensor)
                and old.operand not in self.types
                and self._recorder.tracker.entry(old.thing)
            ):
                self.outside(old.thing)
        tensors = list(map(self._as_it_came, self._held.values(), self.types.values()))
        for (step, kind), tensor in zip(self.types.items(), tensors):
            sizes = zip(kind.shape + kind.strides, (*tensor.shape, *(tensor.stride() if any(kind.strides) else ())))
            is_same = tensor.dim() == len(kind.shape) and all(size in (None, now) for size, now in sizes)
            has_joined = self.backward.has_run and not self._held[step].is_leaf and not kind.requires_grad
            if has_joined or not is_same or (tensor.dtype, tensor.device, tensor.requires_grad) != kind[4:]:
                world.refuse(f"the program changes the shape, type or requires_grad of {step.path}")
        if tensors:
            guard = torch._C._dynamo.guards.TensorGuards(
                *tensors,
                dynamic_dims_sizes=[list(kind.shape) for kind in self.types.values()],  # type: ignore[misc]
                dynamic_dims_strides=[list(kind.strides) for kind in self.types.values()],  # type: ignore[misc]
            )
            world.guard(guard.check, tuple(self.types), True, "tensors")
        every = [old for old in world.old.values() if isinstance(old.thing, Tensor)]
        unused = [old for old in every if old.operand not in self.types]
        for old in unused:
            world.guard(type, (old.operand,), type(old.thing), f"type({old.path})")
        if unused and len(every) > 1:
            world.guard(_C.distinct, (frozenset(), *(old.operand for old in every)), True, "which tensors are the same")
        self.backward.guard_accumulators()
        if self._recorder.graph.mode.autocast:
            guard_cached_casts(world, self._held)
        if written := self.written_outside():
            guard_overlap(world, self._held, written, self._containers.arrays)

    def written_outside(self) -> set[Value]:
        """The memory from before the call that it writes."""
        return {value.root for node in self._recorder.graph.nodes for value in node.writes if _is_outside(value)}

    def _as_it_came(self, tensor: Tensor, kind: TensorType) -> Tensor:
        """Replay repeats a `requires_grad_()` or an `unsqueeze_()`, so the guard is for the tensor as it was."""
        entry = self._recorder.tracker.entry(tensor)
        if entry and entry.value.first.strides is not None and _reshapes_outside(entry.value):
            tensor = tensor.new_empty_strided(entry.value.first.shape, entry.value.first.strides)
        elif tensor.requires_grad == kind.requires_grad:
            return tensor
        return Tensor._make_subclass(kind.cls, tensor.detach(), kind.requires_grad)


def _reshapes_outside(value: Value) -> bool:
    first = value.first
    return first.node.target is None and (first.shape, first.strides) != (value.shape, value.strides)


def _overrides_calls(kind: type) -> bool:
    return kind is not Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl  # type: ignore[attr-defined]


def _is_pinned_state(step: Step) -> bool:
    """Whether a tensor is read straight from a pinned object, rather than reached from an argument."""
    while step.args and isinstance(inner := next((arg for arg in step.args if type(arg) is Step), None), Step):
        step = inner
    return bool(step.args)


def _is_outside(value: Value) -> bool:
    return value.root.node.target is None


def history_changed_by(node: Node) -> list[Value]:
    """The tensors that a call writes in a way that autograd records. Batch norm's statistics are not among them."""
    is_tracked = node.mode.grad and any(value.requires_grad for value in (*node.inputs, *node.outputs))
    if not (node.writes and is_tracked):
        return []
    untracked = {value for op in node.walk() if "batch_norm" in op.name for value in op.writes}
    return [value for value in node.writes if value not in untracked]
