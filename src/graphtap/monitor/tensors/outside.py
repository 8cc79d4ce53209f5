"""Guards on the tensors that existed before the call: their types, sizes, versions, and what they
share.
"""

from __future__ import annotations

from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphtap import _C
from graphtap.graph import Node, Value, Varies
from graphtap.graph.subclasses import is_subclass
from graphtap.monitor.state.builder import RecordingBuilder, TrackedObject
from graphtap.monitor.state.hints import dotted
from graphtap.monitor.state.settings import DEVICES, Settings
from graphtap.monitor.state.steps import Step, TensorType
from graphtap.monitor.tensors.autocast_cache import guard_cached_casts
from graphtap.monitor.tensors.backward import Backward, guard_gradient_dtype
from graphtap.monitor.tensors.mutations import is_outside, reshapes_outside
from graphtap.monitor.tensors.overlap import guard_overlap
from graphtap.recorder.transforms import is_wrapper


class OutsideTensors:
    def __init__(self, builder: RecordingBuilder, settings: Settings) -> None:
        self._builder, self._settings, self._recorder = builder, settings, builder.recorder
        # The types of those that the call uses, by the Step that loads each.
        self.types: dict[Step, TensorType] = {}
        self.used: dict[Step, Tensor] = {}
        self.bumps: dict[Node, Counter[Value]] = {}
        self._versions: dict[int, int] = {}  # by id, as last seen

    def use(self, tensor: Tensor) -> None:
        builder = self._builder
        if is_subclass(tensor):
            builder.refuse(f"a {type(tensor).__name__} is given to code that graphtap cannot watch")
        tracked = builder.tracked.get(id(tensor))
        if tracked is None:
            if any(opened.node.kind == "extension" for opened in self._recorder.open):
                return  # the extension's own, and it is always called again
            if is_wrapper(tensor):
                builder.refuse(
                    "a tensor that torch.func has wrapped is kept, shown, hooked, "
                    "or given to an autograd.Function"
                )
            builder.refuse(
                f"a tensor of shape {list(tensor.shape)} comes from "
                "somewhere that graphtap cannot see"
            )
            return
        if tracked.operand in self.types or not builder.strict:
            return
        kind = type(tensor)
        if (
            tensor.is_nested
            or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
            or _overrides_calls(kind)
        ):
            builder.refuse(
                f"{tracked.path} is a "
                f"{'nested tensor' if tensor.is_nested else kind.__name__}, with "
                "rules of its own"
            )
        if not tensor.is_cpu:
            self._settings.guard(DEVICES)
        is_odd = (
            tensor.layout is not torch.strided
            or tensor.is_conj()
            or tensor.is_neg()
            or tensor.is_quantized
        )
        is_state = (
            isinstance(tensor, nn.Parameter) or self._recorder.scopes.state_name(tensor) is not None
        )
        is_argument = not is_state and not _is_programs_state(tracked.operand)
        if is_argument and not is_odd:
            builder.hints.expect_sizes(tracked.path, tensor)
        dims = () if is_odd else builder.hints.dims(tracked.path, tensor.dim(), is_argument)
        shape = tuple(None if name else size for name, size in zip(dims, tensor.shape)) or tuple(
            tensor.shape
        )
        strides = (
            (None,) * tensor.dim()
            if dims or tensor.layout is not torch.strided
            else tensor.stride()
        )
        self._add(tracked, tensor, shape, strides)
        if not tensor.is_inference():
            self._versions[id(tensor)] = tensor._version
        if tensor.requires_grad and tensor.is_leaf and tensor.element_size() < 4:
            guard_gradient_dtype(builder, tracked.operand, tensor)
        if dims:  # whether reshape copies must not change
            builder.guard(
                Tensor.is_contiguous,
                (tracked.operand,),
                tensor.is_contiguous(),
                f"{tracked.path}.is_contiguous()",
            )
        if dims or is_odd or is_argument:
            value = self._recorder.declare(tensor, "input", dotted(tracked.path))
            value.dims, value.varies = dims, Varies.WITH_DATA if is_odd else Varies(bool(dims))
            builder.sources[value] = tracked.operand

    def use_subclass(self, tensor: Tensor) -> None:
        """Its data is in its inner tensors, which the program reads as it does any attribute."""
        tracked = self._builder.tracked.get(id(tensor))
        if tracked is None:
            name = type(tensor).__name__
            self._builder.refuse(f"a {name} comes from somewhere that graphtap cannot see")
        elif tracked.operand not in self.types and self._builder.strict:
            self._add(tracked, tensor, tuple(tensor.shape), tensor.stride())

    def _add(
        self,
        tracked: TrackedObject,
        tensor: Tensor,
        shape: tuple[int | None, ...],
        strides: tuple[int | None, ...],
    ) -> None:
        self.used[tracked.operand] = tensor
        self.types[tracked.operand] = TensorType(
            tracked.path,
            type(tensor),
            shape,
            strides,
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
        )

    def versioned_subclasses(self) -> list[Step]:
        return [step for step, x in self.used.items() if is_subclass(x) and not x.is_inference()]

    def count_bumps(self, node: Node) -> None:
        """How far the call moved the version counters of outside tensors.

        A write through `.data` moves none.
        """
        bumps = self.bumps[node] = Counter()
        for memory in {value.root for value in node.writes}:
            source = self._builder.sources.get(memory)
            tensor = self.used.get(source) if source else self._recorder.graph.tensors.get(memory)
            if id(tensor) in self._versions and tensor is not None:
                # A bare op moves the version only after we have heard of it.
                is_pending = not node.inner and not node.name.rpartition(".")[2].startswith(
                    "_foreach_"
                )
                version = tensor._version + is_pending
                bumps[memory], self._versions[id(tensor)] = (
                    version - self._versions[id(tensor)],
                    version,
                )

    def guard_all(self, backward: Backward, arrays: list[NDArray[np.generic]]) -> None:
        builder = self._builder
        for tracked in list(builder.tracked.values()):
            if is_subclass(tracked.thing) and _is_programs_state(tracked.operand):
                self.use_subclass(tracked.thing)
            # An extension may have used one before the program read it.
            elif (
                isinstance(tracked.thing, Tensor)
                and tracked.operand not in self.types
                and self._recorder.tracker.entry(tracked.thing)
            ):
                self.use(tracked.thing)
        tensors = list(map(self._as_it_came, self.used.values(), self.types.values()))
        for (step, kind), tensor in zip(self.types.items(), tensors):
            sizes = zip(
                kind.shape + kind.strides,
                (*tensor.shape, *(tensor.stride() if any(kind.strides) else ())),
            )
            is_same = tensor.dim() == len(kind.shape) and all(
                size in (None, now) for size, now in sizes
            )
            has_joined = backward.has_run and not self.used[step].is_leaf and not kind.requires_grad
            if (
                has_joined
                or not is_same
                or (tensor.dtype, tensor.device, tensor.requires_grad) != kind[4:]
            ):
                builder.refuse(
                    f"the program changes the shape, type or requires_grad of {step.path}"
                )
        if tensors:
            guard = torch._C._dynamo.guards.TensorGuards(
                *tensors,
                dynamic_dims_sizes=[list(kind.shape) for kind in self.types.values()],  # type: ignore[misc]
                dynamic_dims_strides=[list(kind.strides) for kind in self.types.values()],  # type: ignore[misc]
            )
            builder.guard(guard.check, tuple(self.types), True, "tensors")
        every = [
            tracked for tracked in builder.tracked.values() if isinstance(tracked.thing, Tensor)
        ]
        unused = [tracked for tracked in every if tracked.operand not in self.types]
        for tracked in unused:
            builder.guard(type, (tracked.operand,), type(tracked.thing), f"type({tracked.path})")
        if unused and len(every) > 1:
            builder.guard(
                _C.distinct,
                (frozenset(), *(tracked.operand for tracked in every)),
                True,
                "which tensors are the same",
            )
        backward.guard_accumulators()
        if self._recorder.graph.mode.autocast:
            guard_cached_casts(builder, self.used)
        if written := self.written():
            guard_overlap(builder, self.used, written, arrays)

    def written(self) -> set[Value]:
        """The memory from before the call that it writes."""
        return {
            value.root
            for node in self._recorder.graph.nodes
            for value in node.writes
            if is_outside(value)
        }

    def _as_it_came(self, tensor: Tensor, kind: TensorType) -> Tensor:
        """Replay repeats a `requires_grad_()` or an `unsqueeze_()`, so the guard is for the tensor
        as it was.
        """
        entry = self._recorder.tracker.entry(tensor)
        if entry and entry.value.first.strides is not None and reshapes_outside(entry.value):
            tensor = tensor.new_empty_strided(entry.value.first.shape, entry.value.first.strides)
        elif tensor.requires_grad == kind.requires_grad:
            return tensor
        return Tensor._make_subclass(kind.cls, tensor.detach(), kind.requires_grad)


def _overrides_calls(kind: type[Tensor]) -> bool:
    handler: object = kind.__torch_function__
    return kind is not Tensor and handler is not torch._C._disabled_torch_function_impl


def _is_programs_state(step: Step) -> bool:
    """Whether a tensor is read from an object that is tracked by identity, and not from an
    argument.
    """
    while step.args and isinstance(
        inner := next((arg for arg in step.args if type(arg) is Step), None), Step
    ):
        step = inner
    return bool(step.args)
